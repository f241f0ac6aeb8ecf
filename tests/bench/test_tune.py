from dataclasses import replace

import pytest

from pdctl.bench.costs import Costs
from pdctl.bench.forecast import Forecast, rank_layouts
from pdctl.bench.lab import hardware
from pdctl.bench.layouts import Layout, Pool, layout_of, list_layouts
from pdctl.bench.request import Request
from pdctl.bench.result import Report
from pdctl.bench.sweep import Sweep, find_max_rate
from pdctl.bench.tune import GROWTH, SHORT_LIST, Search, first_rate, pick_winner, save_winner, short_list
from tests.bench.builders import ScriptedLab
from tests.bench.simulation import Simulation
from tests.plan.builders import LLAMA_70B, MISTRAL, SMOL, cards, machine, topology

XEON = machine(sockets=2, nodes=2, cores=16, smt=2, gib=256, shm=2**40), "cpu"
GPUS = machine(cores=64, gib=1024, devices=cards("cuda", *[0] * 8, gib=80)), "cuda"
CORE, GPU = Costs(0.01, 0.8, 0.04, 16), Costs(1e-4, 0.012, 0.0003, 64)


def names(host, model, **settings):
    return [layout.name for layout in list_layouts(topology(model, **settings), ScriptedLab(host, model))]


def test_two_cores_allow_three_layouts():
    assert names(machine(cores=2), SMOL) == ["1P:1D, 1+1 cores", "1 unsplit, 2 cores", "2 unsplit, 2 cores"]


def test_on_a_hybrid_cpu_an_unsplit_layout_has_all_of_the_splits_cores():
    listed = names(machine(cores=4, efficiency=8), SMOL)
    assert listed[0] == "1P:1D, 4+8 cores"
    assert "2 unsplit, 12 cores" in listed


def test_a_winner_with_a_secret_flag_is_saved_privately(tmp_path):
    winner = topology(engine={"args": {"hf-token": "hush"}})
    save_winner(winner, Report(kind="tune", runs=[]), tmp_path / "best.yaml")
    assert (tmp_path / "best.yaml").stat().st_mode & 0o077 == 0


def test_layouts_respect_heads_and_memory():
    assert not any(
        "TP 2" in name or "+2" in name.partition("TP")[2] for name in names(GPUS[0], SMOL, platform="cuda")
    )
    large = names(GPUS[0], LLAMA_70B, platform="cuda")
    assert "1P:1D, 4+4 devices, TP 4+4" in large
    assert all("TP" in name for name in large)


def test_a_file_that_places_its_roles_keeps_the_search_there():
    lab = ScriptedLab(GPUS[0])
    base = topology(MISTRAL, platform="cuda", prefill={"devices": [2]}, decode={"devices": [3]})
    assert {hardware(lab.plan(way)) for way in list_layouts(base, lab).values()} == {(2, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(("host", "platform"), [XEON, GPUS])
def test_each_layouts_topology_plans_to_that_layout(host, platform):
    lab = ScriptedLab(host)
    layouts = list_layouts(topology(MISTRAL, platform=platform), lab)
    assert len(layouts) > 20
    assert [layout_of(lab.plan(way), lab) for way in layouts.values()] == list(layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "simulation", "splits"),
    [
        (XEON, Simulation(CORE, 0.01, Request(3000, 24), {"ttft": 8000, "itl": 300}), True),
        (XEON, Simulation(CORE, 0.01, Request(300, 64), {"ttft": 2000, "itl": 150}), True),
        (XEON, Simulation(CORE, 0.01, Request(2000, 48), {"ttft": 1200, "tpot": 400}), False),
        (XEON, Simulation(CORE, 0.01, Request(200, 48), {"ttft": 1000, "tpot": 200}), None),  # a near tie
        (GPUS, Simulation(GPU, 0.1, Request(8000, 32), {"ttft": 2000, "itl": 50}), True),
        (GPUS, Simulation(GPU, 0.1, Request(600, 64), {"ttft": 200, "itl": 18}), True),
        (GPUS, Simulation(GPU, 0.1, Request(2000, 32), {"ttft": 600, "tpot": 60}), True),
        (GPUS, Simulation(GPU, 0.1, Request(8000, 32), {"ttft": 300, "tpot": 100}), False),
    ],
)
def test_the_search_finds_what_measuring_every_layout_finds(hardware, simulation, splits):
    host, platform = hardware
    layouts = list(list_layouts(topology(MISTRAL, platform=platform), ScriptedLab(host)))
    own, pool = layouts[0], layouts[0].pools[-1]
    forecast = Forecast(simulation.costs(pool), pool.engine_units, simulation.request, simulation.targets)

    def measure(layout, rate, _deadline=None):
        return find_max_rate(lambda rate: simulation.run(layout, rate), rate, growth=GROWTH)

    sweeps = {own: measure(own, first_rate(forecast, own))}
    chosen = short_list(rank_layouts(layouts, forecast), own, SHORT_LIST - 1)
    assert Search(forecast, sweeps, measure, deadline=600, start_seconds=0, clock=lambda: 0).run(chosen) == []

    winner = pick_winner(sweeps)
    assert splits in (None, winner.is_split)
    beyond = 1.1 * sweeps[winner].passed
    assert [layout.name for layout in layouts if simulation.run(layout, beyond).attainment >= 0.9] == []


SPLIT = Layout((Pool(1, 1, 1), Pool(1, 1, 1)), "core")
WIDE = replace(SPLIT, pools=(Pool(2, 2, 1), Pool(1, 1, 1)))
UNSPLIT = Layout((Pool(2, 1, 1),), "core")


def test_an_unsplit_layout_is_always_measured_and_wins_a_tie():
    assert short_list([SPLIT, WIDE, UNSPLIT], SPLIT, 1) == [UNSPLIT]
    assert pick_winner({SPLIT: Sweep(passed=2), UNSPLIT: Sweep(passed=2)}) == UNSPLIT
    assert pick_winner({SPLIT: Sweep(failed=2)}) is None


def test_no_layout_starts_without_the_time_to_measure_it():
    now = [0]

    def measure(layout, rate, deadline):
        now[0] = deadline + 30
        return Sweep(passed=rate)

    search = Search(None, {SPLIT: Sweep(passed=2)}, measure, 180, start_seconds=60, clock=lambda: now[0])
    assert search.run([UNSPLIT, WIDE]) == [WIDE]
    assert search.sweeps[UNSPLIT].passed == 2
