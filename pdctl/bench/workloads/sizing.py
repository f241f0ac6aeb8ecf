"""From what the user asked for to a list of requests. What they left open is sized to the server."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cached_property

from pdctl.bench.loadgen.generator import PLAIN, Sending
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs, measure_costs
from pdctl.bench.metrics.slo import Targets
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.workloads import presets
from pdctl.bench.workloads.workload import MAX_REQUESTS, Workload, all_turns
from pdctl.errors import BadInputError
from pdctl.topology.workload import PRESETS, PresetLengths, Span

DEFAULT_SECONDS = 45.0  # with sizing and the last replies, about a minute
DEFAULT_UTILISATION = 0.6
MIN_REQUESTS = 4
MAX_SIZED_RATE = 200.0  # a server that answers at once says nothing about its capacity


@dataclass(frozen=True)
class Options:
    preset: str | None = None  # default: chat, or random where a length is given
    dataset: Workload | None = None  # from read_dataset
    input_len: Span | None = None
    output_len: Span | None = None
    range_ratio: float = 0
    prefix_len: int | None = None
    length_scale: float = 1
    time_scale: float = 1
    streams: int = 2  # these two are for each round of the disturbed preset
    long_prompts: int = 3
    turns: Span | None = None  # these two are for the presets of conversations
    think_time: float | None = None
    num_prompts: int | None = None  # this and the rate count each turn of a conversation
    request_rate: float | None = None
    burstiness: float = 1
    duration: float | None = None
    seed: int = 0
    num_warmups: int | None = None  # default: one for each engine
    sending: Sending = PLAIN
    targets: Targets = field(default_factory=dict)
    percentiles: tuple[float, ...] = ()  # for the JSON, besides the usual ones

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset not in PRESETS:
            raise BadInputError(f"there is no workload {self.preset!r}", f"choose from {', '.join(PRESETS)}")
        if self.dataset and (self.preset or self.input_len or self.prefix_len):
            raise BadInputError(
                "a file brings its own prompts", "drop --workload and the input lengths, or --dataset-path"
            )
        is_conversation = self.preset and PRESETS[self.preset].conversation
        if (self.turns or self.think_time is not None) and not is_conversation:
            raise BadInputError(
                "--turns and --think-time are for conversations", "add --workload multi-turn, or agent"
            )
        if self.time_scale != 1 and not (self.dataset and self.dataset.is_timed):
            raise BadInputError("--time-scale is for traces", "set the pace with --request-rate")


@dataclass(frozen=True)
class OfferedLoad:
    """One run's requests. The same Load can be sent to several servers."""

    workload: Workload
    requests: tuple[BenchRequest, ...]
    rate: float
    options: Options

    @property
    def count(self) -> int:
        return len(all_turns(self.requests))

    def of_round(self, number: int, rate: float, count: int) -> "OfferedLoad":
        """Each round has other requests and arrivals, unless the workload fixes them."""
        pool, options = self.workload.requests, self.options
        if self.workload.is_timed:
            return (
                self if rate == self.rate else self._scheduled(self.workload, self.count, rate, options.seed)
            )
        first = number * count % len(pool)
        rotated = replace(self.workload, requests=pool[first:] + pool[:first])
        return self._scheduled(rotated, min(count, MAX_REQUESTS), rate, options.seed + number)

    def _scheduled(self, workload: Workload, count: int, rate: float, seed: int) -> "OfferedLoad":
        requests = workload.schedule(count, rate, self.options.burstiness, seed)
        return replace(self, requests=tuple(requests), rate=rate)


