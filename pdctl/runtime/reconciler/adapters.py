"""Bring the LoRA adapters of running engines into line with the plan, without a restart."""

from pdctl.plan.command.adapters import adapters_of
from pdctl.runtime.reconciler.actions import ChangeAdapter
from pdctl.runtime.reconciler.events import AdapterChanged
from pdctl.runtime.reconciler.state import Decision, EngineState, Phase


def advance(decision: Decision) -> None:
    """Removals wait for all else, so that a reload that is rolled back has taken no adapter away."""
    changes = [(engine, _next_change(decision, engine)) for engine in _staying(decision)]
    is_loading = any(change and change.loads for _, change in changes)
    is_replacing = decision.is_replacing()
    for engine, change in changes:
        if change is None:
            engine.instance = decision.planned[engine.name]
        elif not engine.is_changing_adapter and (change.loads or not (is_loading or is_replacing)):
            engine.is_changing_adapter = True
            decision.say(
                f"{'Loading' if change.loads else 'Removing'} {change.adapter.name} on {engine.name}"
            )
            decision.do(change)


def are_current(decision: Decision) -> bool:
    return not any(each.is_changing_adapter or _next_change(decision, each) for each in _staying(decision))


def on_changed(decision: Decision, engine: EngineState, event: AdapterChanged) -> None:
    engine.is_changing_adapter = False
    was_missing = event.error and not event.adapter.stamp
    if event.adapter not in engine.adapters and not was_missing:
        engine.loaded += (event.adapter,)
    if event.error:
        # A restart would fail at the same adapter, and take the engine's other models with it.
        engine.stuck_adapters |= {event.adapter}
        decision.say(event.error.message)
    else:
        engine.adapters ^= {event.adapter}


def _staying(decision: Decision) -> list[EngineState]:
    engines = decision.state.engines_in(Phase.SERVING, Phase.EJECTED)
    return [engine for engine in engines if not decision.is_outdated(engine)]


def _next_change(decision: Decision, engine: EngineState) -> ChangeAdapter | None:
    wanted = adapters_of(decision.planned[engine.name])
    differing = (wanted ^ engine.adapters) - engine.stuck_adapters
    if not differing:
        return None
    adapter = min(differing & wanted or differing)
    return ChangeAdapter(engine.generation, adapter, loads=adapter in wanted)
