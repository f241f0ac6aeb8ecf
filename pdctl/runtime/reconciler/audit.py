"""Keep checking, cheaply, that KV moves. Traffic proves it; a canary runs on a symptom, or after a lull."""

from pdctl.runtime.reconciler import engines, proofs
from pdctl.runtime.reconciler.actions import RunCanary
from pdctl.runtime.reconciler.events import Tick
from pdctl.runtime.reconciler.state import Decision, Pair, Phase, State

QUIET_SECONDS = 300.0
SHORTEST_INTERVAL = 10.0  # between rounds that a symptom prompts


def on_tick(decision: Decision, tick: Tick) -> None:
    state, audit = decision.state, decision.state.audit
    failures = tick.failed_loads + state.report.missing_handles
    prefills = [each.instance for each in state.engines_in(Phase.SERVING) if each.role == "prefill"]
    ranks = sum(each.tensor_parallel * each.data_parallel for each in prefills)
    # A deleted pool file would not otherwise show on an idle deployment.
    lacks_pools = bool(decision.plan.transfer.kv_dir) and tick.pools < ranks
    audit.has_symptom |= not audit.pairs and (failures > audit.failures or lacks_pools)
    if tick.transfer_bytes > audit.transfer_bytes or not state.has_served:
        audit.proven_at = state.now
    audit.transfer_bytes, audit.failures = tick.transfer_bytes, failures


def advance(decision: Decision) -> None:
    state, audit = decision.state, decision.state.audit
    is_prompted = audit.has_symptom and state.now - audit.ended_at >= SHORTEST_INTERVAL
    if not audit.pairs and (is_prompted or state.now - audit.proven_at >= QUIET_SECONDS):
        audit.pairs, audit.results, audit.has_symptom = tuple(_serving_pairs(state)), (), False
    if not audit.pairs:
        return
    results, serving = dict(audit.results), _serving_pairs(state)
    pending = [pair for pair in audit.pairs if pair in serving and pair not in results]
    for pair in pending:
        proofs.run(decision, RunCanary(pair))
    if pending:
        return
    audit.pairs, audit.proven_at, audit.ended_at = (), state.now, state.now
    for (prefill, decode), error in results.items():
        # A prefill that works with another decode is innocent. Otherwise it goes first: it owns the KV,
        # and if its replacement fails with this decode too, the decode is next.
        is_innocent = any(pair[0] == prefill and result is None for pair, result in results.items())
        culprit = state.engine_of(decode if is_innocent else prefill)
        if error and culprit and culprit.phase is Phase.SERVING and (prefill, decode) in serving:
            engines.condemn(decision, culprit, error)


def _serving_pairs(state: State) -> list[Pair]:
    serving = state.engines_in(Phase.SERVING)
    return [
        proofs.pair_of(p, d) for p in serving if p.role == "prefill" for d in serving if d.role == "decode"
    ]
