import pytest

from pdctl.bench.experiments.layouts import Layouts, hardware
from tests.bench.builders import MACHINES, MockTestbed, layouts_on
from tests.plan.builders import LLAMA_70B, MISTRAL, SMOL, machine, topology


def list_layouts(base, testbed, **options):
    return Layouts(base, testbed).to_search(**options)


def names(host, model, **settings):
    return [layout.name for layout in list_layouts(topology(model, **settings), MockTestbed(host, model))]


def test_two_cores_allow_three_layouts():
    assert names(machine(cores=2), SMOL) == ["1P:1D, 1+1 cores", "1 unsplit, 2 cores", "2 unsplit, 2 cores"]


def test_on_a_hybrid_cpu_an_unsplit_layout_has_all_of_the_splits_cores():
    listed = names(machine(cores=4, efficiency=8), SMOL)
    assert listed[0] == "1P:1D, 4+8 cores"
    assert "2 unsplit, 12 cores" in listed


def plans(host, **settings):
    testbed = MockTestbed(host)
    layouts = list_layouts(topology(MISTRAL, **settings), testbed)
    return {layout: testbed.plan(way) for layout, way in layouts.items()}


def test_on_two_sockets_both_roles_also_share_each_node_and_no_layout_lends_across():
    found = plans(machine(sockets=2, cores=4, gib=256), prefill={"socket": 0}, decode={"socket": 1})
    assert next(iter(found)).role_a_socket
    (halves,) = [plan for layout, plan in found.items() if layout.name == "2P:2D, 4+4 cores, on every node"]
    assert [(i.cpus, i.borrow_cpus) for i in halves.instances] == [
        ((0, 1), (2, 3)),
        ((4, 5), (6, 7)),
        ((2, 3), (0, 1)),
        ((6, 7), (4, 5)),
    ]
    instances = [instance for plan in found.values() for instance in plan.instances]
    assert all(cpu // 4 == i.cpus[0] // 4 for i in instances for cpu in i.borrow_cpus)


@pytest.mark.parametrize(("mode", "lends"), [("auto", True), ("always", True), ("never", False)])
def test_every_split_of_one_node_lends_unless_the_file_forbids_it(mode, lends):
    found = plans(machine(cores=4, gib=256), lending={"mode": mode})
    assert sum(layout.is_split for layout in found) > 2
    for layout, plan in found.items():
        assert any(i.borrow_cpus for i in plan.instances) == (lends and layout.is_split), layout.name


def test_without_lending_the_roles_do_not_share_every_node():
    assert not any(
        layout.on_every_node for layout in plans(machine(sockets=2, cores=2), lending={"mode": "never"})
    )


@pytest.mark.parametrize(("args", "count"), [({}, 2), ({"enable-chunked-prefill": False}, 0)])
def test_unsplit_layouts_get_tuned_steps_where_prompts_can_be_cut(args, count):
    base, testbed = topology(SMOL, engine={"args": args}), MockTestbed(machine(cores=2), SMOL)
    assert sum(layout.tuned_steps for layout in list_layouts(base, testbed, tuned_steps=True)) == count


def test_layouts_respect_heads_and_memory():
    assert not any(
        "TP 2" in name or "+2" in name.partition("TP")[2]
        for name in names(MACHINES["cuda"], SMOL, platform="cuda")
    )
    large = names(MACHINES["cuda"], LLAMA_70B, platform="cuda")
    assert "1P:1D, 4+4 devices, TP 4+4" in large
    assert all("TP" in name for name in large)


def test_data_parallelism_is_searched_beside_replicas_only_where_the_file_has_it():
    role = {"data_parallel": 4}
    listed = names(MACHINES["cuda"], MISTRAL, platform="cuda", prefill=role, decode=role)
    assert listed[0] == "1P:1D, 4+4 devices, DP 4+4"
    assert {"1P:1D, 2+6 devices, DP 2+6", "4P:4D, 4+4 devices", "1 unsplit, 8 devices, DP 8"} <= set(listed)
    assert not any("DP" in layout.name for layout in layouts_on("cuda"))


def test_a_file_that_places_its_roles_keeps_the_search_there():
    testbed = MockTestbed(MACHINES["cuda"])
    base = topology(MISTRAL, platform="cuda", prefill={"devices": [2]}, decode={"devices": [3]})
    assert {hardware(testbed.plan(way)) for way in list_layouts(base, testbed).values()} == {(2, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("platform", MACHINES)
def test_each_layouts_topology_plans_to_that_layout(platform):
    testbed, layouts = MockTestbed(MACHINES[platform]), layouts_on(platform)
    assert len(layouts) > 20
    assert [Layouts(way, testbed).own for way in layouts.values()] == list(layouts)
