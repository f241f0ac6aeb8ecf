"""Keep checking, cheaply, that KV really moves."""

import asyncio
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from pdctl.runtime.supervisor.fleet import Fleet

CANARY_SECONDS = 300.0
_SHORTEST_INTERVAL = 10.0  # between canaries that a symptom prompts


class _Counts(NamedTuple):
    moved: float
    failed: float


async def audit(fleet: Fleet) -> NoReturn:
    """Real traffic is the proof where there is any. A canary runs on a symptom, or after a quiet while."""
    seen = _counts(fleet)
    proven_at, tried_at = time.monotonic(), 0.0
    while True:
        await asyncio.sleep(1)
        now, counts = time.monotonic(), _counts(fleet)
        if counts.failed > seen.failed or _lacks_pools(fleet):
            if now - tried_at < _SHORTEST_INTERVAL:
                continue
        elif counts.moved > seen.moved or now - proven_at < CANARY_SECONDS:
            proven_at, seen = (now if counts.moved > seen.moved else proven_at), counts
            continue
        await _run_canaries(fleet)
        seen = _counts(fleet)
        proven_at = tried_at = time.monotonic()


async def _run_canaries(fleet: Fleet) -> None:
    pairs = fleet.pairs()
    broken = {
        pair: error for pair in pairs if pair in fleet.pairs() and (error := await fleet.check_pair(*pair))
    }
    for (prefill, decode), error in broken.items():
        # A prefill that works with another decode is innocent. Otherwise it goes first: it owns the KV,
        # and if its replacement fails with this decode too, the decode is next.
        innocent = any(pair[0] is prefill and pair not in broken for pair in pairs)
        fleet.condemn(decode if innocent else prefill, error)


def _counts(fleet: Fleet) -> _Counts:
    metrics = [member.metrics for member in fleet.members.values()]
    failed = sum(each.failed_loads for each in metrics) + fleet.proxy.state.get("missing_handles", 0)
    return _Counts(sum(each.transfer_bytes for each in metrics), failed)


def _lacks_pools(fleet: Fleet) -> bool:
    """Whether a pool file was deleted, which an idle deployment would not otherwise show."""
    folder = fleet.plan.transfer.kv_dir
    ranks = sum(prefill.instance.tensor_parallel for prefill in {prefill for prefill, _ in fleet.pairs()})
    return bool(folder and len(list(Path(folder).glob("*.pool"))) < ranks)
