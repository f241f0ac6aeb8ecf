"""Plan again for a running deployment. All but `prepare` may take minutes, and run off the loop."""

import secrets
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from pdctl.doctor.api import preflight
from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.hub import resolve_model
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import find_python
from pdctl.engine.support import missing_package_error
from pdctl.errors import BadInputError, PdctlError
from pdctl.host.machine import Host
from pdctl.plan.command.adapters import Adapter, adapters_of
from pdctl.plan.inputs.model_checks import may_load_other_code
from pdctl.plan.placement.result import DEVICE_SHARE
from pdctl.plan.result import Plan
from pdctl.proxy.credentials import read_credentials
from pdctl.proxy.limits import unknown_clients
from pdctl.proxy.settings import read_keys
from pdctl.runtime.drafts import model_source, with_drafts
from pdctl.runtime.handoff import Handoff, Report
from pdctl.runtime.inputs import Inputs, changed_files, fetch, survey, with_answers
from pdctl.runtime.instance.engine_key import check_key_is_kept
from pdctl.runtime.reconciler import room
from pdctl.runtime.reconciler.events import FilesChanged, KeysRead, PlanLoaded
from pdctl.runtime.supervisor import diff
from pdctl.runtime.system import storage
from pdctl.topology.schema import Topology

_HOST_SHARE = 0.9  # the room's estimate leaves out activations and other small needs


class Replanner:
    """It keeps the host as it was at the start: a fresh look would count our own memory as taken."""

    def __init__(self, handoff: Handoff) -> None:
        self._source, self._record = handoff.source, handoff.record
        # What each plan was made from. Engines of several may run, and each is known by its identity.
        self._origins: list[tuple[Plan, Inputs]] = [(handoff.plan, handoff.inputs)]

    def inputs_of(self, plan: Plan) -> Inputs:
        return next(inputs for each, inputs in reversed(self._origins) if each is plan)

    def fallback(self) -> Plan | None:
        """The plan with a safer transfer, if there is one and it fits."""
        plan, inputs = self._origins[0]
        if not plan.transfer.has_fallback:
            return None
        inputs = replace(inputs, site=replace(inputs.site, host_buffer=True))
        try:
            self._origins.append((inputs.plan(), inputs))
        except PdctlError:
            return None
        return self._origins[-1][0]

    def read_keys(self) -> KeysRead:
        return KeysRead(read_keys(self._read_topology().proxy.api_key_file))

    def load(self, current: Plan, loaded: Iterable[Adapter], report: Report) -> PlanLoaded:
        old, topology = self.inputs_of(current).topology, self._read_topology()
        credentials = read_credentials(topology.proxy)
        plan = self._plan_again(current, topology, loaded, report)
        unknown = unknown_clients(topology.proxy.clients, credentials.keys.values())
        lines = (*diff.differences(old, topology), *diff.consequences(current, plan), *unknown)
        return PlanLoaded(plan, credentials, lines, self._room(plan))

    def check_files(self, generation: int, plan: Plan) -> FilesChanged | None:
        """An engine that starts from replaced files must not get the fingerprint of the old ones."""
        inputs = self.inputs_of(plan)
        files = changed_files(inputs)
        with suppress(PdctlError):  # the engine's own failure will say more
            installed = inspect_engine(inputs.engine.python).packages
            if installed.get("vllm") != inputs.engine.packages.get("vllm"):
                files.append("vLLM")
        if not files:
            return None
        fresh = self._plan_again(plan, inputs.topology, adapters_of(plan.instances[0]), lambda _: None)
        return FilesChanged(generation, tuple(files), plan, fresh, self._room(fresh))

    def prepare(self, plan: Plan) -> None:
        storage.prepare(plan, self._record)
        storage.grow(plan, self._record)

    def _read_topology(self) -> Topology:
        if self._source is None or self._source.path is None:
            raise BadInputError(
                "this deployment was not started from a file", "Start it with `pdctl up -t FILE`."
            )
        return self._source.load()

    def _plan_again(
        self, current: Plan, topology: Topology, loaded: Iterable[Adapter], report: Report
    ) -> Plan:
        old, fresh = self.inputs_of(current), survey(current.name)
        engine = inspect_engine(find_python(topology.engine.python) or old.engine.python)
        # The speeds stay those of the start, so that no new measurement changes the dtype or the layout.
        engine = replace(engine, speeds=old.engine.speeds, why_no_speeds=old.engine.why_no_speeds)
        model = with_drafts(resolve_model(*model_source(topology)), topology)
        # Ports that were passed over at the start still are, so that running engines keep theirs.
        taken = fresh.busy_ports | fresh.neighbour_ports
        freed = (old.site.busy_ports | old.site.neighbour_ports) - taken
        site = replace(old.site, busy_ports=old.site.busy_ports | taken, freed_ports=freed)
        inputs = with_answers(Inputs(topology, old.host, engine, model, site), report)
        _check(current, inputs)  # a refusal should not cost a download
        inputs = fetch(inputs, report)
        plan = inputs.plan()
        if plan.fingerprint == current.fingerprint and (
            diff.must_keep_apart(current, plan, loaded) or engine.python != old.engine.python
        ):
            inputs = replace(inputs, site=replace(site, adapter_epoch=secrets.token_hex(8)))
            plan = inputs.plan()
        self._origins.append((plan, inputs))
        return plan

    def _room(self, plan: Plan) -> room.Room:
        weights = {
            each.fingerprint: inputs.model.weight_bytes(DTYPE_BYTES[each.dtype])
            for each, inputs in self._origins
        }
        return room.Room(weights, _capacities(self.inputs_of(plan).host, plan))


def _check(current: Plan, inputs: Inputs) -> None:
    plan, topology, engine = inputs.plan(), inputs.topology, inputs.engine
    diff.check_fixed(current, plan)
    check_key_is_kept(*plan.instances)
    if plan.instances == current.instances:
        return
    if (missing := missing_package_error(inputs.model, engine)) and not may_load_other_code(topology):
        raise missing
    for finding in preflight(topology, inputs.host, engine, plan):
        if finding.severity == "error":
            raise PdctlError(f"{finding.summary}\n{finding.cause}", finding.fix)


def _capacities(host: Host, plan: Plan) -> Counter[str]:
    memory = {room.node_memory(node.id): node.available_bytes for node in host.nodes}
    memory[room.MEMORY] = host.memory_limit_bytes or sum(memory.values())
    sizes = Counter({name: int(size * _HOST_SHARE) for name, size in memory.items()})
    for device in host.devices:
        if device.kind == plan.platform:
            sizes[room.device_memory(device.index)] = int((device.memory_bytes or 0) * DEVICE_SHARE)
    for mount in plan.mounts:
        holder = host.filesystem_of(mount.path) if mount.exists else None
        sizes[room.TMPFS] = (holder and holder.free_bytes) or mount.size_bytes
    return sizes
