"""Which canaries an engine must pass before it gets traffic, and who is to blame when one fails."""

from pdctl.errors import PdctlError
from pdctl.runtime.reconciler import engines
from pdctl.runtime.reconciler.actions import CheckHealth, MeasureSplit, RunCanary
from pdctl.runtime.reconciler.events import CanaryEnded
from pdctl.runtime.reconciler.state import Decision, EngineState, Pair, Phase, Stage, State

EJECTION_SECONDS = 1.0  # before an ejected engine's canary, so that one that keeps failing does not flap


def advance(decision: Decision) -> None:
    state = decision.state
    for engine in state.engines_in(Phase.PROVING, Phase.EJECTED):
        if not engine.passed_alone:
            delay = EJECTION_SECONDS if engine.phase is Phase.EJECTED else 0
            run(decision, RunCanary((engine.generation,), delay=delay))
        elif state.stage is Stage.STARTING:
            _prove_pairs(decision, engine, state.engines_in(Phase.PROVING))
        elif _prove_pairs(decision, engine, _in_use(state)):
            _judge(decision, engine)
    if state.stage is Stage.STARTING:
        _open_when_all_are_proven(decision)
    else:
        _measure_split(decision, state.engines_in(Phase.SERVING))


def run(decision: Decision, canary: RunCanary) -> None:
    """One at a time on each engine, since a decode's counters can't tell two apart."""
    state = decision.state
    busy = {state.measuring, *(generation for running in state.canaries for generation in running)}
    if busy.isdisjoint(canary.generations):
        state.canaries |= {canary.generations}
        decision.do(canary)


def on_canary_ended(decision: Decision, event: CanaryEnded) -> None:
    state, error = decision.state, event.error
    if event.generations not in state.canaries:
        return
    state.canaries -= {event.generations}
    tested = [engine for generation in event.generations if (engine := state.engine_of(generation))]
    if len(tested) == 1:
        _on_alone(decision, tested[0], error)
        return
    pair = pair_of(*tested)
    state.is_verified = error is None
    if pair in state.pairs:
        state.audit.results += ((pair, error),)
    elif error and state.stage is Stage.STARTING:
        engines.fail(decision, tested[1], error)
    else:
        state.pairs[pair] = error
        for engine in tested:
            engine.crossed_step |= error is None


def needs_split_measured(decision: Decision) -> bool:
    settings, state = decision.plan.proxy.settings, decision.state
    is_open = settings.routing == "auto" and settings.min_split_tokens is None and not state.is_measured
    return is_open and any(e.role == "decode" for e in state.engines_in(Phase.PROVING, Phase.SERVING))


def pair_of(one: EngineState, other: EngineState) -> Pair:
    prefill, decode = (one, other) if one.role == "prefill" else (other, one)
    return prefill.generation, decode.generation


def _on_alone(decision: Decision, engine: EngineState, error: PdctlError | None) -> None:
    if error is None:
        engine.passed_alone = True
        if engine.phase is Phase.EJECTED:
            decision.say(f"{engine.name} passed the canary after the proxy took it out")
            engines.admit(decision, engine)
    elif engine.phase is Phase.EJECTED:
        engines.condemn(
            decision, engine, PdctlError(f"the proxy took {engine.name} out, and {error.message}")
        )
    else:
        engines.fail(decision, engine, error)


def _prove_pairs(decision: Decision, engine: EngineState, candidates: list[EngineState]) -> bool:
    """Whether each of its pairs has a result."""
    state = decision.state
    untried = [peer for peer in _peers(engine, candidates) if pair_of(engine, peer) not in state.pairs]
    for peer in untried:
        if peer.passed_alone:
            # The long prompt is the costly one, so each engine sees it once, not once for each peer.
            is_first = not (engine.crossed_step and peer.crossed_step)
            run(decision, RunCanary(pair_of(engine, peer), crosses_step=is_first))
    return not untried


def _judge(decision: Decision, engine: EngineState) -> None:
    """A restart can leave stale state in a peer, so a broken pair is first held against the older side."""
    state = decision.state
    peers = _peers(engine, _in_use(state))
    broken = [(peer, error) for peer in peers if (error := state.pairs[pair_of(engine, peer)])]
    is_new_config = engine.in_rollout and state.rollout is not None and state.rollout.previous is not None
    if broken and (is_new_config or not engine.may_blame_peers):
        engines.fail(decision, engine, broken[0][1])
        return
    # Both in one change of the table, so that no request crosses a broken pair.
    for peer, error in broken:
        peer.may_blame_peers = False
        why = f"{peer.name} can't work with the new {engine.name}: {error.message}"
        engines.condemn(decision, peer, PdctlError(why))
    engines.admit(decision, engine)


def _open_when_all_are_proven(decision: Decision) -> None:
    state = decision.state
    everyone = list(state.engines.values())
    if not all(
        _is_proven(state, engine, everyone) and not decision.is_outdated(engine) for engine in everyone
    ):
        return
    if needs_split_measured(decision):
        _measure_split(decision, everyone)
    elif state.proxies_in(Phase.SERVING):
        for engine in everyone:
            engines.admit(decision, engine)
        decision.do(CheckHealth())


def _is_proven(state: State, engine: EngineState, others: list[EngineState]) -> bool:
    has_pairs = all(pair_of(engine, peer) in state.pairs for peer in _peers(engine, others))
    return engine.phase is Phase.PROVING and engine.passed_alone and has_pairs


def _measure_split(decision: Decision, candidates: list[EngineState]) -> None:
    state = decision.state
    decode = next((engine for engine in candidates if engine.role == "decode"), None)
    if decode and needs_split_measured(decision) and state.measuring is None and not state.canaries:
        state.measuring = decode.generation
        decision.do(MeasureSplit(decode.generation))


def _in_use(state: State) -> list[EngineState]:
    """Those that have traffic, or may get it again without another canary."""
    return [each for each in state.engines_in(Phase.SERVING, Phase.EJECTED, Phase.DRAINING) if not each.fault]


def _peers(engine: EngineState, candidates: list[EngineState]) -> list[EngineState]:
    return [peer for peer in candidates if peer.role != engine.role]
