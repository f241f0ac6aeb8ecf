"""A workload: the requests to draw from, and how they are spread over time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.errors import BadInputError

MAX_REQUESTS = 200_000


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[BenchRequest, ...]
    source: Literal["random", "prompts", "trace", "script"] = "random"
    notes: tuple[str, ...] = ()  # what was left out or changed
    round_size: int = 1  # a script repeats in rounds of so many requests, which are never cut

    @property
    def is_timed(self) -> bool:
        return self.source in ("trace", "script")

    @property
    def typical(self) -> BenchRequest:
        """The mean request. A turn's history is left out, since a prefix cache should hold it."""
        turns = all_turns(self.requests)
        return BenchRequest(
            round(fmean(turn.new_len for turn in turns)), round(fmean(turn.output_len for turn in turns))
        )

    @property
    def mean_turns(self) -> float:
        return fmean(len(request.turns) for request in self.requests)

    def scaled(self, *, lengths: float = 1, times: float = 1) -> "Workload":
        """Shared blocks scale with their prompts. The user's own texts stay whole."""
        if lengths == times == 1:
            return self

        def scale(tokens: int) -> int:
            return max(1, round(tokens * lengths))

        requests = tuple(
            replace(
                request,
                input_len=scale(request.input_len) if request.text is None else request.input_len,
                output_len=scale(request.output_len),
                at=request.at * times,
                prefix=tuple((block, scale(tokens)) for block, tokens in request.prefix),
            )
            for request in self.requests
        )
        factors = [f"{what} x{by:.3g}" for what, by in (("lengths", lengths), ("times", times)) if by != 1]
        return replace(self, name=", ".join([self.name, *factors]), requests=requests)

    def fitted(self, max_model_len: int | None) -> "Workload":
        """Shortens the random prompts that the model could not take, and drops such texts."""
        longest = max(request.input_len + request.output_len for request in self.requests)
        if max_model_len is None or longest <= max_model_len:
            return self
        kept, over = [], 0
        for request in self.requests:
            total = request.input_len + request.output_len
            over += total > max_model_len
            if total <= max_model_len:
                kept.append(request)
            elif request.text is None:
                output_len = min(
                    request.output_len, max(max_model_len - request.input_len, max_model_len // 2)
                )
                kept.append(replace(request, input_len=max_model_len - output_len, output_len=output_len))
        note = f"{over} of {len(self.requests)} requests exceed the model's {max_model_len} tokens"
        if not kept:
            raise BadInputError(note, "use shorter prompts, or raise max-model-len")
        if self.source == "prompts":
            note += ", and are left out"
        else:
            scale = math.floor(1000 * max_model_len / longest) / 1000
            note += f", and are cut to fit; a further --length-scale of {scale:g} keeps their proportions"
        return replace(self, requests=tuple(kept), notes=(*self.notes, note))

    def schedule(
        self, count: int, rate: float | None, burstiness: float = 1, seed: int = 0
    ) -> list[BenchRequest]:
        """`count` requests at a mean `rate`. A trace keeps its pattern, and without a rate its pace.

        Every turn of a conversation counts as a request, towards both.
        """
        if self.is_timed:
            requests = self.requests[:count]
            times = np.array([request.at for request in requests])
            if rate is not None and times[-1]:
                times *= _span(len(requests), rate) / times[-1]
            elif rate is not None:  # rows of one instant have no pattern to keep
                times = arrival_times(len(requests), rate, burstiness, seed)
        else:
            requests = tuple(self._take(count))
            times = arrival_times(
                len(requests), (rate or math.inf) * (len(requests) / count), burstiness, seed
            )
        return [replace(request, at=at) for request, at in zip(requests, times.tolist(), strict=True)]

    def _take(self, count: int) -> Iterator[BenchRequest]:
        for request in cycle(self.requests):
            if count <= len(request.turns):
                yield replace(request, later_turns=request.later_turns[: count - 1])
                return
            yield request
            count -= len(request.turns)


def all_turns(requests: Iterable[BenchRequest]) -> list[BenchRequest]:
    return [turn for request in requests for turn in request.turns]


def _span(count: int, rate: float) -> float:
    """The time from the first of `count` requests to the last."""
    return (count - 1) / rate


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> NDArray[np.float64]:
    """Gamma gaps (Poisson at a burstiness of 1), stretched so that every seed has the same rate."""
    if math.isinf(burstiness):
        gaps = np.ones(count - 1)
    else:
        gaps = np.random.default_rng(seed).gamma(burstiness, size=count - 1)
    times: NDArray[np.float64] = np.concatenate([[0.0], gaps.cumsum()])
    return times * (_span(count, rate) / float(times[-1] or 1))
