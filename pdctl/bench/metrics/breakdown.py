"""Where the time to the first token went, from the counters of pdctl's proxy and of its decode engines."""

from collections import Counter
from dataclasses import dataclass
from time import monotonic, sleep

import httpx
from prometheus_client.parser import text_string_to_metric_families

from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.result import Breakdown
from pdctl.engine.metrics import parse_metrics
from pdctl.plan.connectors import CONNECTORS

COUNTER_WAIT_SECONDS = 3.0
_TRANSFER_FIELDS = ("transfer_bytes", "transfer_seconds", "transfers", "failed_loads")


@dataclass(frozen=True)
class Counters:
    proxy: dict[str, float]
    routed: dict[str, float]
    decode: dict[str, float]  # summed over the decode engines; empty if any could not be read

    def since(self, before: "Counters") -> "Counters | None":
        """None if a restart set a counter back."""

        def subtract(new: dict[str, float], old: dict[str, float]) -> dict[str, float]:
            return {name: new.get(name, 0) - old.get(name, 0) for name in new | old}

        decode = subtract(self.decode, before.decode) if self.decode and before.decode else {}
        change = Counters(subtract(self.proxy, before.proxy), subtract(self.routed, before.routed), decode)
        values = [*change.proxy.values(), *change.routed.values(), *decode.values()]
        return None if any(value < 0 for value in values) else change

    @property
    def answered(self) -> int:
        return int(self.proxy.get("pdctl_first_token_seconds_count", 0))

    @property
    def lacks_transfers(self) -> bool:
        """Decode has counted fewer loads than the proxy split requests."""
        loads = self.decode.get("transfers", 0) + self.decode.get("failed_loads", 0)
        return bool(self.decode) and loads < self.routed.get("split", 0)


def _decode_counters(client: httpx.Client, server: BenchServer) -> dict[str, float]:
    status = server.deployment
    if not status or not CONNECTORS[status.transfer.connector].counts_transfers:
        return {}
    try:
        engines = [
            parse_metrics(client.get(f"{instance.url}/metrics").raise_for_status().text)
            for instance in status.instances
            if instance.role == "decode"
        ]
    except (httpx.HTTPError, ValueError):
        return {}
    return {name: sum(getattr(engine, name) for engine in engines) for name in _TRANSFER_FIELDS}


def read_counters(server: BenchServer) -> Counters | None:
    """None where the server is not pdctl's proxy."""
    proxy: dict[str, float] = {}
    routed: Counter[str] = Counter()
    with server.http_client(timeout=5) as client:
        try:
            text = client.get(f"{server.url}/metrics", headers=server.headers).raise_for_status().text
            ours = "\n".join(line for line in text.splitlines() if line.startswith("pdctl_"))
            samples = [s for family in text_string_to_metric_families(ours) for s in family.samples]
        except (httpx.HTTPError, ValueError):
            return None
        for sample in samples:
            if sample.name == "pdctl_routed_total":
                routed[sample.labels.get("mode", "")] += int(sample.value)
            elif sample.name.endswith(("_seconds_sum", "_seconds_count")):
                proxy[sample.name] = proxy.get(sample.name, 0) + sample.value
        return Counters(proxy, dict(routed), _decode_counters(client, server)) if samples else None


def change_since(before: Counters, server: BenchServer) -> Counters | None:
    """None after a restart. It may wait, since an engine publishes its counts a moment after its tokens."""
    deadline = monotonic() + COUNTER_WAIT_SECONDS
    while True:
        after = read_counters(server)
        change = after and after.since(before)
        if not change or not change.lacks_transfers or monotonic() > deadline:
            return change
        sleep(0.05)


def break_down(change: Counters) -> Breakdown | None:
    routed = sum(change.routed.values())
    if not change.answered or not routed:
        return None
    total, queue, prefill = (
        1000 * change.proxy.get(f"pdctl_{stage}_seconds_sum", 0) / change.answered
        for stage in ("first_token", "queue", "prefill")
    )
    rest = max(0.0, total - queue - prefill)
    split, transfer = change.routed.get("split", 0), None
    if decode := change.decode:
        # The proxy knows only that it passed a handle on. Decode knows whether the KV came.
        split = max(0, min(split - decode["failed_loads"], decode["transfers"]))
        # Tensor-parallel ranks copy side by side, and each counts a transfer.
        each = decode["transfer_seconds"] / (decode["transfers"] or 1)
        transfer = min(rest, 1000 * each * split / change.answered)
    return Breakdown(
        queue_ms=queue,
        prefill_ms=prefill,
        transfer_ms=transfer,
        decode_ms=rest - (transfer or 0),
        split_share=split / routed,
        routed={mode: int(count) for mode, count in change.routed.items() if count},
    )
