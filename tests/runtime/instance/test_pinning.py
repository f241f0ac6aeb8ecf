import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdctl.runtime import client, inputs
from pdctl.runtime.instance import pinning
from pdctl.runtime.instance.memory import bytes_by_node
from pdctl.runtime.instance.pinning import Thread, assign_cores, worker_rank
from pdctl.topology.load import load_topology
from tests.standin.environment import make_engine

CORES = (8, 9, 10, 11)
CPUS = sorted(os.sched_getaffinity(0))[:2]
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="two compute threads need two CPUs")


def threads(*rows):
    """The main thread is number 0."""
    main = Thread(0, "VLLM::Worker", frozenset({8}), 900)
    return [main, *(Thread(n, name, frozenset(cpus), ticks) for n, (name, cpus, ticks) in enumerate(rows, 1))]


HELPERS = [("gloo_tcp_loop", {8}, 500), ("kv-copy_0", CORES, 800), ("python", {8}, 3)]


@pytest.mark.parametrize(
    ("rows", "poll_cpu", "expected"),
    [
        ([("python", {cpu}, 0) for cpu in (11, 10, 9)], None, {1: 11, 2: 10, 3: 9}),
        ([("python", {13}, ticks) for ticks in (70, 90, 80)], None, {2: 9, 3: 10, 1: 11}),
        ([("python", {9}, 90), ("python", {9}, 80), ("python", {11}, 80)], None, {1: 9, 2: 10, 3: 11}),
        ([("python", {9}, 90)], None, {1: 9}),
        ([("python", {9}, 90), ("VLLM::Worker", {5, 13}, 40)], 12, {1: 9, 2: 12}),
    ],
    ids=["bound by OpenMP", "all on a service core", "two on one core", "too few threads", "NIXL polls"],
)
def test_which_thread_gets_which_core(rows, poll_cpu, expected):
    assert assign_cores(0, threads(*rows, *HELPERS), CORES, poll_cpu) == {0: 8, **expected}


@pytest.mark.parametrize(
    ("data", "tensor", "titles"),
    [
        (1, 1, "Worker"),
        (1, 2, "Worker_TP0_EP0 Worker_TP1_EP1"),
        (2, 1, "Worker_DP0_EP0 Worker_DP1_EP1"),
        (2, 2, "Worker_DP0_TP0_DCP0 Worker_DP0_TP1_DCP1 Worker_DP1_TP0_DCP0 Worker_DP1_TP1_DCP1"),
        (2, 1, "Worker_DP0_PP0 Worker_DP0_PP1 Worker_DP1_PP0 Worker_DP1_PP1"),
    ],
)
def test_a_workers_title_gives_its_place_in_the_plan(data, tensor, titles):
    titles = titles.split()
    instance = SimpleNamespace(data_parallel=data, tensor_parallel=tensor, rank_cpus=[CORES] * len(titles))
    assert [worker_rank(instance, title) for title in titles] == list(range(len(titles)))
    others = ("", "EngineCore_DP1", "DPCoordinator", "Worker_DP9")
    assert {worker_rank(instance, title) for title in others} == {None}


def test_only_private_memory_and_an_engines_own_pool_count():
    numa_maps = """\
7f0 bind:1 anon=3 dirty=3 N0=1 N1=2 kernelpagesize_kB=4
7f1 bind:1 file=/usr/lib/libc.so mapped=9 N0=9 kernelpagesize_kB=4
7f2 bind:1 file=/dev/shm/kv/ab.pool dirty=5 N0=5 kernelpagesize_kB=4
7f3 bind:1 file=/dev/shm/kv/cd.cache dirty=7 N1=7 kernelpagesize_kB=4
"""
    maps = "7f2-7f3 r--s 0 00:1a 8 /dev/shm/kv/ab.pool\n7f3-7f4 rw-s 0 00:1a 9 /dev/shm/kv/cd.cache\n"
    assert bytes_by_node(numa_maps, maps) == {"0": 4096, "1": 9 * 4096}


@pytest.fixture
def large_engine(deploy, monkeypatch):
    """One engine that computes on both CPUs. The second also stands for the service core of a large host."""
    plan = inputs.Inputs.plan

    def with_service_core(self):
        (instance,) = (made := plan(self)).instances
        assert instance.rank_cpus == (tuple(CPUS),)
        return replace(made, instances=(replace(instance, service_cpus=(CPUS[1],)),))

    monkeypatch.setattr(inputs.Inputs, "plan", with_service_core)
    unified = {"cpus": CPUS, "kv_cache": "4MiB"}
    lone = deploy({"prefill": None, "decode": None, "unified": unified})
    monkeypatch.setenv("PDCTL_HOME", str(lone.home))
    return lone


@two_cpus
@pytest.mark.slow
@pytest.mark.parametrize("library", ["gnu", pytest.param("intel", marks=pytest.mark.engine)])
def test_openmp_binds_each_thread_to_its_own_core_unhindered(large_engine, library, request, tmp_path):
    if library == "intel":
        python = make_engine(tmp_path / "intel", request.getfixturevalue("engine_python"))
        large_engine.change({"engine": {"python": python}})
    large_engine.change({"supervisor": {"spare": True}})
    with client.deployed(load_topology(str(large_engine.file))) as status:
        worker = large_engine.process("unified-0", "Worker")
        assert ("libiomp5" in str(worker.memory_maps())) == (library == "intel")
        assert [os.sched_getaffinity(thread.id) for thread in worker.threads()] == [{cpu} for cpu in CPUS]
        assert large_engine.process("unified-0").cpu_affinity() == [CPUS[1]]
        assert "OMP: Warning" not in large_engine.pdctl("logs").stdout
        assert status.instances[0].repinned_threads == 0


@two_cpus
@pytest.mark.slow
def test_a_planned_core_without_a_thread_is_shown_and_named_by_doctor(large_engine):
    large_engine.change({"engine": {"env": {"OMP_THREAD_LIMIT": "1"}}})
    with client.deployed(load_topology(str(large_engine.file))) as status:
        assert status.instances[0].idle_cpus == [CPUS[1]]
        assert f"no compute thread on CPUs {CPUS[1]}" in large_engine.pdctl("status").stderr
        assert '"threads-stacked"' in large_engine.pdctl("doctor", "--quick", "--json").stdout


@two_cpus
@pytest.mark.slow
def test_stacked_threads_are_parted_or_counted_where_that_is_forbidden(large_engine, monkeypatch):
    large_engine.change({"engine": {"env": {"OMP_WAIT_POLICY": "active"}}})
    topology = load_topology(str(large_engine.file))
    with client.deployed(topology):
        (instance,), worker = (
            inputs.preview(topology)[0].instances,
            large_engine.process("unified-0", "Worker"),
        )
        large_engine.text("a b c", 40)
        for thread in worker.threads():
            os.sched_setaffinity(thread.id, CPUS[:1])
        with monkeypatch.context() as forbidding:
            forbidding.setattr(pinning, "_move", lambda *_: False)
            assert pinning.pin(instance, [worker]) == pinning.Pinning(stacked=1, idle_cpus={CPUS[1]})
        assert pinning.pin(instance, [worker]) == pinning.Pinning(repinned=1)
        assert [os.sched_getaffinity(thread.id) for thread in worker.threads()] == [{cpu} for cpu in CPUS]
