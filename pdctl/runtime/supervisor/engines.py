"""Carry out the reconciler's actions on engines."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pdctl.connector.pool import free_dead_pools
from pdctl.connector.preload import SpareError
from pdctl.errors import PdctlError
from pdctl.masking import mask_text
from pdctl.plan.command.adapters import Adapter
from pdctl.plan.command.canary import canary_facts, step_to_cross
from pdctl.plan.result import Plan
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.api import EngineApi
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.timeouts import within
from pdctl.runtime.handoff import Report
from pdctl.runtime.instance.command import Command, command_of
from pdctl.runtime.instance.engine import EngineProcess
from pdctl.runtime.instance.failure import diagnosed
from pdctl.runtime.instance.spare import Spares
from pdctl.runtime.reconciler import actions, events
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.supervisor.idle_cores import IdleCores
from pdctl.runtime.supervisor.reload import Replanner
from pdctl.runtime.system.storage import ensure_scratch

T = TypeVar("T")
_UNMAP_SECONDS = 30.0  # an engine drops a dead pool within a second, unless it is frozen itself


class Engines:
    def __init__(
        self,
        record: Record,
        replanner: Replanner,
        spares: Spares,
        plan: Callable[[], Plan],
        post: Callable[[events.Event], None],
        say: Report,
    ) -> None:
        self._record, self._replanner, self._plan, self._post = record, replanner, plan, post
        self._spares, self._idle_cores, self._say = spares, IdleCores(), say
        self.processes: dict[int, EngineProcess] = {}  # by generation
        self._plans: dict[int, Plan] = {}  # that each was started under; a reload may have left it behind

    async def run(self, action: actions.StartEngine, plan: Plan) -> None:
        generation, instance = action.generation, action.instance
        self._plans[generation] = plan
        api = EngineApi(
            ConnectionPool(instance.url), instance.name, plan.served_model, is_pooling=plan.is_pooling
        )
        process = self.processes[generation] = EngineProcess(instance, api, self._record)
        try:
            ensure_scratch(self._record)
            if await self._have_files_changed(generation, plan):
                return
            await self._start(process, generation, command_of(instance, plan, self._record))
            if await self._have_files_changed(generation, plan):  # while it was reading them
                return
            self._post(events.ProcessStarted(generation))
            await process.watch(lambda: self._plan().supervisor.freeze_timeout)
        except PdctlError as error:
            self._post(events.ProcessFailed(generation, error))

    async def _start(self, process: EngineProcess, generation: int, command: Command) -> None:
        def report(activity: str) -> None:
            self._post(events.EngineProgressed(generation, activity))

        for attempt in itertools.count():
            if command.keeper and (reason := self._spares.failures.get(process.name)):
                process.warning = f"{process.name} was started plainly, since its spare failed: {reason}"
                self._say(process.warning)
            try:
                await process.start(command, self._spares.take(command), report)
                self._spares.failures.pop(process.name, None)
                return
            except SpareError as error:
                if error.is_outdated and not attempt:
                    self._spares.drop(process.name)
                    self._say(f"{process.name} imports vLLM again, since {error}")
                else:
                    self._spares.suspect(process.name, str(error))

    async def _have_files_changed(self, generation: int, plan: Plan) -> bool:
        try:
            if event := await asyncio.to_thread(self._replanner.check_files, generation, plan):
                self._replanner.prepare(event.plan)
                self._post(event)
        except PdctlError:
            raise
        except Exception as error:  # half-written files must not end a deployment that serves
            raise PdctlError(f"the model's files could not be checked: {error!r}") from None
        return event is not None

    async def stop(self, action: actions.StopEngine) -> None:
        process, error = self.processes.get(action.generation), action.diagnose
        if process:
            plan = self._plans.pop(action.generation)
            if error and process.is_starting_from_spare and not process.has_ended:
                self._spares.suspect(process.name, "the engine's start hung")
                fix = f"{error.fix} To rule out its spare, set supervisor.spare to false."
                error = PdctlError(error.message, fix.lstrip())
            await process.stop()
            process.api.pool.abort("it was stopped")
            if plan.transfer.kv_dir:
                with suppress(OSError):  # the next start will say what is wrong with the folder
                    await asyncio.to_thread(free_dead_pools, Path(plan.transfer.kv_dir), _UNMAP_SECONDS)
            if error and process.tree:
                with suppress(Exception):  # a fault in doctor must not stop the healing
                    installed = self._replanner.inputs_of(plan).engine
                    error = await asyncio.to_thread(diagnosed, error, process.tree.recent, installed)
            del self.processes[action.generation]
        self._post(events.ProcessStopped(action.generation, error))

    async def run_canary(self, action: actions.RunCanary) -> None:
        tested = [self.processes[generation] for generation in action.generations]
        plan = self._plans[action.generations[0]]
        await asyncio.sleep(action.delay)
        if len(tested) == 1:
            proof = canary.prove_alone(tested[0].api, canary_facts(plan))
        else:
            proof = self._prove_pair(plan, tested[0], tested[1], crosses_step=action.crosses_step)
        try:
            await self._in_time(proof, " and ".join(process.name for process in tested))
        except PdctlError as error:
            await asyncio.sleep(canary.VERDICT_SECONDS)
            self._post(events.CanaryEnded(action.generations, error))
        else:
            for process in tested:
                await process.check_placement()
            self._post(events.CanaryEnded(action.generations))

    async def _prove_pair(
        self, plan: Plan, prefill: EngineProcess, decode: EngineProcess, *, crosses_step: bool
    ) -> None:
        facts = replace(canary_facts(plan), decode_ranks=decode.instance.tensor_parallel)
        step = step_to_cross(prefill.instance.step_tokens, plan.platform) if crosses_step else None
        decode.metrics = await canary.prove_pair(
            prefill.api, decode.api, facts, step, lambda: decode.has_requests
        )

    async def change_adapter(self, action: actions.ChangeAdapter) -> None:
        api, adapter = self.processes[action.generation].api, action.adapter
        plan = self._plans[action.generation]
        try:
            change = self._load(api, adapter, plan) if action.loads else api.unload_adapter(adapter.name)
            await self._in_time(change, api.name)
        except PdctlError as error:
            await asyncio.sleep(canary.VERDICT_SECONDS)
            verb = "loaded" if action.loads else "removed"
            failure = PdctlError(
                mask_text(f"the adapter {adapter.name} could not be {verb}: {error.message}"),
                f"Write it as NAME=FOLDER, with a rank within `max-lora-rank`. See `pdctl logs {api.name}`.",
            )
            self._post(events.AdapterChanged(action.generation, adapter, failure))
        else:
            self._post(events.AdapterChanged(action.generation, adapter))

    async def _load(self, api: EngineApi, adapter: Adapter, plan: Plan) -> None:
        await api.unload_adapter(adapter.name)  # an attempt that timed out may have loaded it after all
        await api.load_adapter(adapter.name, adapter.path, is_3d=adapter.is_3d)
        try:
            await canary.prove_alone(replace(api, model=adapter.name), canary_facts(plan))
        except PdctlError:
            await api.unload_adapter(adapter.name)
            raise

    async def measure_split(self, generation: int) -> None:
        tokens = None
        with suppress(PdctlError):  # the proxy's default then holds
            api, facts = self.processes[generation].api, canary_facts(self._plans[generation])
            tokens = await self._in_time(canary.measure_min_split_tokens(api, facts), api.name)
        self._post(events.SplitMeasured(generation, tokens))

    async def _in_time(self, proof: Awaitable[T], who: str) -> T:
        """The watchdog sees no work pending before an engine's first step, so it can't end a hang there."""
        policy = self._plan().supervisor
        seconds = max(policy.start_timeout, policy.freeze_timeout)
        try:
            return await within(seconds, proof)
        except TimeoutError:
            raise PdctlError(
                f"{who} did not answer the canary within {seconds:.0f} s",
                "See `pdctl logs`. If it is only slow, raise supervisor.start_timeout.",
            ) from None

    def close(self) -> None:
        self._idle_cores.close()

    def tick(self) -> events.Tick:
        self._spares.keep(self._plan())
        self._idle_cores.lend(self._plan(), self.processes.values())
        metrics, folder = [process.metrics for process in self.processes.values()], self._record.kv_dir
        return events.Tick(
            transfer_bytes=sum(each.transfer_bytes for each in metrics),
            failed_loads=sum(each.failed_loads for each in metrics),
            pools=len(list(Path(folder).glob("*.pool"))) if folder else 0,
        )
