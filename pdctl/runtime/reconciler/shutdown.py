"""The end of a deployment: let requests finish, then stop every process."""

from pdctl.errors import PdctlError
from pdctl.runtime.reconciler import engines, proxies, rollout
from pdctl.runtime.reconciler.state import IN_USE, Decision, Phase, Stage

CLOSE_SECONDS = 5.0  # for a proxy to send its last answers, or its last errors


def begin(decision: Decision, *, at_once: bool, error: PdctlError | None = None) -> None:
    """Asked twice, it stops at once."""
    state = decision.state
    if state.stage in (Stage.CLOSING, Stage.ENDED):
        return
    rollout.finish(decision, error or PdctlError("the deployment was stopped meanwhile"))
    state.error, state.stage_since = error, state.now
    if state.stage is Stage.SERVING and not at_once:
        state.stage = Stage.DRAINING
        decision.say("Draining")
        return
    state.stage = Stage.CLOSING
    for proxy in state.proxies_in(Phase.STARTING, Phase.SERVING, Phase.DRAINING):
        (proxies.dismiss if state.has_served else proxies.stop)(decision, proxy)


def advance(decision: Decision) -> None:
    state = decision.state
    if state.stage is Stage.DRAINING:
        has_heard = state.confirmed is not None and state.confirmed.refuses_requests
        is_idle = has_heard and not (state.report.in_flight or state.report.queued)
        if is_idle or state.now - state.stage_since >= decision.plan.supervisor.drain_timeout:
            begin(decision, at_once=True)
    in_use = IN_USE if state.stage is Stage.CLOSING else ()
    for engine in state.engines_in(Phase.STARTING, Phase.PROVING, *in_use):
        engines.stop(decision, engine)
    if state.stage is Stage.CLOSING:
        if state.now - state.stage_since >= CLOSE_SECONDS:
            for proxy in state.proxies_in(Phase.DRAINING):
                proxies.stop(decision, proxy)
        if not state.proxies and not any(engine.has_process for engine in state.engines.values()):
            state.stage = Stage.ENDED
            decision.say("Stopped")
