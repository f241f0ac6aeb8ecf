"""Planning and starting variants of one topology on this machine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pdctl.bench.loadgen.connect import make_headers, server_of
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import PdctlError
from pdctl.plan.result import Plan
from pdctl.proxy.settings import read_api_key
from pdctl.runtime.client import deployed, running_statuses
from pdctl.runtime.inputs import estimate
from pdctl.topology.schema import Topology


class Testbed:
    """It reads the machine once, since `tune` plans hundreds of layouts."""

    def __init__(self, topology: Topology, headers: Mapping[str, str] | None = None) -> None:
        self._inputs = estimate(topology)
        self.host = self._inputs.host
        self._headers = headers

    def plan(self, topology: Topology) -> Plan:
        """Raises BadInputError for what this machine or this model does not allow."""
        return replace(self._inputs, topology=topology).plan()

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
