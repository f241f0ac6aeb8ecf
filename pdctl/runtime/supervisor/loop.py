"""The one loop that owns a deployment's state. Actions run as tasks, which can only post events to it."""

import asyncio
import itertools
import time
import traceback
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pdctl.doctor.slow.window import Window
from pdctl.errors import PdctlError
from pdctl.proxy.settings import read_keys
from pdctl.runtime.handoff import Handoff, Report, ports_of
from pdctl.runtime.instance.proxy import check_health
from pdctl.runtime.instance.spare import Spares
from pdctl.runtime.reconciler import actions, events
from pdctl.runtime.reconciler.reconcile import initial_state, reconcile
from pdctl.runtime.reconciler.state import Phase, Stage
from pdctl.runtime.status import Status
from pdctl.runtime.store import disk_cache, logs
from pdctl.runtime.supervisor import slow
from pdctl.runtime.supervisor.engines import Engines
from pdctl.runtime.supervisor.proxies import START_SECONDS, Proxies
from pdctl.runtime.supervisor.publish import Publisher
from pdctl.runtime.supervisor.reload import Replanner
from pdctl.runtime.supervisor.traffic import Traffic
from pdctl.runtime.system.storage import share_token_gap
from pdctl.tasks import cancel

TICK_SECONDS = 0.5
_KEPT_EVENTS = 20
_REMINDER_SECONDS = 30
_KEYS_SECONDS = 30
_LOADING = -1  # in place of a generation, for the task that loads a plan


@dataclass
class _Command:
    report: Report
    result: "asyncio.Future[PdctlError | None]" = field(default_factory=asyncio.Future)


