"""One model's set-ups, and what the rows share: the turns, the time, and lengths that suit the machine."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from time import monotonic

import psutil

from benchmarks.split import probes
from benchmarks.split.model import random_model
from benchmarks.split.results import DRAFTING, LARGE, MATCHED, ONE, PLAIN, REPLICAS, SPLIT, Journal
from benchmarks.split.setups import Rig
from pdctl.bench.experiments.layouts import Layouts
from pdctl.bench.experiments.lineup import Lineup, Setup, in_turn, with_args
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs, measure_costs
from pdctl.topology.schema import Topology
from pdctl.units import GIB

CONTEXT = 4096
LONGEST_PROMPT = 3072
MIN_ROUNDS = 3  # with fewer, an interval says next to nothing
MEMORY_SHARE = 24  # an engine's KV cache gets one part in so many, so that several set-ups fit together


def small_rig(python: Path, model: str | None, overrides: Sequence[str] = ()) -> Rig:
    cache = min(16, max(1, psutil.virtual_memory().total // GIB // MEMORY_SHARE))
    settings = [f"{role}.kv_cache={cache}GiB" for role in ("prefill", "decode")]
    settings.append(f"engine.args.max-model-len={CONTEXT}")
    if not model:  # random weights repeat themselves, so every draft would hit
        settings.append("speculation=false")
    return Rig(str(python.absolute()), model or str(random_model()), [*settings, *overrides])


class Session:
    def __init__(self, rig: Rig, journal: Journal, rounds: int) -> None:
        self.rig, self.journal, self._rounds = rig, journal, rounds
        self.deadline = math.inf  # of the current row, on the monotonic clock
        self._split = rig.topology()
        self._testbed = Testbed(self._split)
        self.lineup = Lineup(self._testbed, journal, probes.warm_up)
        self._topologies: dict[str, Topology] = {}

    def setup(self, name: str, step_tokens: int | None = None) -> Setup:
        layout = ONE if name in (MATCHED, LARGE) else name
        if layout not in self._topologies:
            self._topologies[layout] = self._topology(layout)
        return Setup(name, self._topologies[layout], step_tokens)

    def turn(self, name: str, step_tokens: int | None = None) -> AbstractContextManager[BenchServer]:
        return self.lineup.turn(self.setup(name, step_tokens))

    def rounds(self) -> Iterator[int]:
        """As many as the row has time for."""
        for number in range(self._rounds):
            began = monotonic()
            yield number
            if number + 1 >= MIN_ROUNDS and 2 * monotonic() - began > self.deadline:
                return

    def measure(
        self, setups: Sequence[str], probe: Callable[[BenchServer, int], Mapping[str, float]]
    ) -> None:
        """`probe` also gets the round's number, and gives figures by name."""
        for number in self.rounds():
            for name in in_turn(setups, number):
                with self.turn(name) as server:
                    for figure, value in probe(server, number).items():
                        self.journal.record(f"{figure} {name}", value)

    @cached_property
    def costs(self) -> Costs:
        """Of one engine on all the cores. All lengths follow from them."""
        with self.turn(ONE) as server:
            return measure_costs(server, BenchRequest(LONGEST_PROMPT, 1))

    def prompt_for(self, seconds: float) -> int:
        """The tokens that one engine reads in that time."""
        return min(LONGEST_PROMPT, 64 * max(2, round(seconds / self.costs.prefill_per_token / 64)))

    def answer_for(self, seconds: float) -> int:
        return min(128, max(8, round(seconds / self.costs.step)))

    def _topology(self, name: str) -> Topology:
        if name in (ONE, REPLICAS):
            _, rival = Layouts(self._split, self._testbed).rival(one_engine=name == ONE)
            if rival.settings("unified").get("enforce-eager") is None:  # as `vllm serve` is by default
                rival = with_args(rival, {"enforce-eager": False})
            assert rival.unified
            if name == REPLICAS or not (size := rival.unified.kv_cache):
                return rival
            # As much KV as the split's two engines have.
            return rival.model_copy(
                update={"unified": rival.unified.model_copy(update={"kv_cache": 2 * size})}
            )
        if name == SPLIT:
            return self._split
        return self.rig.topology({PLAIN: "speculation=false", DRAFTING: "speculation=true"}[name])
