"""What a server's own counters say about a run: where first tokens waited, and where KV came from."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic, sleep

import httpx
from prometheus_client.parser import text_string_to_metric_families

from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.result import TOKEN_SOURCES, Breakdown, TokenSources
from pdctl.engine.metrics import parse_metrics
from pdctl.plan.connectors import CONNECTORS

COUNTER_WAIT_SECONDS = 3.0
_TRANSFER_FIELDS = ("transfer_bytes", "transfer_seconds", "transfers", "failed_loads", "early_tokens")
_ENGINE_FIELDS = (*_TRANSFER_FIELDS, *(f"{source}_tokens" for source in TOKEN_SOURCES))
_ROUTED = "routed:"  # and then the mode

Counts = Counter[str]  # of one process; empty if it could not be read


def _scrape(client: httpx.Client, url: str, headers: dict[str, str]) -> Counts:
    try:
        text = client.get(f"{url}/metrics", headers=headers).raise_for_status().text
        engine = parse_metrics(text)
        ours = "\n".join(line for line in text.splitlines() if line.startswith("pdctl_"))
        samples = [sample for family in text_string_to_metric_families(ours) for sample in family.samples]
    except (httpx.HTTPError, ValueError):
        return Counter()
    counts = Counter({name: getattr(engine, name) for name in _ENGINE_FIELDS})
    for sample in samples:
        if sample.name == "pdctl_routed_total":
            counts.update({_ROUTED + sample.labels.get("mode", ""): sample.value})
        elif sample.name.endswith(("_seconds_sum", "_seconds_count")):
            counts.update({sample.name: sample.value})
    return counts


def read_counters(server: BenchServer) -> list[Counts]:
    """The server's own, and then those of each engine behind it."""
    engines = server.deployment.instances if server.deployment else []
    with server.http_client(timeout=5) as client:
        own = _scrape(client, server.url, dict(server.headers))
        return [own, *(_scrape(client, engine.url, {}) for engine in engines)]


def _growth(before: Counts, after: Counts) -> Counts:
    return Counter({name: after[name] - before[name] for name in {*before, *after} if before and after})


def _total(processes: Sequence[Counts]) -> Counts:
    """Empty unless each is known."""
    total: Counts = Counter()
    for counts in processes if all(processes) else ():
        total.update(counts)
    return total


@dataclass(frozen=True)
class Counted:
    """Between two readings. A part that is not known is empty."""

    proxy: Counts
    decode: Counts  # summed, where the connector counts its transfers
    engines: Counts  # summed

    @property
    def answered(self) -> int:
        return int(self.proxy["pdctl_first_token_seconds_count"])

    @property
    def routed(self) -> Counts:
        modes = (name for name in self.proxy if name.startswith(_ROUTED))
        return +Counter({name.removeprefix(_ROUTED): int(self.proxy[name]) for name in modes})

    @property
    def prompt_tokens(self) -> TokenSources | None:
        tokens = {source: round(self.engines[f"{source}_tokens"]) for source in TOKEN_SOURCES}
        return TokenSources(**tokens) if any(tokens.values()) else None

    @property
    def breakdown(self) -> Breakdown | None:
        if not self.answered or not self.routed:
            return None
        total, queue, prefill = (
            1000 * self.proxy[f"pdctl_{stage}_seconds_sum"] / self.answered
            for stage in ("first_token", "queue", "prefill")
        )
        rest = max(0.0, total - queue - prefill)
        split, transfer = self.routed["split"], None
        if decode := self.decode:
            # The proxy knows only that it passed a handle on. Decode knows whether the KV came.
            split = max(0, min(split - decode["failed_loads"], decode["transfers"]))
            # Tensor-parallel ranks copy side by side, and each counts a transfer.
            each = decode["transfer_seconds"] / (decode["transfers"] or 1)
            # Where an answer began with prefill's token, the copy fell in its first gap.
            waited = max(0, split - decode["early_tokens"])
            transfer = min(rest, 1000 * each * waited / self.answered)
        return Breakdown(
            queue_ms=queue,
            prefill_ms=prefill,
            transfer_ms=transfer,
            decode_ms=rest - (transfer or 0),
            split_share=split / self.routed.total(),
            routed=self.routed,
        )


def counted_since(before: Sequence[Counts], server: BenchServer) -> Counted | None:
    """None after a restart. It may wait, since an engine publishes its counts a moment after its tokens."""
    status, deadline = server.deployment, monotonic() + COUNTER_WAIT_SECONDS
    counting = status.instances if status and CONNECTORS[status.transfer.connector].counts_transfers else []
    while True:
        own, *engines = map(_growth, before, read_counters(server))
        if not all(0 <= count < math.inf for counts in (own, *engines) for count in counts.values()):
            return None
        decode = _total([engines[i] for i, engine in enumerate(counting) if engine.role == "decode"])
        # A server that pdctl does not run may be a plain vLLM, and so its own engine.
        counted = Counted(own, decode, _total(engines or [own]))
        loads = decode["transfers"] + decode["failed_loads"]
        if not decode or loads >= counted.routed["split"] or monotonic() > deadline:
            return counted
        sleep(0.05)
