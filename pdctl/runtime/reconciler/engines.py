"""One engine's way through its phases. A first start, healing and a rollout all take it."""

from pdctl.errors import PdctlError
from pdctl.plan.command.adapters import adapters_of
from pdctl.runtime.reconciler.actions import StartEngine, StopEngine
from pdctl.runtime.reconciler.state import Decision, EngineState, Phase, Stage

STABLE_SECONDS = 60.0  # an engine that served this long starts a new count of failures
LONGEST_BACKOFF = 60.0


def advance(decision: Decision) -> None:
    state, policy = decision.state, decision.plan.supervisor
    # Even when overdue, the proxy must have heard of a drain: else it would count the removal as a death.
    heard = {each.epoch for each in state.confirmed.table.engines if each.draining} if state.confirmed else ()
    busy = {each.name for each in state.report.engines if each.in_flight}
    for engine in state.engines.values():
        waited = state.now - engine.since
        is_drained = engine.name not in busy or waited >= policy.drain_timeout
        if engine.phase in (Phase.STARTING, Phase.PROVING) and decision.is_outdated(engine):
            stop(decision, engine)  # it serves nobody, so it need not wait for its turn
        elif engine.phase is Phase.STARTING and waited > policy.start_timeout:
            error = PdctlError(
                f"{engine.name} was still {engine.activity} after {policy.start_timeout:.0f} s",
                f"See `pdctl logs {engine.name}`. If it is only slow, raise supervisor.start_timeout.",
            )
            fail(decision, engine, error)
        elif engine.phase is Phase.DRAINING and engine.epoch in heard and is_drained:
            stop(decision, engine)
    changing = state.engines_in(Phase.STARTING, Phase.STOPPING)
    taken = {device for each in changing for device in each.instance.devices}
    for engine in state.engines_in(Phase.DOWN, Phase.FAILED):
        _start_when_due(decision, engine, taken)


def admit(decision: Decision, engine: EngineState) -> None:
    decision.enter(engine, Phase.SERVING)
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


def _start_when_due(decision: Decision, engine: EngineState, taken: set[int]) -> None:
    state, instance = decision.state, decision.planned.get(engine.name)
    if instance is None:
        del state.engines[engine.name]
        return
    is_outdated = decision.is_outdated(engine)
    if not is_outdated and (engine.phase is Phase.FAILED or state.now < engine.since):
        return
    # Engines that start at once on one device mis-size each other's KV cache.
    if not taken.isdisjoint(instance.devices):
        return
    taken.update(instance.devices)
    is_restart = state.has_served and engine.generation > 0
    if state.has_served:
        decision.say(f"{'Restarting' if is_restart else 'Starting'} {engine.name}")
    state.engines[engine.name] = started = EngineState(
        instance,
        Phase.STARTING,
        since=state.now,
        activity="importing vLLM",
        generation=state.new_number(),
        in_rollout=state.rollout is not None and (engine.in_rollout or is_outdated),
        may_blame_peers=engine.may_blame_peers,
        failures=() if is_outdated else engine.failures,
        last_error=engine.last_error,
        restarts=engine.restarts + is_restart,
        adapters=adapters_of(instance),
    )
    decision.do(StartEngine(started.generation, instance))
