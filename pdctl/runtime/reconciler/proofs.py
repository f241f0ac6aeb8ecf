"""Which canaries an engine must pass before it gets traffic, and who is to blame when one fails."""

from pdctl.errors import PdctlError
from pdctl.runtime.reconciler import engines
from pdctl.runtime.reconciler.actions import CheckHealth, MeasureSplit, RunCanary
from pdctl.runtime.reconciler.events import CanaryEnded, SplitMeasured
from pdctl.runtime.reconciler.state import IN_USE, Decision, EngineState, Phase, Stage

EJECTION_SECONDS = 1.0  # before an ejected engine's canary, so that one that keeps failing does not flap


def advance(decision: Decision) -> None:
    """An engine passes a canary alone, and then joins the proof policy, which pairs it with enough peers.

    Its peers are the other role's engines with its fingerprint.
    """
    state = decision.state
    if state.stage is Stage.STARTING:
        _open_when_all_are_proven(decision)
    else:
        for engine in state.engines_in(Phase.PROVING):
            if state.proofs.is_tried(engine.generation):
                _admit_or_blame(decision, engine)
    busy = {generation for canary in state.canaries for generation in canary}
    for engine in state.engines_in(Phase.PROVING, Phase.EJECTED):
        is_ejected = engine.phase is Phase.EJECTED
        if engine.generation not in busy and (is_ejected or engine.generation not in state.proofs):
            _run(decision, RunCanary((engine.generation,), delay=EJECTION_SECONDS if is_ejected else 0))
            busy.add(engine.generation)
    for canary in state.proofs.due(state.now, busy):
        # The long prompt is the costly one, so each engine sees it once, not once for each peer.
        _run(decision, RunCanary((canary.prefill, canary.decode), crosses_step=canary.is_first))
    _measure_split(decision, state.engines_in(Phase.SERVING))


def on_canary_ended(decision: Decision, event: CanaryEnded) -> None:
    state, error = decision.state, event.error
    engine = state.engine_of(event.generations[-1])
    if engine is None or event.generations not in state.canaries:
        return
    state.canaries -= {event.generations}
    if len(event.generations) == 1:
        _on_alone(decision, engine, error)
        return
    state.is_verified = error is None
    if error and state.stage is Stage.STARTING:
        engines.fail(decision, engine, error)
    else:
        prefill, decode = event.generations
        state.proofs.record(prefill, decode, error, state.now)


def on_split_measured(decision: Decision, engine: EngineState, event: SplitMeasured) -> None:
    decision.state.canaries -= {(event.generation,)}
    decision.state.measured_for, decision.state.measured_split = engine.fingerprint, event.min_split_tokens


def needs_split_measured(decision: Decision) -> bool:
    settings, state = decision.plan.proxy.settings, decision.state
    is_open = settings.routing == "auto" and settings.min_split_tokens is None
    is_due = is_open and state.measured_for != decision.fingerprint
    return is_due and _measurable(decision, state.engines_in(Phase.PROVING, Phase.SERVING)) is not None


def _measurable(decision: Decision, candidates: list[EngineState]) -> EngineState | None:
    return next((e for e in candidates if (e.role, e.fingerprint) == ("decode", decision.fingerprint)), None)


def _run(decision: Decision, canary: RunCanary) -> None:
    decision.state.canaries |= {canary.generations}
    decision.do(canary)


def _on_alone(decision: Decision, engine: EngineState, error: PdctlError | None) -> None:
    if error and engine.phase is Phase.EJECTED:
        why = f"the proxy took {engine.name} out, and {error.message}"
        engines.drain_and_replace(decision, engine, PdctlError(why))
    elif error:
        engines.fail(decision, engine, error)
    elif engine.phase is Phase.EJECTED:
        decision.say(f"{engine.name} passed the canary after the proxy took it out")
        engines.admit(decision, engine)
    elif engine.phase is Phase.PROVING:
        decision.state.proofs.add(engine.generation, engine.role, engine.fingerprint)


def _admit_or_blame(decision: Decision, engine: EngineState) -> None:
    """A restart can leave stale state in a peer, so a broken pair is first held against the older side."""
    state, failures = decision.state, decision.state.proofs.failures(engine.generation)
    broken = [(peer, error) for peer in state.engines_in(*IN_USE) if (error := failures.get(peer.generation))]
    is_new_config = engine.in_rollout and state.rollout is not None and state.rollout.previous is not None
    if broken and (is_new_config or not engine.may_blame_peers):
        engines.fail(decision, engine, broken[0][1])
        return
    # Both in one change of the table, so that no request crosses a broken pair.
    for peer, error in broken:
        peer.may_blame_peers = False
        why = f"{peer.name} can't work with the new {engine.name}: {error.message}"
        engines.drain_and_replace(decision, peer, PdctlError(why))
    engines.admit(decision, engine)


def _open_when_all_are_proven(decision: Decision) -> None:
    state = decision.state
    everyone = list(state.engines.values())
    if not all(
        each.phase is Phase.PROVING
        and state.proofs.is_tried(each.generation)
        and not decision.is_outdated(each)
        for each in everyone
    ):
        return
    if needs_split_measured(decision):
        _measure_split(decision, everyone)
    elif state.proxies_in(Phase.SERVING):
        for engine in everyone:
            engines.admit(decision, engine)
        decision.do(CheckHealth())


def _measure_split(decision: Decision, candidates: list[EngineState]) -> None:
    state, decode = decision.state, _measurable(decision, candidates)
    if decode and needs_split_measured(decision) and not state.canaries:
        state.canaries |= {(decode.generation,)}
        decision.do(MeasureSplit(decode.generation))
