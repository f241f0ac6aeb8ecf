"""The KV transfer by size, beside this machine's memcpy."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.generator import try_out
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.counters import Counted, counted_since, read_counters
from pdctl.bench.progress import BenchProgress
from pdctl.bench.result import FORMAT, VERSION
from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.connectors import CONNECTORS, SELECTABLE
from pdctl.topology.schema import Topology
from pdctl.units import MIB

TOKENS = (256, 1024, 2048, 8192, 32768)
OUTPUT_TOKENS = 2  # one token would need no decode
MEMCPY_POOL_BYTES = 256 * MIB


@dataclass(frozen=True)
class TransferTiming:
    """Medians. The copy's figures are None for a connector that does not count its transfers."""

    connector: str
    tokens: int
    samples: int
    after_prefill_seconds: float  # from prefill's reply to the first token, which may precede the copy
    bytes: int | None = None
    seconds: float | None = None
    bytes_per_second: float | None = None  # of one rank
    memcpy_bytes_per_second: float | None = None  # of one thread, at the same size


@dataclass
class KvReport:
    handovers: list[TransferTiming] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    interrupted: bool = False

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "kind": "kv", **asdict(self)}


def memcpy_speed(size: int) -> float:
    """Bytes a second. It walks through a pool, since a small copy repeated in place would stay in cache."""
    size = min(size, MEMCPY_POOL_BYTES)
    source, target = np.ones((2, MEMCPY_POOL_BYTES), dtype=np.uint8)
    starts = range(0, MEMCPY_POOL_BYTES - size + 1, size)
    seconds = []
    for repeat in range(9):
        start = starts[repeat % len(starts)]
        before = perf_counter()
        np.copyto(target[start : start + size], source[start : start + size])
        seconds.append(perf_counter() - before)
    return size / median(seconds)


def _hand_over(server: BenchServer, tokens: int) -> Counted | None:
    """What one fresh prompt added to the counters, if it was split."""
    before = read_counters(server)
    (outcome,) = try_out(server, [BenchRequest(tokens, OUTPUT_TOKENS)])
    if outcome.error:
        raise PdctlError(f"a prompt of {tokens} tokens failed: {outcome.error}", "see `pdctl logs`")
    change = counted_since(before, server)
    if not change or change.routed["split"] != 1:
        return None
    loaded = change.decode["transfer_seconds"] and not change.decode["failed_loads"]
    return change if loaded or not change.decode else None


def _summarize(connector: str, tokens: int, changes: Sequence[Counted]) -> TransferTiming:
    parts = [part for change in changes if (part := change.breakdown)]
    after = median(part.decode_ms + (part.transfer_ms or 0) for part in parts) / 1000
    copies = [change.decode for change in changes if change.decode]
    if not copies:
        return TransferTiming(connector, tokens, len(changes), after)
    size = int(median(copy["transfer_bytes"] for copy in copies))
    seconds = median(copy["transfer_seconds"] / (copy["transfers"] or 1) for copy in copies)
    speed = median(copy["transfer_bytes"] / copy["transfer_seconds"] for copy in copies)
    return TransferTiming(
        connector, tokens, len(changes), after, size, seconds, speed, memcpy_speed(max(1, size))
    )


def _sizes(tokens: Sequence[int], max_model_len: int) -> list[int]:
    limit = max_model_len - OUTPUT_TOKENS
    if max(tokens, default=0) > limit:
        raise BadInputError(f"the model takes prompts of up to {limit} tokens", "lower --tokens")
    return sorted(set(tokens)) or [size for size in TOKENS if size <= limit] or [limit]


def measure_transfers(
    server: BenchServer, tokens: Sequence[int], repeats: int, progress: BenchProgress, report: KvReport
) -> None:
    """On a running split deployment. It adds each size to `report` at once, so Ctrl-C loses only one."""
    status = server.deployment
    if not status or not CONNECTORS[status.transfer.connector].transfers_kv:
        raise BadInputError("this deployment is not split, so it hands nothing over", "give a split one")
    connector, sizes = status.transfer.connector, _sizes(tokens, server.max_model_len or TOKENS[-1])
    progress.start(f"{connector}: {len(sizes)} sizes", len(sizes) * repeats)
    _hand_over(server, sizes[0])  # warm-up: a pair's first transfer also sets up their link
    for size in sizes:
        changes = []
        for _ in range(repeats):
            changes.append(_hand_over(server, size))
            progress.advance()
        if split := [change for change in changes if change]:
            report.handovers.append(_summarize(connector, size, split))
        if len(split) < repeats:
            report.warnings.append(
                f"{connector}: {repeats - len(split)} of {repeats} prompts of {size} tokens are left out:"
                " not split (see proxy.routing), not loaded, or mixed with other traffic"
            )


def measure_connectors(
    topology: Topology,
    testbed: Testbed,
    connectors: Sequence[str],
    tokens: Sequence[int],
    repeats: int,
    progress: BenchProgress,
    report: KvReport,
) -> None:
    """Starts the topology once for each connector, or all. One that is not available gets a warning."""
    if unknown := set(connectors) - set(SELECTABLE):
        raise BadInputError(f"there is no connector {min(unknown)!r}", f"choose from {', '.join(SELECTABLE)}")
    if topology.unified is not None:
        raise BadInputError(
            f"{topology.name} is not split, so it hands nothing over", "give a split topology"
        )
    sizes = _sizes(tokens, testbed.plan(topology).max_model_len)
    for connector in dict.fromkeys(connectors or SELECTABLE):
        transfer = topology.transfer.model_copy(update={"connector": connector})
        proxy = topology.proxy.model_copy(update={"routing": "always"})
        variant = topology.model_copy(update={"transfer": transfer, "proxy": proxy})
        try:
            testbed.plan(variant)  # refuses a connector that is not for this platform
            progress.start(f"Starting with {connector}")
            with testbed.serve(variant) as server:
                measure_transfers(server, sizes, repeats, progress, report)
        except PdctlError as error:
            report.warnings.append(f"{connector} was not measured: {error.message}")
