import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from pdctl.plan.forecast.estimate import estimate_speeds
from pdctl.plan.inputs.stage import read_inputs
from pdctl.plan.planner import make_plan
from pdctl.plan.rebalance import rebalance
from pdctl.topology.load import load_topology
from pdctl.topology.schema import PLACEMENT_KEYS
from pdctl.topology.workload import Lengths
from pdctl.units import GIB
from tests.plan.builders import LLAMA_1B, LLAMA_8B, SITE, XEON, cards, engine, machine, plan, topology

INT8 = replace(
    LLAMA_8B, quantized_bytes=9_080_000_000, weight_format="int8", quant_method="compressed-tensors"
)
INTELS = {"prefill": [(0,), (1,), (3,), (4,)], "decode": [(2,), (5,)]}
SUMMARY, RAG = {"preset": "summary"}, {"preset": "rag"}
ESSAYS = {"prompt_tokens": 200, "answer_tokens": 1000}
TWO_SOCKETS = machine(2, 1, 32, gib=128, shm=128 * GIB, flags=XEON.flags)


def by_role(made, value):
    return {role: [value(i) for i in made.instances if i.role == role] for role in ("prefill", "decode")}


def nodes(made):
    return by_role(made, lambda instance: instance.memory_nodes)


def cores(made):
    return tuple(map(sum, by_role(made, lambda instance: len(instance.cpus)).values()))


def ratio(made):
    return next(choice for choice in made.choices if choice.subject == "ratio")


@pytest.mark.parametrize("model", [INT8, LLAMA_8B], ids=["int8", "bfloat16"])
@pytest.mark.parametrize("workload", [SUMMARY, {"prompt_tokens": 870, "answer_tokens": 128}])
def test_summaries_on_a_six_node_xeon_get_intels_layout(model, workload):
    made = plan(XEON, model, workload=workload)
    assert (nodes(made), made.warnings) == (INTELS, ())
    assert (
        ratio(made).value.startswith("4 prefills")
        and "1.3× as many requests as 3 prefills" in ratio(made).reason
    )


@pytest.mark.parametrize("named", [(), ("prefill.numa=0,1,3,4", "decode.numa=2,5")])
def test_so_does_the_example(named):
    path = Path(__file__).parents[2] / "examples/xeon-mlperf/topology.yaml"
    example = load_topology(str(path), None, named)
    made = make_plan(example, XEON, engine(), INT8, SITE)
    assert (nodes(made), made.warnings) == (INTELS, ())


def test_noise_in_the_timings_does_not_change_it():
    chance, speeds = random.Random(0), estimate_speeds(XEON)
    for _ in range(4):
        costs = {
            name: tuple(t * chance.uniform(0.92, 1.08) for t in pair) for name, pair in speeds.costs.items()
        }
        timed = engine(speeds=replace(speeds, costs=costs))
        assert nodes(plan(XEON, INT8, using=timed, workload=SUMMARY)) == INTELS


def test_longer_answers_never_get_more_prefill():
    workloads = ({"prompt_tokens": 800, "answer_tokens": answer} for answer in (16, 128, 250, 500, 4000))
    assert [len(nodes(plan(XEON, INT8, workload=each))["prefill"]) for each in workloads] == [5, 4, 3, 2, 1]


def test_a_cached_prefix_is_no_work_for_prefill():
    assert len(nodes(plan(XEON, INT8, workload={**RAG, "cached_tokens": 3900}))["prefill"]) < 3


def test_a_workload_that_suits_the_even_division_changes_no_engine():
    made = plan(XEON, INT8, workload={"prompt_tokens": 800, "answer_tokens": 250})
    assert made.instances == plan(XEON, INT8).instances
    assert "no other division does clearly better" in ratio(made).reason


@pytest.mark.parametrize(
    "host",
    [machine(cores=32, gib=128), machine(nodes=2, cores=32, gib=128, shm=128 * GIB), TWO_SOCKETS],
    ids=["one node", "two nodes", "two sockets"],
)
def test_few_nodes_are_divided_by_their_cores(host):
    reading, writing = (plan(host, LLAMA_8B, workload=each) for each in (RAG, ESSAYS))
    assert cores(reading)[0] > cores(plan(host, LLAMA_8B))[0] > cores(writing)[0]
    assert nodes(reading)["prefill"] == nodes(reading)["decode"] == [(node.id,) for node in host.nodes]


def test_long_answers_get_the_fast_cores_of_a_hybrid_cpu():
    host = machine(cores=8, efficiency=4)
    assert [cores(plan(host, LLAMA_1B, workload=each)) for each in (RAG, ESSAYS)] == [(8, 4), (4, 8)]


def test_a_quota_is_divided_too():
    prefill, decode = cores(plan(machine(cores=64, cpu_quota=16), LLAMA_1B, workload=ESSAYS))
    assert 2 * prefill < decode and prefill + decode <= 16


