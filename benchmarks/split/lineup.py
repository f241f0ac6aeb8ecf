"""The split and its rivals. Each starts once and stays up, and they take turns on the same cores."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import product
from statistics import median

from benchmarks.split import probes, turns
from benchmarks.split.results import LENDING, NEVER, ONE, PACED, REPLICAS, SMALL, Journal
from benchmarks.split.setups import Rig, Standing
from pdctl.bench.experiments.layouts import hardware
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import PdctlError

LONG_PROMPT = 1500
BURST = (BenchRequest(600, 2),) * 4
PROBES: dict[str, Callable[[BenchServer], float]] = {
    "prompt": lambda server: probes.first_token(server, LONG_PROMPT),
    "stream": lambda server: probes.token_gap(server, streams=1),
    "chats": lambda server: probes.all_at_once(server, probes.CHATS),
    "burst": lambda server: probes.all_at_once(server, BURST),
}
GAPS = "gaps"
ROWS = (*PROBES, GAPS)
PAUSE_SECONDS = 1.2  # vLLM's processes spin for a second after their last message
IDLE_SECONDS = 3.0


class Lineup:
    def __init__(self, rig: Rig, journal: Journal, setups: Collection[str]) -> None:
        self.journal, self.setups = journal, setups
        self._rig, self._cpus = rig, hardware(rig.plan())
        self._standing: dict[str, Standing] = {}

    def keep_only(self, setups: Sequence[str]) -> None:
        """Starts those that are chosen and not up. The others stop first, to make room in memory."""
        wanted = [setup for setup in setups if setup in self.setups]
        for setup in self._standing.keys() - wanted:
            self._standing.pop(setup).stop()
        missing = [setup for setup in wanted if setup not in self._standing]
        overrides = {setup: self._overrides(setup) for setup in missing}
        # A split times its engines as it starts, to learn which prompts to split. So it starts alone.
        alone = [[setup] for setup in missing if setup in (LENDING, NEVER, PACED)]
        for group in filter(None, [*alone, [setup for setup in missing if [setup] not in alone]]):
            self.journal.note(f"starting {' and '.join(group)}")
            for setup in group:
                self._standing[setup] = Standing(self._rig, setup, overrides[setup])
            for server in [self._standing[setup].server for setup in group]:
                probes.warm_up(server)
        if LENDING in missing and not any(i.borrow_cpus for i in self._standing[LENDING].plan.instances):
            self.journal.fault("the split lends no cores on this machine: see `pdctl plan`")

    def turn(self, setup: str) -> BenchServer:
        """Its server, once the set-up before it has gone quiet."""
        time.sleep(PAUSE_SECONDS)
        return self._standing[setup].server

    def check_engines(self, setup: str) -> None:
        if self._standing[setup].has_restarted:
            self.journal.fault(f"an engine of [{self.journal.results.title(setup)}] restarted during the run")

    def choose_token_gap(self) -> None:
        """A change of it restarts decode, so it is measured once, before the paced split starts."""
        if PACED in self.setups:
            self.journal.record("token_gap", turns.disturb_streams(self.turn(SMALL), LONG_PROMPT).median_gap)

    def figure(self, name: str) -> float:
        """The median so far, for what depends on another set-up's figure."""
        if not (values := self.journal.results.figures.get(name)):
            raise PdctlError(f"it needs the figure `{name}`, which was not measured")
        return median(values)

    def measure_background(self) -> None:
        time.sleep(PAUSE_SECONDS)
        servers = [standing.server for standing in self._standing.values()]
        self.journal.record("background", probes.idle_cpu(servers, IDLE_SECONDS))

    def measure_rounds(self, rows: Sequence[str], setups: Sequence[str], rounds: int) -> None:
        """Another set-up goes first in each round."""
        order = deque(setup for setup in setups if setup in self.setups)
        for _ in range(rounds):
            for row, setup in product(rows, order):
                self.measure(row, setup)
            order.rotate(-1)

    def measure(self, row: str, setup: str) -> None:
        """One failure costs one figure, and not the run."""
        journal = self.journal
        try:
            server = self.turn(setup)
            if row == GAPS:
                found = turns.disturb_streams(server, LONG_PROMPT)
                journal.results.disturbances.setdefault(setup, []).append(found)
                journal.record(f"longest gap {setup}", found.longest_gap)
                journal.record(f"median gap {setup}", found.median_gap)
                journal.record(f"first token {setup}", found.first_token)
            else:
                journal.record(f"{row} {setup}", PROBES[row](server))
        except PdctlError as error:
            journal.fault(f"`{row}` failed on [{journal.results.title(setup)}]: {error.message}")
        self.check_engines(setup)

    def _overrides(self, name: str) -> list[str]:
        if name == PACED:
            return [f"lending.token_gap={max(1, round(1000 * self.figure('token_gap')))}ms"]
        if name in (LENDING, NEVER):
            return ["lending.mode=never"] if name == NEVER else []
        replicas = 2 if name == REPLICAS else 1
        # With half the cores, a replica holds the same gap with half the step.
        tokens = self.journal.results.step_tokens // replicas
        steps = [f"max-num-batched-tokens={tokens}", f"max-num-seqs={max(1, tokens // 2)}"]
        flags = [] if name == ONE else [f"unified.args.{flag}" for flag in steps]
        return [*self._rig.unsplit(self._cpus, replicas), *flags]
