"""One engine's way through its phases. A first start, healing and a rollout all take it."""

from collections import Counter
from collections.abc import Callable

from pdctl.errors import PdctlError
from pdctl.plan.command.adapters import adapters_of
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.notes import count
from pdctl.runtime.reconciler.actions import StartEngine, StopEngine
from pdctl.runtime.reconciler.state import IN_USE, Decision, EngineState, Phase, Stage

STABLE_SECONDS = 60.0  # an engine that served this long starts a new count of failures
LONGEST_BACKOFF = 60.0
REMINDER_SECONDS = 10.0  # the least between two lines on what a drain waits for


def advance(decision: Decision) -> None:
    state, policy = decision.state, decision.plan.supervisor
    # Even when overdue, the proxy must have heard of a drain: else it would count the removal as a death.
    heard = {each.epoch for each in state.confirmed.table.engines if each.draining} if state.confirmed else ()
    holds: Counter[str] = Counter()
    for report in state.report.engines:
        holds[report.name] += report.in_flight
    for engine in state.engines.values():
        waited = state.now - engine.since
        if engine.phase in (Phase.STARTING, Phase.PROVING) and decision.is_outdated(engine):
            stop(decision, engine)  # it serves nobody, so it need not wait for its turn
        elif engine.phase is Phase.STARTING and waited > policy.start_timeout:
            error = PdctlError(
                f"{engine.name} was still {engine.activity} after {policy.start_timeout:.0f} s",
                f"See `pdctl logs {engine.name}`. If it is only slow, raise supervisor.start_timeout.",
            )
            fail(decision, engine, error)
        elif engine.phase is Phase.DRAINING and engine.epoch in heard:
            _stop_when_drained(decision, engine, holds[engine.name])
    if idle := state.engines_in(Phase.DOWN, Phase.FAILED):
        _start_those_due(decision, idle)


def room_check(decision: Decision, *, is_strict: bool = False) -> Callable[[EngineState], bool]:
    """Gives a test for whether an engine waits for room that outdated engines still have.

    Where only one engine runs, a new one may share its CPUs: slow answers are better than none.
    """
    state, taken = decision.state, decision.state.taken()
    may_share_cpus = not is_strict and sum(each.has_process for each in state.engines.values()) == 1

    def lacks_room(engine: EngineState) -> bool:
        planned = decision.planned.get(engine.name)
        if state.room is None or planned is None or engine.has_process:
            return False
        return state.room.lacks(planned, taken, may_share_cpus=may_share_cpus) is not None

    return lacks_room


def admit(decision: Decision, engine: EngineState) -> None:
    decision.enter(engine, Phase.SERVING)
    engine.activity = ""
    engine.epoch, engine.in_rollout, engine.may_blame_peers = decision.state.new_number(), False, True
    if engine.admitted_at is None:
        engine.admitted_at = decision.state.now
        if decision.state.has_served:
            decision.say(f"{engine.name} is ready")


def drain_and_replace(decision: Decision, engine: EngineState, error: PdctlError) -> None:
    """Replace an engine that still runs, but can't be trusted with new work."""
    _blame(decision, engine, error)
    decision.state.proofs.remove(engine.generation)
    decision.enter(engine, Phase.DRAINING)


def fail(decision: Decision, engine: EngineState, error: PdctlError) -> None:
    state = decision.state
    if state.stage is Stage.STARTING and state.fallback and engine.phase is Phase.PROVING:
        warning = f"the faster transfer failed the canary, so KV goes through a host buffer: {error.message}"
        decision.say(warning)
        decision.follow(state.fallback)
        state.fallback, state.warnings = None, (*state.warnings, warning)
        stop(decision, engine)
    else:
        _blame(decision, engine, error)
        stop(decision, engine, diagnose=error)


def stop(decision: Decision, engine: EngineState, diagnose: PdctlError | None = None) -> None:
    state, generation = decision.state, engine.generation
    decision.enter(engine, Phase.STOPPING)
    state.canaries = frozenset(canary for canary in state.canaries if generation not in canary)
    state.proofs.remove(generation)
    decision.do(StopEngine(generation, diagnose))


