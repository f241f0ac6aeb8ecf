"""Turn the reconciler's state, and what is seen of the processes, into the public status."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pdctl.connector import lending
from pdctl.plan.result import Plan
from pdctl.runtime.handoff import describe
from pdctl.runtime.instance.engine import EngineProcess
from pdctl.runtime.instance.proxy import ProxyProcess
from pdctl.runtime.reconciler.state import EngineState, Phase, Stage, State
from pdctl.runtime.status import (
    DeploymentState,
    InstanceState,
    InstanceStatus,
    PromptTokens,
    ProxyStatus,
    Status,
)
from pdctl.runtime.store import logs
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.supervisor.reload import Replanner
from pdctl.units import format_cpu_list, format_size

_STATES: dict[Phase, InstanceState] = {
    Phase.PROVING: "proving",
    Phase.EJECTED: "proving",
    Phase.SERVING: "ready",
    Phase.DRAINING: "draining",
    Phase.FAILED: "failed",
}


class Publisher:
    def __init__(
        self,
        record: Record,
        engines: Mapping[int, EngineProcess],
        proxies: Mapping[int, ProxyProcess],
        replanner: Replanner,
    ) -> None:
        self._record, self._engines, self._proxies = record, engines, proxies
        self._replanner = replanner
        self._launch_warnings = list(record.status.warnings)
        self._first_plan: Plan | None = None
        self._saved: object = None

    def save_changes(self, plan: Plan, state: State) -> None:
        """Also when someone has emptied or removed the file, without which `down` can't find us."""
        phases = [(each.name, each.generation, each.phase) for each in state.engines.values()]
        outline = (_state_of(state), state.stage, phases, list(self._engines), list(state.proxies))
        if outline != self._saved or not self._record.is_saved():
            self._saved = outline
            self.status(plan, state)
            self._record.try_save()

    def status(self, plan: Plan, state: State) -> Status:
        status = self._record.status
        status.state, status.max_model_len = _state_of(state), plan.max_model_len
        status.model, status.transfer.connector = plan.served_model, plan.transfer.connector
        installed = self._replanner.inputs_of(plan).engine
        status.vllm_version, status.python = installed.version, installed.python
        if state.error:
            status.error, status.fix = state.error.message, state.error.fix
        order = [instance.name for instance in plan.instances] + list(state.engines)
        engines = sorted(state.engines.values(), key=lambda engine: order.index(engine.name))
        folder = any(each.instance.borrow_cpus for each in engines) and self._record.kv_dir
        borrowed = lending.borrowed_cpus(lending.read_teams(Path(folder))) if folder else {}
        status.instances = [self._instance(state, engine, borrowed) for engine in engines]

        self._first_plan = self._first_plan or plan
        checked = [each for each in self._launch_warnings if each not in self._first_plan.warnings]
        placement = [warning for each in status.instances for warning in _placement_warnings(each)]
        status.warnings = [*plan.warnings, *checked, *state.warnings, *placement]
        status.warnings += [each.warning for each in self._engines.values() if each.warning]

        if state.stage not in (Stage.CLOSING, Stage.ENDED):  # the last counts are kept for a look afterwards
            self._count_transfers(plan, state)
        serving = [self._proxies.get(proxy.generation) for proxy in state.proxies_in(Phase.SERVING)]
        status.proxy = ProxyStatus(
            pid=next((process.tree.pid for process in serving if process), None),
            restarts=state.proxy_restarts,
            in_flight=state.report.in_flight,
            queued=state.report.queued,
            min_split_tokens=state.sent.table.min_split_tokens if state.sent else None,
        )
        return status

    def _count_transfers(self, plan: Plan, state: State) -> None:
        transfer, metrics = self._record.status.transfer, [each.metrics for each in self._engines.values()]
        transfer.verified, transfer.ucx_tls = state.is_verified, plan.transfer.ucx_tls
        transfer.bytes = int(sum(each.transfer_bytes for each in metrics))
        if seconds := sum(each.transfer_seconds for each in metrics):
            transfer.bytes_per_second = transfer.bytes / seconds
        transfer.failed_loads = int(sum(each.failed_loads for each in metrics))
        transfer.fallbacks = state.report.fallbacks
        transfer.shared_bytes = int(sum(each.shared_bytes for each in metrics))
        transfer.shared_discards = int(sum(each.shared_discards for each in metrics))
        self._record.status.prompt_tokens = PromptTokens(
            cached=int(sum(each.cached_tokens for each in metrics)),
            loaded=int(sum(each.loaded_tokens for each in metrics)),
            computed=int(sum(each.computed_tokens for each in metrics)),
        )

    def _instance(self, state: State, engine: EngineState, borrowed: dict[int, list[int]]) -> InstanceStatus:
        between: InstanceState = "restarting" if state.has_served and engine.generation else "starting"
        if engine.phase is Phase.STARTING and not engine.restarts:
            between = "starting"
        elif state.stage not in (Stage.STARTING, Stage.SERVING):
            between = "stopped"
        activities = {
            Phase.STARTING: engine.activity,
            Phase.DRAINING: engine.activity,
            Phase.PROVING: "running the canary",
        }
        status = replace(
            describe(engine.instance),
            state=_STATES.get(engine.phase, between),
            phase=activities.get(engine.phase, ""),
            checkpoint=engine.instance.checkpoint,
            restarts=engine.restarts,
            last_error=engine.last_error,
            fix=engine.failures[0].fix if engine.phase is Phase.FAILED else "",
            log=str(logs.path_of(self._record.name, engine.name)),
        )
        process = self._engines.get(engine.generation)
        if process is None or engine.phase is Phase.STOPPING:
            return status
        return replace(
            status,
            pid=process.tree.pid if process.tree else None,
            running=int(process.metrics.running),
            waiting=int(process.metrics.waiting),
            kv_use=process.metrics.kv_use,
            computed_tokens=int(process.metrics.computed_tokens),
            answer_tokens=int(process.metrics.generated_tokens),
            loaded_bytes=int(process.metrics.transfer_bytes + process.metrics.shared_bytes),
            counted_at=process.metrics_at,
            memory_by_node=process.memory.by_node,
            misplaced_memory=process.memory.misplaced,
            repinned_threads=process.pinning.repinned,
            stray_threads=process.pinning.stray,
            stacked_threads=process.pinning.stacked,
            idle_cpus=sorted(process.pinning.idle_cpus),
            borrowed_cpus=process.borrowed_cpus(borrowed),
        )


def _state_of(state: State) -> DeploymentState:
    if state.error:
        return "failed"
    if not state.has_served:
        return "starting"
    is_whole = all(engine.phase is Phase.SERVING for engine in state.engines.values())
    is_routed = bool(state.proxies_in(Phase.SERVING)) and state.confirmed == state.sent
    return "ready" if state.stage is Stage.SERVING and is_whole and is_routed else "degraded"


def _placement_warnings(instance: InstanceStatus) -> Iterator[str]:
    name = instance.name
    if instance.stray_threads:
        yield f"{name} has threads outside its CPUs, and this system forbids moving them"
    if instance.stacked_threads:
        yield f"{instance.stacked_threads} compute threads of {name} share cores, and can't be moved"
    if instance.idle_cpus:
        idle = format_cpu_list(instance.idle_cpus)
        yield f"{name} has no compute thread on CPUs {idle}: see `pdctl doctor`"
    for worker, size in instance.misplaced_memory.items():
        yield f"{format_size(size)} of {name}'s {worker} lies off its NUMA node: see `pdctl doctor`"
