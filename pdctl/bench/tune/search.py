"""The search for the layout that sustains the highest rate within the targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic

from pdctl.bench.experiments.layouts import EngineLayout, Layouts
from pdctl.bench.experiments.steps import StepTuner
from pdctl.bench.experiments.sweep import STEP_SECONDS, Sweep, sweep_server
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.report.tables import facts_of
from pdctl.bench.result import Report, Run
from pdctl.bench.tune.forecast import Forecast, rank_layouts
from pdctl.bench.workloads.sizing import Options, Sizer
from pdctl.errors import PdctlError
from pdctl.masking import mask_text
from pdctl.text import printable
from pdctl.topology.dump import dump_topology
from pdctl.topology.schema import Topology

SHORT_LIST = 10
STEPS = 5  # the sweep steps that a layout's share of the budget should pay for
MIN_STEP_SECONDS = 10.0
GROWTH = 1.4


def short_list(ranked: Sequence[EngineLayout], measured: EngineLayout, size: int) -> list[EngineLayout]:
    """`size` layouts besides the measured one, or more if it takes more to have the best of each kind."""
    fewest = min((layout.pools[0].replicas for layout in ranked if layout.tuned_steps), default=0)
    kinds: list[Callable[[EngineLayout], bool]] = [
        lambda layout: layout.tuned_steps and layout.pools[0].replicas == fewest,
        lambda layout: layout.on_every_node,
        lambda layout: layout.role_a_socket and any(other.on_every_node for other in ranked),
        lambda layout: layout.is_split,
        lambda layout: not layout.is_split,
    ]
    required = [measured]
    for is_of_kind in kinds:
        if not any(map(is_of_kind, required)):
            required += islice(filter(is_of_kind, ranked), 1)
    # They come first, so that a budget that runs out costs the others.
    return list(dict.fromkeys([*required, *ranked]))[1 : max(len(required), size + 1)]


def pick_winner(sweeps: Mapping[EngineLayout, Sweep]) -> EngineLayout | None:
    """Of equals, the one with the fewer roles, engines and settings."""

    def merit(layout: EngineLayout) -> tuple[float, bool, int, bool]:
        engines = sum(pool.replicas for pool in layout.pools)
        return sweeps[layout].passed or 0, not layout.is_split, -engines, not layout.tuned_steps

    return max((layout for layout, sweep in sweeps.items() if sweep.passed), key=merit, default=None)


def _verdict(sweeps: Mapping[EngineLayout, Sweep], winner: EngineLayout | None) -> str:
    if not winner:
        return "No layout met the targets at any rate that was tried."
    rate = sweeps[winner].passed or 0
    advice = "Split" if winner.is_split else "Don't split"
    verdict = f"{advice}: [{winner.name}] met the targets at {rate:.3g} requests/s"
    if len(sweeps) == 1:
        return f"Only [{winner.name}] was measured; it met the targets at {rate:.3g} requests/s."
    close = [
        f"[{layout.name}]"
        for layout, s in sweeps.items()
        if layout != winner and (s.failed or 2 * rate) > rate
    ]
    return f"{verdict}, though it can't be told apart from {' or '.join(close)}." if close else f"{verdict}."


@dataclass
class Search:
    """Spends a time budget on layouts. `measure` sweeps one from a starting rate, until a deadline."""

    forecast: Forecast
    sweeps: dict[EngineLayout, Sweep]
    measure: Callable[[EngineLayout, float, float], Sweep]
    deadline: float
    start_seconds: float
    clock: Callable[[], float] = monotonic

    def run(self, layouts: Sequence[EngineLayout]) -> list[EngineLayout]:
        """Returns those for which no time was left."""
        for done, layout in enumerate(layouts):
            left = self.deadline - self.clock()
            if left < self.start_seconds + MIN_STEP_SECONDS or any(
                s.interrupted for s in self.sweeps.values()
            ):
                return list(layouts[done:])
            # Starting at the rate to beat, one step shows whether this layout is a contender.
            best = max((sweep.passed or 0 for sweep in self.sweeps.values()), default=0)
            share = left * _turns(layout) / sum(map(_turns, layouts[done:]))
            self.sweeps[layout] = self.measure(
                layout, best or first_rate(self.forecast, layout), self.clock() + share
            )
        return []


def _turns(layout: EngineLayout) -> int:
    """Tuning the steps takes a trial, and often a second start."""
    return 2 if layout.tuned_steps else 1


def first_rate(forecast: Forecast, layout: EngineLayout) -> float:
    unbounded = replace(forecast, targets={}).max_rate(layout)
    return max(forecast.max_rate(layout), unbounded / 4)


def tune(
    topology: Topology, options: Options, testbed: Testbed, budget: float, progress: BenchProgress = QUIET
) -> tuple[Report, Topology | None]:
    """`budget` is in seconds. Returns what was measured, and the winner if any layout met the targets."""
    deadline = monotonic() + budget
    progress.start("Listing layouts")
    layouts = Layouts(topology, testbed).to_search(tuned_steps="itl" in options.targets)
    own = next(iter(layouts))
    sweeps: dict[EngineLayout, Sweep] = {}
    warnings = []

    progress.start(f"Starting {own.name}")
    started = monotonic()
    with testbed.serve(topology) as server:
        start_seconds = monotonic() - started
        sizer = Sizer(server.one_engine(), options, progress)
        node_units = len(testbed.host.cores) / len({core.node for core in testbed.host.cores})
        forecast = Forecast(
            sizer.costs,
            testbed.inputs_of(topology).last_engine_speed(),
            node_units if own.unit == "core" else 1,
            sizer.workload.typical,
            options.targets,
        )

        left = deadline - monotonic()
        # Conversations start for twice as long as one lasts, and then the last one has to end.
        talking = 3 * sizer.conversation_seconds if sizer.workload.mean_turns > 1 else 0
        least = STEPS * max(talking, options.duration or MIN_STEP_SECONDS)
        size = min(SHORT_LIST - 1, max(1, int((left - least) / (start_seconds + least))))
        chosen = short_list(rank_layouts(layouts, forecast), own, size)
        turns = sum(map(_turns, chosen))
        seconds_each = (left - turns * start_seconds) / (turns + 1)
        step = options.duration or min(2 * STEP_SECONDS, max(MIN_STEP_SECONDS, seconds_each / STEPS))
        names = "; ".join(layout.name for layout in (own, *chosen))
        progress.note(f"Of {len(layouts)} layouts, measuring {len(chosen) + 1}: {names}")

        sweep = partial(sweep_server, progress=progress, step_seconds=step, growth=GROWTH)
        rate = options.request_rate or first_rate(forecast, own)
        sweeps[own] = sweep(server, sizer, rate, own.name, deadline=monotonic() + seconds_each)

    @contextmanager
    def serve(layout: EngineLayout, rate: float, until: float) -> Iterator[BenchServer]:
        if not layout.tuned_steps:
            with testbed.serve(layouts[layout]) as server:
                yield server
            return

        def trial(server: BenchServer) -> Run:
            """One step. The warm-up of the sweep that follows waits out what it leaves."""
            if (found := sweep(server, sizer, rate, "Trying the steps", deadline=0)).interrupted:
                raise KeyboardInterrupt
            return found.runs[0]

        tuner = StepTuner(
            options.targets["itl"] / 1000,
            forecast.costs_of(layout.pools[0]),
            trial,
            progress,
            may_restart=lambda: monotonic() + start_seconds + 2 * step < until,
        )
        with tuner.serve(layouts[layout], testbed) as tuned:
            layouts[layout] = tuned.topology
            if not tuned.holds:
                warnings.append(
                    f"[{layout.name}] still missed the itl target with {tuned.tokens}-token steps"
                )
            yield tuned.server

    def measure(layout: EngineLayout, rate: float, until: float) -> Sweep:
        progress.start(f"Starting {layout.name}")
        found = Sweep()
        try:
            with serve(layout, rate, until) as server:
                found = sweep(server, sizer, rate, layout.name, deadline=until)
        except PdctlError as error:
            warnings.append(f"[{layout.name}] failed: {error.message}")
        except KeyboardInterrupt:
            return replace(found, interrupted=True)
        return found

    if skipped := Search(forecast, sweeps, measure, deadline, start_seconds).run(chosen):
        warnings.append(f"the search ended before {'; '.join(layout.name for layout in skipped)}")
    interrupted = any(found.interrupted for found in sweeps.values())
    sweeps = {layout: found for layout, found in sweeps.items() if found.runs}
    winner = pick_winner(sweeps)
    report = Report(
        kind="tune",
        runs=[run for found in sweeps.values() for run in found.runs],
        verdict=_verdict(sweeps, winner),
        max_rate=sweeps[winner].passed if winner else None,
        winner=winner.name if winner else None,
        topologies={layout.name: mask_text(dump_topology(layouts[layout])) for layout in sweeps},
        layouts=[
            {
                "name": layout.name,
                "forecast_rate": forecast.max_rate(layout),
                "measured": layout in sweeps,
                "max_rate": sweeps.get(layout, Sweep()).passed,
            }
            for layout in layouts
        ],
        interrupted=interrupted,
        warnings=warnings,
    )
    return report, layouts[winner] if winner else None


def save_winner(winner: Topology, report: Report, path: Path) -> None:
    facts = [
        f"From `pdctl tune`. {report.verdict}",
        *(f"{name}: {value}" for name, value in facts_of(report)),
    ]
    comment = "".join(f"# {' '.join(printable(fact).split())}\n" for fact in facts)
    text = dump_topology(winner)
    has_env = winner.engine.env or any(role.env for role in winner.roles.values())
    # Where the topology may hold a token, a new file is private.
    path.touch(mode=0o600 if has_env or mask_text(text) != text else 0o666)
    path.write_text(comment + text, encoding="utf-8")
