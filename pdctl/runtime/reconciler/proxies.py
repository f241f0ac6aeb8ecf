"""One proxy serves at a time, on a socket that outlives it. Earlier ones finish their requests beside it."""

from collections import Counter
from dataclasses import replace

from pdctl.errors import PdctlError
from pdctl.plan.command.proxy import disk_settings
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.notes import count
from pdctl.proxy.messages import EngineEntry, EngineTable
from pdctl.runtime.reconciler.actions import DismissProxy, ProxyConfig, SendTable, StartProxy, StopProxy
from pdctl.runtime.reconciler.events import KeysRead, ProxiesReported
from pdctl.runtime.reconciler.state import IN_USE, Decision, EngineState, Phase, ProxyState, Stage, State

LONGEST_BACKOFF = 10.0


def advance(decision: Decision, *, may_change: bool) -> None:
    """A proxy that can't start is tried for ever: the engines are healthy, and cost far more to start."""
    state = decision.state
    if may_change or state.proxy_config is None:
        state.proxy_config = _config(decision)
    state.proxy_config = _without_revoked(state.proxy_config, state.allowed_keys)
    if _has_one_key_file(decision):  # whatever a reload or a roll-back has read earlier
        state.credentials = replace(state.credentials, keys=state.allowed_keys)
        in_use = replace(state.proxy_config.credentials, keys=state.allowed_keys)
        state.proxy_config = replace(state.proxy_config, credentials=in_use)
    if state.proxies_in(Phase.STARTING) or state.now < state.proxy_start_at:
        return
    if not state.proxies_in(Phase.SERVING) or (may_change and not is_current(decision)):
        proxy = ProxyState(state.new_number(), state.proxy_config.cpus, Phase.STARTING, state.now)
        state.proxies[proxy.generation] = proxy
        decision.do(StartProxy(proxy.generation, state.proxy_config))


def is_current(decision: Decision) -> bool:
    state = decision.state
    return any(
        proxy.generation >= state.proxy_min_generation and proxy.cpus == decision.plan.proxy.cpus
        for proxy in state.proxies_in(Phase.SERVING)
    )


def on_keys_read(decision: Decision, event: KeysRead) -> None:
    """No keys at all would let everyone in. That is no revocation, so it waits like any other setting."""
    state, keys = decision.state, event.keys
    state.may_drop_keys, state.keys_file = not keys, event.file if keys else None
    if keys:
        state.allowed_keys = keys
        if state.proxy_config and (revoked := state.proxy_config.credentials.keys.keys() - keys):
            decision.say(f"Revoking {count(len(revoked), 'API key')}")


def on_started(decision: Decision, proxy: ProxyState) -> None:
    for earlier in decision.state.proxies_in(Phase.SERVING):
        decision.say("A new proxy has taken over")
        dismiss(decision, earlier)
    decision.enter(proxy, Phase.SERVING)
    decision.state.proxy_failures = 0


def on_failed(decision: Decision, proxy: ProxyState, error: PdctlError) -> None:
    state = decision.state
    if proxy.phase is Phase.SERVING:
        state.proxy_restarts += 1
        decision.say(f"{error.message}; restarting it")
    elif proxy.phase is Phase.STARTING:
        state.proxy_failures += 1
        state.proxy_start_at = state.now + min(LONGEST_BACKOFF, 0.25 * 2 ** min(state.proxy_failures, 10))
        if state.has_served and state.proxy_failures == 1:
            decision.say(error.message)
    stop(decision, proxy)


def on_reported(decision: Decision, event: ProxiesReported) -> None:
    state = decision.state
    state.confirmed, state.report = event.sent, event.report
    for report in event.report.engines:
        engine = state.engines.get(report.name)
        if report.ejected and engine and (engine.phase, engine.epoch) == (Phase.SERVING, report.epoch):
            decision.say(f"The proxy took {engine.name} out: {report.reason}")
            decision.enter(engine, Phase.EJECTED)


