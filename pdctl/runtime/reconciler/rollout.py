"""Restart and reload. Each only changes what is wanted; outdated engines are then replaced in turn.

A change of fingerprint, called an upgrade, takes the same steps. Engines of two fingerprints are never
paired, so each serves alone until a peer with its own is proven.
"""

from collections import Counter
from math import inf

from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.result import Plan
from pdctl.runtime.reconciler import adapters, engines, proofs, proxies
from pdctl.runtime.reconciler.actions import EndCommand, LoadPlan
from pdctl.runtime.reconciler.events import FilesChanged, PlanLoaded, ReloadRequested, RestartRequested
from pdctl.runtime.reconciler.room import Room
from pdctl.runtime.reconciler.state import Decision, EngineState, Phase, Rollout, Stage

# A command waits this long for the old proxy to exit, and then leaves it to finish its streams.
PROXY_PATIENCE = 3.0


def on_request(decision: Decision, event: RestartRequested | ReloadRequested) -> None:
    state = decision.state
    refusal: PdctlError | None = None
    if state.stage is not Stage.SERVING:
        refusal = PdctlError(f"{decision.plan.name} is starting or stopping", "See `pdctl status --watch`.")
    elif state.rollout and state.rollout.command is not None:
        refusal = PdctlError(
            "a restart or reload is under way", "Wait for it, or end its command with Ctrl-C and try again."
        )
    elif isinstance(event, ReloadRequested):
        running = (each for each in state.engines.values() if each.has_process)
        decision.do(
            LoadPlan(event.command, frozenset(adapter for each in running for adapter in each.loaded))
        )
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
        return
    # It takes over any change that nobody waits for. One that is rolling back has nothing to return to.
    earlier = state.rollout or Rollout()
    loads_for = event.command if isinstance(event, ReloadRequested) else earlier.loads_for
    state.rollout = Rollout(
        event.command, event.timeout, loads_for, None if earlier.error else earlier.previous
    )


def on_plan_loaded(decision: Decision, rollout: Rollout, event: PlanLoaded) -> None:
    state = decision.state
    room = _room_for(decision, event.plan, event.room)
    if refusal := _outage_of(decision, event.plan, room):
        on_plan_refused(decision, rollout, refusal)
        return
    new_secrets = event.credentials.changes_from(state.credentials)
    for line in [*event.differences, *new_secrets] or ["Nothing has changed"]:
        decision.say(line)
    if event.plan.supervisor != decision.plan.supervisor:  # the new limits may be the cure
        for engine in state.engines_in(Phase.FAILED):
            engine.phase, engine.since, engine.failures = Phase.DOWN, state.now, ()
    for engine in state.engines.values():
        engine.stuck_adapters = frozenset()
    if rollout.previous is None or are_engines_current(decision):  # else this plan has yet to prove itself
        rollout.previous = decision.plan, state.credentials
    rollout.loads_for, rollout.error = None, None
    state.credentials, state.room = event.credentials, room
    decision.follow(event.plan)


def on_plan_refused(decision: Decision, rollout: Rollout, error: PdctlError) -> None:
    """A change that the command took over goes on, without the command's limit."""
    rollout.loads_for, rollout.timeout = None, None
    end_command(decision, rollout, error)


def on_files_changed(decision: Decision, event: FilesChanged) -> None:
    """There is no way back from this change, since the old files are gone."""
    if event.stale is decision.plan:
        decision.say(f"{' and '.join(event.files)} changed on disk, so every engine must load the new files")
        decision.state.room = _room_for(decision, event.plan, event.room)
        decision.follow(event.plan)


def is_replacement(decision: Decision, engine: EngineState) -> bool:
    """Whether its failure is the rollout's. Any failure of a new model is, while the old one can return."""
    previous = decision.state.rollout and decision.state.rollout.previous
    is_new_model = bool(previous and previous[0].fingerprint != engine.fingerprint)
    return (engine.in_rollout or is_new_model) and not decision.is_outdated(engine)


def on_failure(decision: Decision, error: PdctlError) -> None:
    """Something that the rollout started did not come up. Healing takes over from here."""
    state, rollout = decision.state, decision.state.rollout
    if rollout is None or rollout.error:
        return
    if rollout.previous is None:
        if not rollout.is_loading:
            finish(decision, error)
        return
    decision.say("Rolling back")
    plan, state.credentials = rollout.previous
    decision.follow(plan)
    rollout.error = PdctlError(f"the reload was rolled back: {error.message}", error.fix)


def advance(decision: Decision) -> None:
    """One engine drains at a time, and each new one starts as soon as there is room for it."""
    state = decision.state
    if not state.rollout and state.has_served and any(map(decision.is_outdated, state.engines.values())):
        state.rollout = Rollout()
    for name, instance in decision.planned.items():
        if name not in state.engines:
            state.engines[name] = EngineState(instance, in_rollout=state.rollout is not None)
    _call_off_drains(decision)
    rollout = state.rollout
    if rollout is None or rollout.is_loading:
        return
    lacks_room = engines.room_check(decision)
    movable = [engine for engine in state.engines.values() if not lacks_room(engine)]
    outdated = [engine for engine in movable if decision.is_outdated(engine)]
    # One that serves nobody goes first, since it may then stand in.
    is_turn = all(each.phase is Phase.SERVING for each in outdated)
    if outdated and is_turn and not any(each.in_rollout for each in movable):
        _drain_when_safe(decision, rollout, _next_to_drain(decision, outdated))


