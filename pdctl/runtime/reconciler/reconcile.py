"""Take in one event, then do whatever brings the deployment closer to its plan."""

from pdctl.errors import PdctlError
from pdctl.plan.result import Plan
from pdctl.proxy.credentials import Credentials
from pdctl.runtime.reconciler import adapters, audit, engines, events, proofs, proxies, rollout, shutdown
from pdctl.runtime.reconciler.state import Decision, EngineState, Phase, ProxyState, Stage, State


def initial_state(plan: Plan, credentials: Credentials | None = None, fallback: Plan | None = None) -> State:
    return State(
        credentials or Credentials(),
        fallback,
        engines={each.name: EngineState(each) for each in plan.instances},
    )


def reconcile(plan: Plan, state: State, event: events.Event) -> Decision:
    """Neither argument is changed. The decision holds the plan too, since a reload or roll-back sets it."""
    decision = Decision(plan, state.copy())
    decision.state.now = max(state.now, event.at)
    _take_in(decision, event)
    _advance(decision)
    return decision


def _take_in(decision: Decision, event: events.Event) -> None:
    state = decision.state
    match event:
        case events.Tick():
            audit.on_tick(decision, event)
        case events.ProcessEvent() if engine := state.engine_of(event.generation):
            _on_engine_event(decision, engine, event)
        case events.ProcessEvent() if proxy := state.proxies.get(event.generation):
            _on_proxy_event(decision, proxy, event)
        case events.CanaryEnded():
            proofs.on_canary_ended(decision, event)
        case events.ProxiesReported():
            proxies.on_reported(decision, event)
        case events.HealthChecked(error=None) if state.stage is Stage.STARTING:
            # An engine that has failed meanwhile still ends the start.
            if not state.engines_in(Phase.STOPPING):
                state.stage, state.has_served = Stage.SERVING, True
        case events.HealthChecked() if state.stage is Stage.STARTING:
            shutdown.begin(decision, at_once=True, error=event.error)
        case events.KeysRead():
            proxies.on_keys_read(decision, event)
        case events.RestartRequested() | events.ReloadRequested():
            rollout.on_request(decision, event)
        case events.ClientLeft() if state.rollout and state.rollout.command == event.command:
            rollout.end_command(decision, state.rollout, None)
        case events.PlanLoaded() if state.rollout and state.rollout.loads_for == event.command:
            rollout.on_plan_loaded(decision, state.rollout, event)
        case events.PlanRefused() if state.rollout and state.rollout.loads_for == event.command:
            rollout.on_plan_refused(decision, state.rollout, event.error)
        case events.StopRequested():
            shutdown.begin(decision, at_once=event.at_once)


def _on_engine_event(decision: Decision, engine: EngineState, event: events.Event) -> None:
    match event:
        case events.EngineProgressed():
            engine.activity = event.activity
        case events.ProcessStarted() if engine.phase is Phase.STARTING:
            decision.enter(engine, Phase.PROVING)
        case events.SplitMeasured() if engine.phase is not Phase.STOPPING:
            proofs.on_split_measured(decision, engine, event)
        case events.AdapterChanged() if engine.phase is not Phase.STOPPING:
            adapters.on_changed(decision, engine, event)
            if event.error:
                rollout.on_failure(decision, event.error)
        case events.FilesChanged() if engine.phase is Phase.STARTING:
            rollout.on_files_changed(decision, event)
            engines.stop(decision, engine)
        case events.ProcessFailed() if engine.phase is not Phase.STOPPING:
            engines.fail(decision, engine, event.error)
        case events.ProcessStopped():
            if failure := engines.on_stopped(decision, engine, event.diagnosis):
                is_replacement = rollout.is_replacement(decision, engine)
                engine.in_rollout = False
                _on_failure(decision, failure, is_replacement)


def _on_proxy_event(decision: Decision, proxy: ProxyState, event: events.Event) -> None:
    match event:
        case events.ProcessStarted() if proxy.phase is Phase.STARTING:
            proxies.on_started(decision, proxy)
        case events.ProcessFailed() if proxy.phase is not Phase.STOPPING:
            was_starting = proxy.phase is Phase.STARTING
            proxies.on_failed(decision, proxy, event.error)
            if was_starting:
                _on_failure(decision, event.error, is_replacement=not proxies.is_current(decision))
        case events.ProcessStopped():
            del decision.state.proxies[proxy.generation]


def _on_failure(decision: Decision, error: PdctlError, is_replacement: bool) -> None:
    if decision.state.stage is Stage.STARTING:
        shutdown.begin(decision, at_once=True, error=error)
    elif is_replacement:
        rollout.on_failure(decision, error)


def _advance(decision: Decision) -> None:
    state = decision.state
    if not state.rollout and len(failed := state.engines_in(Phase.FAILED)) == len(state.engines):
        shutdown.begin(decision, at_once=True, error=failed[0].failures[0])
    if state.stage in (Stage.STARTING, Stage.SERVING):
        audit.advance(decision)
        proofs.advance(decision)
        rollout.advance(decision)
        engines.advance(decision)
        adapters.advance(decision)
        # Last, so that clients feel no setting that a roll-back would take away again.
        proxies.advance(decision, may_change=rollout.are_engines_current(decision))
    else:
        shutdown.advance(decision)
    proxies.send_table(decision)
    rollout.finish_when_done(decision)
