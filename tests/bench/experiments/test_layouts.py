import pytest

from pdctl.bench.experiments.layouts import layout_of, list_layouts
from pdctl.bench.experiments.testbed import hardware
from tests.bench.builders import MACHINES, ScriptedTestbed, layouts_on
from tests.plan.builders import LLAMA_70B, MISTRAL, SMOL, machine, topology


def names(host, model, **settings):
    return [layout.name for layout in list_layouts(topology(model, **settings), ScriptedTestbed(host, model))]


def test_two_cores_allow_three_layouts():
    assert names(machine(cores=2), SMOL) == ["1P:1D, 1+1 cores", "1 unsplit, 2 cores", "2 unsplit, 2 cores"]


def test_on_a_hybrid_cpu_an_unsplit_layout_has_all_of_the_splits_cores():
    listed = names(machine(cores=4, efficiency=8), SMOL)
    assert listed[0] == "1P:1D, 4+8 cores"
    assert "2 unsplit, 12 cores" in listed


def test_layouts_respect_heads_and_memory():
    assert not any(
        "TP 2" in name or "+2" in name.partition("TP")[2]
        for name in names(MACHINES["cuda"], SMOL, platform="cuda")
    )
    large = names(MACHINES["cuda"], LLAMA_70B, platform="cuda")
    assert "1P:1D, 4+4 devices, TP 4+4" in large
    assert all("TP" in name for name in large)


def test_a_file_that_places_its_roles_keeps_the_search_there():
    testbed = ScriptedTestbed(MACHINES["cuda"])
    base = topology(MISTRAL, platform="cuda", prefill={"devices": [2]}, decode={"devices": [3]})
    assert {hardware(testbed.plan(way)) for way in list_layouts(base, testbed).values()} == {(2, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("platform", MACHINES)
def test_each_layouts_topology_plans_to_that_layout(platform):
    testbed, layouts = ScriptedTestbed(MACHINES[platform]), layouts_on(platform)
    assert len(layouts) > 20
    assert [layout_of(testbed.plan(way), testbed) for way in layouts.values()] == list(layouts)
