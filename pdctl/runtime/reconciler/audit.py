"""Keep checking, cheaply, that KV moves. Traffic proves it; canaries run on a symptom, or after a lull."""

from pdctl.runtime.reconciler import engines
from pdctl.runtime.reconciler.events import Tick
from pdctl.runtime.reconciler.state import Decision, Phase

QUIET_SECONDS = 300.0


def on_tick(decision: Decision, tick: Tick) -> None:
    state = decision.state
    prefills = [each for each in state.engines_in(Phase.SERVING) if each.role == "prefill"]
    failures = tick.failed_loads + state.report.missing_handles
    # A deleted pool file would not otherwise show on an idle deployment.
    owners = [each.instance for each in prefills if each.fingerprint == decision.fingerprint]
    workers = sum(each.tensor_parallel * each.data_parallel for each in owners)
    lacks_pools = bool(decision.plan.transfer.kv_dir) and tick.pools < workers
    if tick.transfer_bytes > state.transfer_bytes or not state.has_served:
        state.proven_at = state.now
    if failures > state.failed_transfers or lacks_pools or state.now - state.proven_at >= QUIET_SECONDS:
        state.proven_at = state.now
        for prefill in prefills:
            state.proofs.recheck(prefill.generation)
    state.transfer_bytes, state.failed_transfers = tick.transfer_bytes, failures


def advance(decision: Decision) -> None:
    """Replace one engine of each serving pair that has failed a recheck."""
    proofs = decision.state.proofs
    serving = {each.generation: each for each in decision.state.engines_in(Phase.SERVING)}
    for generation, prefill in serving.items():
        if prefill.role != "prefill" or proofs.is_rechecking(generation):
            continue
        for decode, error in proofs.failures(generation).items():
            if decode in serving and generation in proofs:
                # A prefill that works with another decode is innocent. Otherwise it goes first: it owns
                # the KV, and if its replacement fails with this decode too, the decode is next.
                culprit = serving[decode] if proofs.partners(generation) else prefill
                engines.drain_and_replace(decision, culprit, error)
