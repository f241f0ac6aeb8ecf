"""What prefill and decode cost on a server, from a few seconds of probing."""

from dataclasses import dataclass, replace
from statistics import median
from time import perf_counter

from pdctl.bench.loadgen.generator import PLAIN, Sending, try_out
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import PdctlError

SHORT_PROMPT = 16
FIRST_PROMPT = 128
PROBE_OUTPUT = 12
BATCHES = (4, 16, 64)
PROBE_SECONDS = 4.0  # for each of the two phases, roughly
INSTANT = 1e-4  # no cost is taken to be lower, so that every rate is finite


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    prefill_per_token: float
    step: float  # one decode step of one stream
    step_per_stream: float  # what each further stream adds to a step
    batch: int  # the most streams that were tried at once

    def prefill(self, request: BenchRequest) -> float:
        return request.input_len * self.prefill_per_token

    def step_with(self, streams: float) -> float:
        return self.step + (streams - 1) * self.step_per_stream

    def latency(self, request: BenchRequest) -> float:
        """On an idle server."""
        return self.prefill(request) + (request.output_len - 1) * self.step

    def capacity(self, request: BenchRequest) -> float:
        """Requests a second, if prefill and decode take turns."""
        return 1 / (
            self.prefill(request) + (request.output_len - 1) * self.step_with(self.batch) / self.batch
        )


def _probe(server: BenchServer, requests: list[BenchRequest], sending: Sending) -> list[RequestOutcome]:
    # A server that fails now and then can still be measured.
    for _ in range(3):
        outcomes = try_out(server, requests, replace(sending, max_concurrency=None, ignore_eos=True))
        if good := [outcome for outcome in outcomes if not outcome.error]:
            return good
    raise PdctlError(
        f"{server.url} failed every test request: {outcomes[0].error}", "look at the server's log"
    )


def _step(outcomes: list[RequestOutcome]) -> float:
    """The median gap leaves out the steps that carried another stream's prompt."""
    gaps = [gap * (len(o.chunks) - 1) / max(1, o.output_len - 1) for o in outcomes for gap in o.itls]
    return max(INSTANT, median(gaps or [0]))


def measure_costs(server: BenchServer, typical: BenchRequest, sending: Sending = PLAIN) -> Costs:
    short = BenchRequest(SHORT_PROMPT, PROBE_OUTPUT)
    _probe(server, [BenchRequest(SHORT_PROMPT, 2)], sending)  # the first request pays for lazy set-up

    length = min(FIRST_PROMPT, typical.input_len)
    ttft = _probe(server, [BenchRequest(length, 1)], sending)[0].ttft
    if (longer := min(typical.input_len, int(length * PROBE_SECONDS / ttft))) > length:
        length, ttft = longer, _probe(server, [BenchRequest(longer, 1)], sending)[0].ttft

    started = perf_counter()
    batch, alone = 1, _step(_probe(server, [short], sending))
    together = alone
    for size in BATCHES:
        if batch > 1 and perf_counter() - started > PROBE_SECONDS / 2:
            break
        batch, together = size, _step(_probe(server, [short] * size, sending))
    return Costs(max(INSTANT, ttft) / length, alone, max(0, together - alone) / (batch - 1), batch)
