from dataclasses import replace

import pytest

from pdctl.bench.experiments.layouts import EngineLayout, UnitGroup
from pdctl.bench.experiments.sweep import Sweep, find_max_rate
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.result import Report
from pdctl.bench.tune.forecast import Forecast, rank_layouts
from pdctl.bench.tune.search import (
    GROWTH,
    SHORT_LIST,
    Search,
    first_rate,
    pick_winner,
    save_winner,
    short_list,
)
from tests.bench.builders import MACHINES, MockTestbed, layouts_on
from tests.bench.simulation import Simulation
from tests.plan.builders import MISTRAL, topology

CORE, GPU = Costs(0.01, 0.8, 0.04, 16), Costs(1e-4, 0.012, 0.0003, 64)


def test_a_winner_with_a_secret_flag_is_saved_privately(tmp_path):
    winner = topology(engine={"args": {"hf-token": "hush"}})
    save_winner(winner, Report(kind="tune", runs=[]), tmp_path / "best.yaml")
    assert (tmp_path / "best.yaml").stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "simulation", "splits"),
    [
        ("cpu", Simulation(CORE, 0.01, BenchRequest(3000, 24), {"ttft": 8000, "itl": 300}), True),
        ("cpu", Simulation(CORE, 0.01, BenchRequest(300, 64), {"ttft": 2000, "itl": 150}), True),
        ("cpu", Simulation(CORE, 0.01, BenchRequest(2000, 48), {"ttft": 1200, "tpot": 400}), False),
        (
            "cpu",
            Simulation(CORE, 0.01, BenchRequest(200, 48), {"ttft": 1000, "tpot": 200}),
            None,
        ),  # a near tie
        ("cuda", Simulation(GPU, 0.1, BenchRequest(8000, 32), {"ttft": 2000, "itl": 50}), True),
        ("cuda", Simulation(GPU, 0.1, BenchRequest(600, 64), {"ttft": 200, "itl": 18}), True),
        ("cuda", Simulation(GPU, 0.1, BenchRequest(2000, 32), {"ttft": 600, "tpot": 60}), True),
        ("cuda", Simulation(GPU, 0.1, BenchRequest(8000, 32), {"ttft": 300, "tpot": 100}), False),
    ],
)
def test_the_search_finds_what_measuring_every_layout_finds(platform, simulation, splits):
    layouts = list(layouts_on(platform, "itl" in simulation.targets))
    own, pool = layouts[0], layouts[0].pools[-1]
    speed = (
        MockTestbed(MACHINES[platform]).inputs_of(topology(MISTRAL, platform=platform)).last_engine_speed()
    )
    node_units = 16 if platform == "cpu" else 1
    forecast = Forecast(simulation.costs(pool), speed, node_units, simulation.request, simulation.targets)

    def measure(layout, rate, _deadline=None):
        return find_max_rate(lambda rate: simulation.run(layout, rate), rate, growth=GROWTH)

    sweeps = {own: measure(own, first_rate(forecast, own))}
    chosen = short_list(rank_layouts(layouts, forecast), own, SHORT_LIST - 1)
    assert Search(forecast, sweeps, measure, deadline=600, start_seconds=0, clock=lambda: 0).run(chosen) == []

    winner = pick_winner(sweeps)
    assert splits in (None, winner.is_split)
    beyond = 1.1 * sweeps[winner].passed
    assert [layout.name for layout in layouts if simulation.run(layout, beyond).attainment >= 0.9] == []


SPLIT = EngineLayout((UnitGroup(1, 1, 1), UnitGroup(1, 1, 1)), "core")
WIDE = replace(SPLIT, pools=(UnitGroup(2, 2, 1), UnitGroup(1, 1, 1)))
UNSPLIT = EngineLayout((UnitGroup(2, 1, 1),), "core")


def test_an_unsplit_layout_is_always_measured_and_wins_a_tie():
    assert short_list([SPLIT, WIDE, UNSPLIT], SPLIT, 1) == [UNSPLIT]
    assert pick_winner({SPLIT: Sweep(passed=2), UNSPLIT: Sweep(passed=2)}) == UNSPLIT
    assert pick_winner({SPLIT: Sweep(failed=2)}) is None


def test_the_tuned_engine_and_both_ways_to_use_sockets_are_measured_on_any_budget():
    tuned, everywhere = replace(UNSPLIT, tuned_steps=True), replace(WIDE, on_every_node=True)
    tuned_replicas = replace(tuned, pools=(UnitGroup(2, 2, 1),))
    sockets = replace(SPLIT, role_a_socket=True)
    ranked = [WIDE, UNSPLIT, tuned_replicas, everywhere, tuned, sockets]
    assert short_list(ranked, sockets, 1) == [tuned, everywhere]
    assert short_list(ranked, sockets, 4) == [tuned, everywhere, WIDE, UNSPLIT]
    assert short_list(ranked, everywhere, 1) == [tuned, sockets]


def test_no_layout_starts_without_the_time_to_measure_it():
    now = [0]

    def measure(layout, rate, deadline):
        now[0] = deadline + 30
        return Sweep(passed=rate)

    search = Search(None, {SPLIT: Sweep(passed=2)}, measure, 180, start_seconds=60, clock=lambda: now[0])
    assert search.run([UNSPLIT, WIDE]) == [WIDE]
    assert search.sweeps[UNSPLIT].passed == 2