def on_stopped(decision: Decision, engine: EngineState, diagnosis: PdctlError | None) -> PdctlError | None:
    """Returns the failure that it was stopped for, if any."""
    decision.enter(engine, Phase.DOWN)
    failure, engine.fault = diagnosis or engine.fault, None
    if failure is None:
        return None
    engine.failures, engine.last_error = (*engine.failures, failure), failure.message
    if len(engine.failures) <= decision.plan.supervisor.max_restarts:
        engine.since += min(LONGEST_BACKOFF, 2 ** min(len(engine.failures) - 1, 10) - 1)
    elif decision.state.stage is Stage.SERVING:
        engine.phase, engine.last_error = Phase.FAILED, engine.failures[0].message
        decision.say(f"{engine.name} failed {len(engine.failures)} times; giving up")
    return failure


def _blame(decision: Decision, engine: EngineState, error: PdctlError) -> None:
    state = decision.state
    if engine.admitted_at is not None and state.now - engine.admitted_at > STABLE_SECONDS:
        engine.failures = ()
    engine.fault, engine.last_error, engine.admitted_at = error, error.message, None
    if state.has_served:  # else it ends the start, and `up` prints it
        decision.say(error.message)


def _stop_when_drained(decision: Decision, engine: EngineState, requests: int) -> None:
    """A planned drain waits for as long as it takes. The watchdog and the proxy end requests that stall."""
    state, policy = decision.state, decision.plan.supervisor
    rollout = None if engine.fault else state.rollout
    limit = policy.drain_timeout if engine.fault or "drain_timeout" in policy.model_fields_set else None
    if rollout and rollout.timeout is not None and not rollout.is_loading:
        limit = rollout.timeout
    if not requests:
        stop(decision, engine)
    elif limit is not None and state.now - engine.since >= limit:
        # Where it only holds a prompt's blocks, the answer comes from another engine.
        cut = requests - sum(each.leases for each in state.report.engines if each.name == engine.name)
        if rollout and cut:
            rollout.cut += (f"{count(cut, 'request')} on {engine.name} after {limit:g} s",)
            decision.say(f"Cutting {rollout.cut[-1]}")
        stop(decision, engine)
    else:
        activity = f"waiting for {count(requests, 'request')}"
        if rollout and activity != engine.activity and state.now - rollout.told_at >= REMINDER_SECONDS:
            rollout.told_at = state.now
            decision.say(f"{engine.name} is {activity}")
        engine.activity = activity


def _start_those_due(decision: Decision, idle: list[EngineState]) -> None:
    state, lacks_room = decision.state, room_check(decision)
    changing = state.engines_in(Phase.STARTING, Phase.STOPPING)
    devices = {device for each in changing for device in each.instance.devices}
    for engine in sorted(idle, key=room_check(decision, is_strict=True)):
        instance = decision.planned.get(engine.name)
        if instance is None:
            del state.engines[engine.name]
            continue
        is_due = decision.is_outdated(engine) or (engine.phase is Phase.DOWN and state.now >= engine.since)
        # Engines that start at once on one device mis-size each other's KV cache.
        if is_due and devices.isdisjoint(instance.devices) and not lacks_room(engine):
            devices.update(instance.devices)
            _start(decision, engine)
            lacks_room = room_check(decision) if state.room else lacks_room


def _start(decision: Decision, engine: EngineState) -> None:
    state, instance, is_outdated = decision.state, decision.planned[engine.name], decision.is_outdated(engine)
    if instance.fingerprint != engine.fingerprint and not any(
        each.fingerprint == instance.fingerprint for each in state.engines_in(*IN_USE)
    ):
        state.is_verified = False
    is_restart = state.has_served and engine.generation > 0
    if state.has_served:
        decision.say(f"{'Restarting' if is_restart else 'Starting'} {engine.name}")
    state.engines[engine.name] = started = EngineState(
        instance,
        Phase.STARTING,
        since=state.now,
        activity="importing vLLM",
        protocol=CONNECTORS[decision.plan.transfer.connector].proxy_protocol,
        generation=state.new_number(),
        in_rollout=state.rollout is not None and (engine.in_rollout or is_outdated),
        may_blame_peers=engine.may_blame_peers,
        failures=() if is_outdated else engine.failures,
        last_error=engine.last_error,
        restarts=engine.restarts + is_restart,
        adapters=adapters_of(instance),
        loaded=tuple(adapters_of(instance)),
    )
    decision.do(StartEngine(started.generation, instance))