def are_engines_current(decision: Decision) -> bool:
    return not decision.is_replacing() and adapters.are_current(decision)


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
        end_command(decision, state.rollout, error)
    state.rollout, state.proxy_min_generation = None, 0
    for engine in state.engines.values():
        engine.min_generation, engine.in_rollout = 0, False


def end_command(decision: Decision, rollout: Rollout, error: PdctlError | None) -> None:
    if rollout.cut:
        cut = f"the limit on draining cut {', '.join(rollout.cut)}"
        fix = "The change was made. Without --timeout and supervisor.drain_timeout, no request is cut."
        error = PdctlError(f"{error.message}\nAlso, {cut}", error.fix) if error else PdctlError(cut, fix)
    if rollout.command is not None:
        decision.do(EndCommand(rollout.command, error))
    rollout.command = None


def _room_for(decision: Decision, plan: Plan, room: Room) -> Room:
    state = decision.state
    present = [each.instance for each in state.engines.values() if each.has_process]
    previous = state.rollout.previous[0].instances if state.rollout and state.rollout.previous else ()
    return room.holding(present, previous, decision.plan.instances, plan.instances)


def _outage_of(decision: Decision, plan: Plan, room: Room) -> PdctlError | None:
    """One old engine must be able to serve until one new engine does. All others can make way for it."""
    old, new = decision.plan.instances, plan.instances
    is_restart = len(old) == 1 and any(each.name == old[0].name for each in new)  # it has no stand-in anyway
    if is_restart or any(room.has_successor(each, new, may_share_cpus=True) for each in old):
        return None
    staying, coming = next((one, other) for one in old[::-1] for other in new if one.name != other.name)
    short = room.lacks(coming, room.taken_by([staying]), may_share_cpus=True)
    return BadInputError(
        f"no new engine can start while an old one serves: the old {staying.name} and the new {coming.name} "
        f"can't share {short}. Nothing was changed",
        f"Lower kv_cache in a reload of its own first. Or run `pdctl down {plan.name}`, then `pdctl up`.",
    )


def _call_off_drains(decision: Decision) -> None:
    """A draining engine goes back to work if its replacement is no longer wanted, or no longer safe."""
    for engine in decision.state.engines_in(Phase.DRAINING):
        if engine.fault is None and (not decision.is_outdated(engine) or _awaited_for(decision, engine)):
            decision.say(f"{engine.name} goes on serving for now")
            engines.admit(decision, engine)


def _next_to_drain(decision: Decision, outdated: list[EngineState]) -> EngineState:
    state, room, taken = decision.state, decision.state.room, decision.state.taken()
    left, sizes = (Counter(each.role for each in group) for group in (outdated, state.engines.values()))

    def turn(engine: EngineState) -> tuple[bool, bool, float, bool]:
        """Removals first, then those whose replacement can start at once. Old roles shrink evenly."""
        new = decision.planned.get(engine.name)
        waits = bool(room and new and room.lacks(new, _without(taken, room.taken_by([engine.instance]))))
        return new is not None, waits, (1 - left[engine.role]) / sizes[engine.role], engine.role != "prefill"

    order = sorted(outdated, key=turn)
    if room and len(state.engines_in(Phase.SERVING)) == len(order) > 1:
        # No new engine serves yet, so one beside which a new engine fits must go last.
        staying = (
            engine
            for may_share_cpus in (False, True)
            for engine in reversed(order)
            if room.has_successor(engine.instance, decision.plan.instances, may_share_cpus=may_share_cpus)
        )
        order.remove(next(staying, order[-1]))
    return order[0]


def _without(taken: Counter[str], freed: Counter[str]) -> Counter[str]:
    rest = taken.copy()
    rest.subtract(freed)
    return rest


def _drain_when_safe(decision: Decision, rollout: Rollout, engine: EngineState) -> None:
    awaited = _awaited_for(decision, engine)
    if awaited is None:
        decision.say(f"Draining {engine.name}")
        decision.enter(engine, Phase.DRAINING)
        engine.in_rollout, rollout.waits_for, rollout.told_at = True, "", -inf
        if not decision.state.engines_in(Phase.SERVING):
            decision.say("No other engine serves, so new requests wait until one is ready")
    elif awaited.phase is Phase.FAILED:
        earlier = f"{rollout.error.message}\n" if rollout.error else ""
        message = f"{engine.name} goes on serving, since {awaited.name} can't start: {awaited.last_error}"
        end_command(decision, rollout, PdctlError(earlier + message, "Mend that, and run `pdctl reload`."))
    elif rollout.waits_for != awaited.name:
        rollout.waits_for = awaited.name
        decision.say(f"Waiting for {awaited.name} to come back before stopping {engine.name}")


def _awaited_for(decision: Decision, engine: EngineState) -> EngineState | None:
    """Never stop the last serving engine of a role while another engine is on its way back.

    Nor stop any more of an old model's engines while the wanted model has failed to serve.
    """
    others = [other for other in decision.state.engines.values() if other is not engine]
    serving = [other for other in others if other.phase is Phase.SERVING]
    is_proven = any(each.fingerprint == decision.fingerprint for each in (engine, *serving))
    if is_proven and any(other.role == engine.role for other in serving):
        return None
    lacks_room = engines.room_check(decision)
    settled = (Phase.SERVING, Phase.FAILED) if is_proven else (Phase.SERVING,)
    absent = [other for other in others if other.phase not in settled and not lacks_room(other)]
    return min(absent, key=lambda other: other.phase is Phase.FAILED, default=None)