def test_placement_wins():
    roles = {"prefill": {"socket": 0}, "decode": {"socket": 1}}
    made = plan(XEON, INT8, workload=RAG, **roles)
    assert made.instances == plan(XEON, INT8, **roles).instances
    assert "no choice left to the plan" in ratio(made).reason


def test_it_divides_only_what_both_roles_name():
    made = plan(XEON, INT8, workload=SUMMARY, prefill={"socket": 1}, decode={"socket": 1})
    assert nodes(made) == {"prefill": [(3,), (4,)], "decode": [(5,)]}


def test_replicas_stay():
    made = plan(XEON, INT8, workload=RAG, decode={"replicas": 2})
    assert (nodes(made), made.warnings) == (INTELS, ())


def test_the_next_best_ratio_is_taken_where_the_best_does_not_fit():
    host = machine(2, 3, 43, gib=128, shm=90 * GIB, flags=XEON.flags)
    made = plan(host, INT8, workload=RAG, prefill={"kv_cache": 20 * GIB})
    assert nodes(made) == INTELS


def test_nodes_too_small_for_two_engines_keep_a_role_each():
    made = plan(machine(2, 1, 32, gib=30, flags=XEON.flags), LLAMA_8B, workload=RAG)
    assert nodes(made) == {"prefill": [(0,)], "decode": [(1,)]}
    assert "some divisions don't fit" in ratio(made).reason


def advice(host, lengths, **settings):
    return rebalance(read_inputs(topology(INT8, **settings), host, engine(), INT8, SITE, host.arch), lengths)


@pytest.mark.parametrize("lengths", [Lengths(4000, 80), Lengths(3000, 900, 2800)], ids=["prompts", "answers"])
@pytest.mark.parametrize(
    ("host", "settings"),
    [
        (XEON, {}),
        (XEON, {"workload": {"prompt_tokens": 800, "answer_tokens": 250}}),
        (XEON, {"prefill": {"socket": 0, "kv_cache": 20 * GIB}, "decode": {"socket": 1}}),
        (XEON, {"prefill": {"numa": [0, 3]}, "decode": {"numa": [1, 4]}}),
        (XEON, {"prefill": {"replicas": 3}, "decode": {"replicas": 3}}),
        (TWO_SOCKETS, {"prefill": {"socket": 0}, "decode": {"socket": 1}}),
        (TWO_SOCKETS, {"prefill": {"cpus": "0-15"}, "decode": {"cpus": "16-31"}}),
    ],
)
def test_the_advised_lines_plan_to_the_advised_layout_on_the_same_nodes(host, settings, lengths):
    found = advice(host, lengths, **settings)
    changed = dict(settings)
    for key, keys in yaml.safe_load("\n".join(found.lines)).items():
        old = {} if key == "workload" else settings.get(key, {})
        changed[key] = {name: value for name, value in old.items() if name not in PLACEMENT_KEYS} | keys
    before, after = plan(host, INT8, **settings), plan(host, INT8, **changed)
    assert ratio(after).value == found.layout and found.gain >= 1.2
    assert (cores(after)[0] > cores(before)[0]) == (lengths.answer == 80)
    assert {n for i in after.instances for n in i.memory_nodes} == {
        n for i in before.instances for n in i.memory_nodes
    }
    assert advice(host, lengths, **changed) is None


def test_the_lines_say_what_they_replace():
    found = advice(XEON, Lengths(800, 128), prefill={"socket": 0, "kv_cache": 20 * GIB})
    assert found.lines == [
        "workload: {prompt_tokens: 800, answer_tokens: 128}",
        'prefill: {numa: "0-1,3-4"}  # in place of `socket`; keep its other keys',
        'decode: {numa: "2,5"}',
    ]


def test_there_is_no_advice_for_a_small_gain_or_with_no_other_ratio():
    lengths = Lengths(800, 153)
    assert nodes(plan(XEON, INT8, workload={"prompt_tokens": 800, "answer_tokens": 153})) == INTELS
    assert advice(XEON, lengths) is None
    assert advice(machine(cores=2, flags=XEON.flags), Lengths(4000, 1)) is None


def with_cards(name):
    devices = tuple(replace(each, name=name) for each in cards("cuda", 0, 0, 0, 0, 1, 1, 1, 1, gib=80))
    return machine(2, 1, 32, gib=512, devices=devices)


def test_devices_are_divided_where_their_speed_is_known():
    def prefills(name, workload):
        return len(nodes(plan(with_cards(name), LLAMA_8B, workload=workload))["prefill"])

    assert prefills("NVIDIA H100", RAG) > 4 > prefills("NVIDIA H100", ESSAYS)
    assert prefills("Acme", RAG) == 4


def test_advice_keeps_to_the_listed_devices():
    roles = {"prefill": {"devices": [0, 1]}, "decode": {"devices": [2, 3]}}
    found = advice(with_cards("NVIDIA H100"), Lengths(4000, 80), **roles)
    assert found.lines[1:] == ['prefill: {devices: "0-2"}', 'decode: {devices: "3"}']