class Supervisor:
    def __init__(self, handoff: Handoff, spares: Spares) -> None:
        self.record, self._reservations = handoff.record, handoff.reservations
        self._replanner = Replanner(handoff)
        self._plan = handoff.plan
        self._state = initial_state(handoff.plan, handoff.credentials, self._replanner.fallback())
        self._inbox: asyncio.Queue[events.Event | BaseException] = asyncio.Queue()
        self._engines = Engines(
            self.record, self._replanner, spares, lambda: self._plan, self.post, self._say
        )
        self._proxies = Proxies(self.record, handoff.listener, self.post)
        self._publisher = Publisher(
            self.record, self._engines.processes, self._proxies.processes, self._replanner
        )
        self._traffic, self._watching = Traffic(), asyncio.Lock()
        self._log = logs.Log(self.record.name, logs.SUPERVISOR)
        self._tasks: dict[asyncio.Task[None], tuple[int, ...]] = {}  # each with the engines that it needs
        self._commands: dict[int, _Command] = {}
        self._command_numbers = itertools.count()

    def post(self, event: events.Event) -> None:
        self._inbox.put_nowait(replace(event, at=time.monotonic()))

    async def run(self) -> None:
        self._spawn(self._tick())
        self._spawn(self._poll_proxies())
        try:
            while self._state.stage is not Stage.ENDED:
                event = await self._inbox.get()
                if isinstance(event, BaseException):
                    raise event
                self._apply(event)
        finally:
            await cancel(self._tasks)
            self._engines.close()
        if self._state.error:
            self._log.write(self._state.error.message.splitlines())

    async def command(self, kind: type[events.Event], report: Report, **fields: Any) -> None:
        """Wait for a restart or reload. It goes on even if its caller goes away."""
        if kind is events.ReloadRequested:
            with suppress(Exception):  # loading the plan meets the same error, and reports it
                self.post(await asyncio.to_thread(self._replanner.read_keys))
        number = next(self._command_numbers)
        command = self._commands[number] = _Command(report)
        fields["command"] = number
        self.post(kind(**fields))
        try:
            error = await asyncio.shield(command.result)
        except asyncio.CancelledError:
            self.post(events.ClientLeft(number))
            raise
        if error:
            await self._proxies.sync()  # a revocation holds by the time that even a failed command returns
            raise error

    async def apply_keys(self) -> None:
        """Read the key file again, and nothing else. Returns once every proxy has those keys."""
        file = self._plan.proxy.settings.api_key_file
        keys = await asyncio.to_thread(read_keys, file)
        self.post(events.KeysRead(keys, file))
        deadline = time.monotonic() + _KEYS_SECONDS
        while self._state.stage in (Stage.STARTING, Stage.SERVING):  # else no request is let in
            await asyncio.sleep(0.02)
            if (sent := self._state.confirmed) and sent.config and sent.config.credentials.keys == keys:
                return
            if time.monotonic() > deadline:
                raise PdctlError("its proxy has not taken them", "See `pdctl status`.")

    def access(self) -> dict[str, str | None]:
        """For its owner's commands. `key` is the first of those that hold now."""
        keys = (self._state.proxy_config or self._state).credentials.keys
        return {"key_file": self._plan.proxy.settings.api_key_file, "key": next(iter(keys), None)}

    async def watch(self) -> Window:
        """For `doctor --slow`. Two at once would each time the other's requests."""
        async with self._watching:
            if self._state.stage is not Stage.SERVING or self._state.rollout:
                raise PdctlError(
                    f"{self.record.name} is starting, changing or stopping", "Try again when it is ready."
                )
            engines = (each for each in self._state.engines.values() if each.phase is Phase.SERVING)
            serving = [self._engines.processes[each.generation] for each in engines]
            inputs = self._replanner.inputs_of(self._plan)
            return await slow.watch(
                self._plan,
                inputs,
                serving,
                self.record.token,
                self._traffic,
                self._count_traffic,
                lambda: self._state.report,
            )

    def status(self) -> Status:
        status = self._publisher.status(self._plan, self._state)
        return replace(
            status, traffic=self._traffic.status(self._plan, self._replanner.inputs_of(self._plan))
        )

    def _apply(self, event: events.Event) -> None:
        decision = reconcile(self._plan, self._state, event)
        if self._state.rollout and not decision.state.rollout:
            self._hold_ports(ports_of(decision.plan))
            with suppress(OSError, PdctlError):  # the reload may have been refused or rolled back
                disk_cache.save_record(decision.plan)
        if decision.plan is not self._plan or isinstance(event, events.Tick):
            share_token_gap(decision.plan)
        self._plan, self._state = decision.plan, decision.state
        self.record.kv_dir = self._plan.transfer.kv_dir or self.record.kv_dir
        # A lease is no work, and for an unstreamed answer it lasts until the last token.
        working = {each.name for each in self._state.report.engines if each.in_flight > each.leases}
        for process in self._engines.processes.values():
            process.has_requests = process.name in working
        for action in decision.actions:
            self._carry_out(action)
        self._publisher.save_changes(self._plan, self._state)

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.StartEngine():
                self._spawn(self._engines.run(action, self._plan), action.generation)
            case actions.StopEngine():
                self._spawn(self._stop_engine(action, self._cancel_work_on(action.generation)))
            case actions.RunCanary():
                self._spawn(self._engines.run_canary(action), *action.generations)
            case actions.ChangeAdapter():
                self._spawn(self._engines.change_adapter(action), action.generation)
            case actions.MeasureSplit():
                self._spawn(self._engines.measure_split(action.generation), action.generation)
            case actions.StartProxy():
                self._spawn(self._proxies.start(action))
            case actions.DismissProxy():
                self._spawn(self._proxies.dismiss(action.generation))
            case actions.StopProxy():
                self._spawn(self._proxies.stop(action.generation))
            case actions.SendTable():
                self._proxies.wanted = action
                self._spawn(self._proxies.sync())
            case actions.CheckHealth():
                self._spawn(self._check_health())
            case actions.LoadPlan():
                self._cancel_work_on(_LOADING)
                self._spawn(self._load_plan(action), _LOADING)
            case actions.Say():
                self._say(action.text)
            case actions.EndCommand():
                self._commands.pop(action.command).result.set_result(action.error)

    def _say(self, text: str) -> None:
        self._log.write(text.splitlines())
        recent = self.record.status.events
        recent[:] = [*recent, f"{time.strftime('%H:%M:%S')} {text}"][-_KEPT_EVENTS:]
        for command in self._commands.values():
            command.report(text)

    def _hold_ports(self, ports: list[int]) -> None:
        self._reservations.hold(ports)
        self.record.ports = ports
        self.record.try_save()

    def _count_traffic(self) -> None:
        readings = {key: (each.instance.role, each.metrics) for key, each in self._engines.processes.items()}
        self._traffic.observe(time.monotonic(), readings, self._state.report.in_flight)

    async def _tick(self) -> None:
        while True:
            self.post(self._engines.tick())
            self._count_traffic()
            await asyncio.sleep(TICK_SECONDS)

    async def _poll_proxies(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self._proxies.sync()

    async def _stop_engine(self, action: actions.StopEngine, cancelled: list["asyncio.Task[None]"]) -> None:
        await cancel(cancelled)
        # The proxy retries or resumes elsewhere whatever is still on an engine that has left the table.
        await self._proxies.sync()
        await self._engines.stop(action)

    async def _check_health(self) -> None:
        await self._proxies.sync()
        try:
            await check_health(self.record.status.url, START_SECONDS)
        except PdctlError as error:
            self.post(events.HealthChecked(error))
        else:
            self._say(f"Ready at {self.record.status.url}")
            self.post(events.HealthChecked())

    async def _load_plan(self, action: actions.LoadPlan) -> None:
        loop, reminder = asyncio.get_running_loop(), asyncio.create_task(self._remind())

        def report(text: str) -> None:
            loop.call_soon_threadsafe(self._say, text)

        try:
            loaded = await asyncio.to_thread(self._replanner.load, self._plan, action.adapters, report)
            self._hold_ports(sorted({*self.record.ports, *ports_of(loaded.plan)}))
            self._replanner.prepare(loaded.plan)
        except PdctlError as error:
            self.post(events.PlanRefused(error, command=action.command))
        except Exception as error:  # it must not end a deployment that serves
            self._log.write(traceback.format_exc().splitlines())
            fix = "Nothing was changed. Please report this, with the output of `pdctl logs pdctl`."
            crash = PdctlError(f"planning crashed: {error!r}", fix)
            self.post(events.PlanRefused(crash, command=action.command))
        else:
            self.post(replace(loaded, command=action.command))
        finally:
            reminder.cancel()

    async def _remind(self) -> None:
        """A download can take an hour."""
        for seconds in itertools.count(_REMINDER_SECONDS, _REMINDER_SECONDS):
            await asyncio.sleep(_REMINDER_SECONDS)
            for command in self._commands.values():
                command.report(f"Still preparing after {seconds} s; the engines serve meanwhile")

    def _cancel_work_on(self, generation: int) -> list["asyncio.Task[None]"]:
        tasks = [task for task, generations in self._tasks.items() if generation in generations]
        for task in tasks:
            task.cancel()
        return tasks

    def _spawn(self, work: Coroutine[Any, Any, None], *generations: int) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = generations
        task.add_done_callback(self._collect)

    def _collect(self, task: "asyncio.Task[None]") -> None:
        """A bug in a task must not leave the reconciler waiting for its event in silence."""
        del self._tasks[task]
        with suppress(asyncio.CancelledError):
            if error := task.exception():
                self._inbox.put_nowait(error)