def dismiss(decision: Decision, proxy: ProxyState) -> None:
    decision.enter(proxy, Phase.DRAINING)
    decision.do(DismissProxy(proxy.generation))


def stop(decision: Decision, proxy: ProxyState) -> None:
    decision.enter(proxy, Phase.STOPPING)
    decision.do(StopProxy(proxy.generation))


def send_table(decision: Decision) -> None:
    """Ahead of the other actions, which may count on it."""
    state, wanted = decision.state, decision.plan.proxy.settings.min_split_tokens
    is_changing = state.rollout is not None and decision.is_replacing()
    in_use = state.engines_in(*IN_USE)
    partners = _partners(state, in_use)
    table = EngineTable(
        engines=tuple(
            EngineEntry(
                each.name,
                each.role,
                each.instance.url,
                each.epoch,
                each.phase is Phase.DRAINING,
                tuple(sorted(adapter.name for adapter in each.adapters)),
                fingerprint=each.fingerprint,
                connector=each.protocol,
                partners=partners.get(each.name),
            )
            for each in in_use
        ),
        min_split_tokens=state.measured_split if wanted is None else wanted,
        degraded=any(engine.phase is not Phase.SERVING for engine in state.engines.values()),
        upgrading=is_changing,
        restart_seconds=decision.plan.supervisor.start_timeout if is_changing else 0,
    )
    action = SendTable(table, state.stage not in (Stage.STARTING, Stage.SERVING), state.proxy_config)
    if action != state.sent:
        state.sent = action
        decision.actions.insert(0, action)


def _partners(state: State, in_use: list[EngineState]) -> dict[str, tuple[str, ...]]:
    """For each prefill that is not proven with every decode that it could meet, those with which it is."""
    decodes = {e.generation: e for e in in_use if e.role == "decode" and e.phase is not Phase.DRAINING}
    sizes, partners = Counter(each.fingerprint for each in decodes.values()), {}
    for prefill in (each for each in in_use if each.role == "prefill"):
        proven = state.proofs.partners(prefill.generation) if prefill.generation in state.proofs else ()
        names = sorted(decodes[each].name for each in proven if each in decodes)
        if len(names) < sizes[prefill.fingerprint]:
            partners[prefill.name] = tuple(names)
    return partners


def _has_one_key_file(decision: Decision) -> bool:
    """Whether every engine that may be running was planned for the file that `pdctl keys` has changed."""
    state = decision.state
    earlier = state.rollout and state.rollout.previous
    plans = (decision.plan, earlier[0]) if earlier else (decision.plan,)
    return bool(state.keys_file) and all(
        each.proxy.settings.api_key_file == state.keys_file for each in plans
    )


def _without_revoked(config: ProxyConfig, allowed: dict[str, str]) -> ProxyConfig:
    """New keys take the places of revoked ones, so a rotation neither locks clients out nor leaves no key.

    Further keys wait, since the running engines may have been planned for a single caller.
    """
    keys = config.credentials.keys
    if not allowed or keys.keys() <= allowed.keys():
        return config
    names = {name for key, name in keys.items() if key not in allowed}
    chosen = sorted(allowed, key=lambda key: (key not in keys, allowed[key] not in names))[: len(keys)]
    remaining = {key: name for key, name in allowed.items() if key in chosen}
    return replace(config, credentials=replace(config.credentials, keys=remaining))


def _config(decision: Decision) -> ProxyConfig:
    plan, state = decision.plan, decision.state
    protocol = CONNECTORS[plan.transfer.connector].proxy_protocol
    settings = plan.proxy.settings.model_dump() | {"connector": protocol, "api_key_file": None}
    settings |= disk_settings(plan.disk_cache)
    credentials = state.credentials
    if state.proxy_config and not (credentials.keys or state.may_drop_keys):  # not even on a roll-back
        credentials = replace(credentials, keys=state.proxy_config.credentials.keys)
    return ProxyConfig(settings, plan.proxy.cpus, credentials)
