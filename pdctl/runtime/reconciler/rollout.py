"""Restart and reload. Each only changes what is wanted; outdated engines are then replaced in turn."""

from pdctl.errors import BadInputError, PdctlError
from pdctl.runtime.reconciler import adapters, engines, proofs, proxies
from pdctl.runtime.reconciler.actions import EndCommand, LoadPlan
from pdctl.runtime.reconciler.events import PlanLoaded, ReloadRequested, RestartRequested
from pdctl.runtime.reconciler.state import Decision, EngineState, Phase, Rollout, Stage, State

# A command waits this long for the old proxy to exit, and then leaves it to finish its streams.
PROXY_PATIENCE = 3.0


def on_request(decision: Decision, event: RestartRequested | ReloadRequested) -> None:
    state = decision.state
    refusal: PdctlError | None = None
    if state.stage is not Stage.SERVING:
        refusal = PdctlError(f"{decision.plan.name} is starting or stopping", "See `pdctl status --watch`.")
    elif state.rollout:
        refusal = PdctlError("a restart or reload is under way", "Wait for it: `pdctl status --watch`.")
    elif isinstance(event, ReloadRequested):
        decision.do(LoadPlan())
    elif event.target == "proxy":
        decision.say("Restarting the proxy")
        state.proxy_min_generation = state.new_number()
    elif targets := [each for each in state.engines.values() if event.target in (None, each.name, each.role)]:
        for engine in targets:
            engine.min_generation = state.new_number()
    else:
        refusal = BadInputError(
            f"{decision.plan.name} has no instance {event.target!r}",
            f"Choose one of: {', '.join(state.engines)}, proxy.",
        )
    if refusal:
        decision.do(EndCommand(event.command, refusal))
    else:
        state.rollout = Rollout(event.command, is_loading=isinstance(event, ReloadRequested))


def on_plan_loaded(decision: Decision, rollout: Rollout, event: PlanLoaded) -> None:
    state = decision.state
    new_secrets = event.credentials.changes_from(state.credentials)
    for line in [*event.differences, *new_secrets] or ["Nothing has changed"]:
        decision.say(line)
    if event.plan.supervisor != decision.plan.supervisor:  # the new limits may be the cure
        for engine in state.engines_in(Phase.FAILED):
            engine.phase, engine.since, engine.failures = Phase.DOWN, state.now, ()
    for engine in state.engines.values():
        engine.stuck_adapters = frozenset()
    rollout.is_loading, rollout.previous = False, (decision.plan, state.credentials)
    state.credentials = event.credentials
    decision.follow(event.plan)


def on_failure(decision: Decision, error: PdctlError) -> None:
    """Something that the rollout started did not come up. Healing takes over from here."""
    state, rollout = decision.state, decision.state.rollout
    if rollout is None or rollout.error or rollout.is_loading:
        return
    if rollout.previous is None:
        finish(decision, error)
        return
    decision.say("Rolling back")
    plan, state.credentials = rollout.previous
    decision.follow(plan)
    rollout.error = PdctlError(f"the reload was rolled back: {error.message}", error.fix)


def call_off_drains(decision: Decision) -> None:
    """A draining engine goes back to work if its replacement is no longer wanted, or no longer safe."""
    state = decision.state
    for engine in state.engines_in(Phase.DRAINING):
        if engine.fault is None and (not decision.is_outdated(engine) or _awaited_for(state, engine)):
            decision.say(f"{engine.name} goes on serving for now")
            engines.admit(decision, engine)


def advance(decision: Decision) -> None:
    """Removals first and additions last, so that cores and memory are free before they are taken."""
    state, rollout = decision.state, decision.state.rollout
    if rollout is None or rollout.is_loading or any(each.in_rollout for each in state.engines.values()):
        return
    outdated = [engine for engine in state.engines.values() if decision.is_outdated(engine)]
    missing = [instance for instance in decision.plan.instances if instance.name not in state.engines]
    if outdated:
        engine = min(outdated, key=lambda each: _turn(decision, each))
        if engine.phase is Phase.SERVING:
            _drain_when_safe(decision, rollout, engine)
    elif missing:
        state.engines[missing[0].name] = EngineState(missing[0], in_rollout=True)


def are_engines_current(decision: Decision) -> bool:
    running = decision.state.engines.values()
    is_whole = len(running) == len(decision.plan.instances)
    is_replacing = any(engine.in_rollout or decision.is_outdated(engine) for engine in running)
    return is_whole and not is_replacing and adapters.are_current(decision)


def finish_when_done(decision: Decision) -> None:
    state, rollout = decision.state, decision.state.rollout
    if rollout is None or rollout.is_loading or not are_engines_current(decision):
        return
    is_leaving = any(state.now - each.since < PROXY_PATIENCE for each in state.proxies_in(Phase.DRAINING))
    is_settled = proxies.is_current(decision) and state.confirmed == state.sent and not is_leaving
    # A roll-back does not wait for a proxy that can't start under either plan.
    if (is_settled and not proofs.needs_split_measured(decision)) or (
        rollout.error and state.proxy_failures > 1
    ):
        finish(decision, rollout.error)


def finish(decision: Decision, error: PdctlError | None) -> None:
    state = decision.state
    if state.rollout:
        decision.do(EndCommand(state.rollout.command, error))
    state.rollout, state.proxy_min_generation = None, 0
    for engine in state.engines.values():
        engine.min_generation, engine.in_rollout = 0, False


def _turn(decision: Decision, engine: EngineState) -> tuple[bool, bool, bool]:
    """One that serves nobody goes first, since it may then stand in. Next come those that give room back."""
    old, new = engine.instance, decision.planned.get(engine.name)
    shrinks = new is None or new.kv_cache_bytes < old.kv_cache_bytes or new.has_pool < old.has_pool
    return engine.phase is Phase.SERVING, new is not None, not shrinks


def _drain_when_safe(decision: Decision, rollout: Rollout, engine: EngineState) -> None:
    if awaited := _awaited_for(decision.state, engine):
        if rollout.waits_for != awaited.name:
            rollout.waits_for = awaited.name
            decision.say(f"Waiting for {awaited.name} to come back before stopping {engine.name}")
        return
    decision.say(f"Draining {engine.name}")
    decision.enter(engine, Phase.DRAINING)
    engine.in_rollout, rollout.waits_for = True, ""


def _awaited_for(state: State, engine: EngineState) -> EngineState | None:
    """Never stop the last serving engine of a role while another engine is on its way back."""
    others = [other for other in state.engines.values() if other is not engine]
    if any(other.phase is Phase.SERVING and other.role == engine.role for other in others):
        return None
    return next((other for other in others if other.phase not in (Phase.SERVING, Phase.FAILED)), None)
