"""Lending between teams of several cores, on a real kernel with two sockets. One boot serves every test."""

import pytest

from tests.deployment import merged
from tests.numa import placement
from tests.numa.guest import observe_in_guest
from tests.standin.environment import make_engine, make_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

CORES = 8
ONE_SOCKET = {"prefill": {"socket": 0}, "decode": {"socket": 0}}
CASES = {
    "one-socket": ONE_SOCKET,
    "two decodes": merged(ONE_SOCKET, {"decode": {"replicas": 2}}),
    "two-socket": {"prefill": {"socket": 0}, "decode": {"socket": 1}},
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory, engine_python):
    folder = tmp_path_factory.mktemp("guest")
    python = make_engine(folder / "intel", engine_python)
    base = {
        "model": make_model(folder / "model"),
        # Two real cores run all of the guest's, so no thread may spin.
        "engine": {"env": {"STANDIN_FAULTS": "/tmp", "OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}},
        "prefill": {"kv_cache": "4MiB"},
        "decode": {"kv_cache": "4MiB"},
        "proxy": {"routing": "always"},
        "lending": {"token_gap": 0},
    }
    common = {"python": python, "tools": ["numactl", "taskset"], "prompt": list(range(1000)), "lends": True}
    cases = {name: {**common, "topology": merged(base, topology)} for name, topology in CASES.items()}
    cases["one-socket"]["paces"] = True
    return observe_in_guest(cases, folder, engine_python, CORES)


def lending_of(run):
    assert "lending" in run, run["error"]
    return run["lending"]


def own_cpus(run):
    return {each["name"]: each["rank_cpus"][0] for each in run["instances"]}


@pytest.mark.parametrize("case", ["one-socket", "two decodes"])
def test_a_lone_prefill_has_a_thread_on_each_core_of_the_socket(seen, case):
    alone = lending_of(seen[case])["prefill alone"]
    assert alone["cpus"]["prefill-0"] == list(range(CORES))
    assert alone["borrowed"]["prefill-0"] == [4, 5, 6, 7]


@pytest.mark.parametrize("case", ["one-socket", "two decodes"])
def test_so_has_a_lone_decode(seen, case):
    assert lending_of(seen[case])["decode alone"]["cpus"]["decode-0"] == list(range(CORES))


@pytest.mark.parametrize("case", CASES)
def test_decode_takes_its_cores_back(seen, case):
    cpus, own = lending_of(seen[case])["both"]["cpus"], own_cpus(seen[case])
    assert set(cpus["prefill-0"]).isdisjoint(cpus["decode-0"])
    assert all(set(own[name]) <= set(cpus[name]) for name in cpus)
    assert len(cpus["decode-0"]) == len(set(cpus["decode-0"]))


def test_a_paced_decode_lends_its_cores_between_steps(seen):
    assert seen["one-socket"].get("pacing") == [4, 5, 6, 7], seen["one-socket"].get("error")


def test_busy_engines_share_an_idle_ones_cores(seen):
    both = lending_of(seen["two decodes"])["both"]
    assert sorted({*both["cpus"]["prefill-0"], *both["cpus"]["decode-0"]}) == list(range(CORES))
    assert len(both["borrowed"]["prefill-0"]) == len(both["borrowed"]["decode-0"]) == 1


def test_nothing_crosses_a_node(seen):
    own = own_cpus(seen["two-socket"])
    for moment in lending_of(seen["two-socket"]).values():
        assert all(cpus == own[name] for name, cpus in moment["cpus"].items())
        assert not any(moment["borrowed"].values())


@pytest.mark.parametrize("case", CASES)
def test_the_pinning_check_finds_no_fault_and_the_answer_is_the_same(seen, case):
    start = placement.moment_of(seen[case])
    placement.assert_one_compute_thread_a_core(seen[case], start)
    assert start["answer"]["text"] == placement.moment_of(seen["two-socket"])["answer"]["text"]
    assert seen[case]["leftovers"] == []