class Sizer:
    """Makes loads for one server, which it probes only if the options leave something open."""

    def __init__(self, server: BenchServer, options: Options, progress: BenchProgress = QUIET) -> None:
        self.options = options
        self._server = server
        self._progress = progress
        self._seconds = options.duration or DEFAULT_SECONDS
        self._unsized = self._from_file(options.dataset) if options.dataset else self._from_shape(self._shape)

    @cached_property
    def costs(self) -> Costs:
        self._progress.start("Sizing the run")
        return measure_costs(self._server, self._unsized.typical, self.options.sending)

    @cached_property
    def workload(self) -> Workload:
        options = self.options
        if options.preset == "disturbed":
            return presets.disturbed_workload(
                self._unsized, self.costs, options.streams, options.long_prompts, self._server.max_model_len
            )
        chosen = (options.preset, options.dataset, options.num_prompts, options.request_rate)
        if not any(chosen) and not self._has_lengths:
            # On a very slow server even a few default requests would not fit in the default time.
            factor = DEFAULT_SECONDS / (2 * MIN_REQUESTS) / self.costs.latency(self._unsized.typical)
            if factor < 1:
                return self._from_shape(self._shape.scaled(factor))
        return self._unsized

    @cached_property
    def conversation_seconds(self) -> float:
        """How long the mean conversation, or lone request, lasts on an idle server."""
        workload = self.workload
        thinking = sum(turn.think_time for turn in all_turns(workload.requests)) / len(workload.requests)
        return thinking + workload.mean_turns * self.costs.latency(workload.typical)

    def load(self) -> OfferedLoad:
        options, workload = self.options, self.workload
        rate, count = options.request_rate, options.num_prompts
        if workload.is_timed:
            return self.at_rate(rate, count or self._timed_count())
        cap = options.sending.max_concurrency
        if count:
            return self.at_rate(rate or math.inf, count)
        if rate and math.isfinite(rate):
            count = round(rate * self._seconds)
        else:
            latency, turns = self.conversation_seconds, workload.mean_turns
            capped = turns * (cap or math.inf) / latency
            pace = min(self.costs.capacity(workload.typical), capped, MAX_SIZED_RATE)
            if not rate and not cap:
                rate = pace = float(f"{DEFAULT_UTILISATION * pace:.2g}")
            count = round(max(turns * max(MIN_REQUESTS, cap or 0), pace * (self._seconds - latency)))
        if workload.source == "prompts" and not options.duration:
            count = min(count, len(workload.requests))
        return self.at_rate(rate or math.inf, count)

    def at_rate(self, rate: float | None, count: int) -> OfferedLoad:
        options, workload = self.options, self.workload
        count = min(max(1, count), MAX_REQUESTS)
        requests = workload.schedule(count, rate, options.burstiness, options.seed)
        if rate is None or not requests[-1].at:
            rate = (len(requests) - 1) / requests[-1].at if requests[-1].at else rate or math.inf
        return OfferedLoad(workload, tuple(requests), rate, options)

    def _timed_count(self) -> int:
        """A trace is played whole unless a duration is given. A script plays the rounds that fit."""
        requests, size = self.workload.requests, self.workload.round_size
        if self.workload.source == "trace" and not self.options.duration:
            return len(requests)
        rate = self.options.request_rate
        if rate and math.isfinite(rate):
            return max(size, int(rate * self._seconds) // size * size)
        started = sum(request.at <= self._seconds for request in requests)
        return started if size == 1 else max(size, (started - 1) // size * size)

    @property
    def _has_lengths(self) -> bool:
        return bool(self.options.input_len or self.options.output_len or self.options.prefix_len)

    @property
    def _preset(self) -> str:
        return self.options.preset or ("random" if self._has_lengths else "chat")

    @cached_property
    def _shape(self) -> PresetLengths:
        options, limit = self.options, self._server.max_model_len
        preset = PRESETS[self._preset]
        if talk := preset.conversation:
            think_time = talk.think_time if options.think_time is None else options.think_time
            talk = replace(talk, turns=options.turns or talk.turns, think_time=think_time)
            preset = replace(preset, conversation=talk)
            limit = limit and max(1, limit - self._server.added_tokens)
        preset = preset.fitted(limit)
        shape = replace(
            preset,
            input=(options.input_len or preset.input).widened(options.range_ratio),
            output=(options.output_len or preset.output).widened(options.range_ratio),
            prefix_len=preset.prefix_len if options.prefix_len is None else options.prefix_len,
        )
        if options.length_scale != 1:
            shape = shape.scaled(options.length_scale)
        if limit and shape.longest > limit:
            lengths = f"{'--turns, ' if talk else ''}--random-input-len or --random-output-len"
            raise BadInputError(
                f"requests of up to {shape.longest} tokens exceed the model's {limit}",
                f"lower {lengths}, or raise max-model-len",
            )
        return shape

    def _from_shape(self, shape: PresetLengths) -> Workload:
        return presets.random_workload(self._preset, shape, self.options.seed)

    def _from_file(self, workload: Workload) -> Workload:
        options, chance = self.options, random.Random(self.options.seed)
        requests = list(workload.requests)
        if workload.is_timed:
            requests = requests[: options.num_prompts]
        else:
            chance.shuffle(requests)
        if span := options.output_len:
            requests = [replace(r, output_len=chance.randint(span.low, span.high)) for r in requests]
        workload = replace(workload, requests=tuple(requests))
        scaled = workload.scaled(lengths=options.length_scale, times=options.time_scale)
        return scaled.fitted(self._server.max_model_len)
