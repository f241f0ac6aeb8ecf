"""Planning and starting variants of one topology on this machine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pdctl.bench.loadgen.connect import make_headers, server_of
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import BadInputError, PdctlError
from pdctl.host.detect import detect
from pdctl.plan.result import Plan
from pdctl.proxy.settings import read_api_key
from pdctl.runtime.client import deployed, running_statuses
from pdctl.runtime.inputs import Inputs, estimate
from pdctl.topology.schema import Topology


def _sizes(plan: Plan) -> object:
    caches = [(instance.kv_cache_bytes, instance.has_pool) for instance in plan.instances]
    return plan.dtype, plan.max_model_len, plan.transfer.connector, caches


class Testbed:
    """It reads the machine once, since `tune` plans hundreds of layouts."""

    def __init__(self, topology: Topology, headers: Mapping[str, str] | None = None) -> None:
        self._inputs = estimate(topology)
        self.host = self._inputs.host
        self.vllm_version = self._inputs.engine.version
        self._headers = headers

    def plan(self, topology: Topology) -> Plan:
        """Raises BadInputError for what this machine or this model does not allow."""
        return self.inputs_of(topology).plan()

    def inputs_of(self, topology: Topology) -> Inputs:
        return replace(self._inputs, topology=topology)

    def has_room(self, topology: Topology) -> bool:
        """Whether it can start beside what runs now, with the caches that it would have alone."""
        alone, host = self.plan(topology), detect()
        if alone.platform != "cpu":  # an engine takes nearly all of a device's memory
            return False
        if host.memory_limit_bytes:  # the planner takes all of a container's limit to be free
            before, now = (sum(node.available_bytes for node in each.nodes) for each in (self.host, host))
            host = replace(host, memory_limit_bytes=max(1, host.memory_limit_bytes - (before - now)))
        try:
            beside = replace(self._inputs, topology=topology, host=host).plan()
        except BadInputError:
            return False
        return _sizes(beside) == _sizes(alone) and len(beside.warnings) <= len(alone.warnings)

    @contextmanager
    def serve(self, topology: Topology) -> Iterator[BenchServer]:
        with deployed(topology) as status:
            yield server_of(status, self._headers)


def idle_machine(topology: Topology, headers: Sequence[str] = ()) -> Testbed:
    """For a command that starts the topology, or variants of it."""
    if any(status.name == topology.name for status in running_statuses()):
        raise PdctlError(
            f"{topology.name} is running, and this needs its hardware",
            f"stop it with `pdctl down {topology.name}`, or measure it as it is with `pdctl bench`",
        )
    return Testbed(topology, make_headers(read_api_key(topology.proxy.api_key_file), headers))
