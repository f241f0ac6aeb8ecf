"""The data-parallel ranks behind one port are one engine."""

import os
import signal
from dataclasses import replace

import pytest

from pdctl.runtime import client, inputs
from pdctl.topology.load import load_topology
from tests.deployment import Traffic, is_gone

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(len(CPUS) < 2, reason="two ranks need two CPUs")]


def test_each_rank_is_pinned_and_the_death_of_one_replaces_all(deploy, monkeypatch):
    plan = inputs.Inputs.plan

    def with_two_ranks(self):
        (one,) = (made := plan(self)).instances
        two = replace(
            one,
            data_parallel=2,
            rank_cpus=tuple((cpu,) for cpu in CPUS),
            rank_nodes=one.rank_nodes * 2,
            argv=(*one.argv, "--data-parallel-size", "2"),
            env={**one.env, "VLLM_CPU_OMP_THREADS_BIND": "|".join(map(str, CPUS))},
        )
        return replace(made, instances=(two,))

    monkeypatch.setattr(inputs.Inputs, "plan", with_two_ranks)
    lone = deploy({"prefill": None, "decode": None, "unified": {"cpus": CPUS, "kv_cache": "4MiB"}})
    monkeypatch.setenv("PDCTL_HOME", str(lone.home))
    with client.deployed(load_topology(str(lone.file))) as status:
        assert status.transfer.connector == "none"
        with Traffic(lone, ["a b c", "d e f"], 8):
            pass
        assert all(rank.steps for rank in lone.metrics("unified-0").by_rank)
        tree = lone.process("unified-0").children(recursive=True)
        workers = [lone.process("unified-0", f"EngineCore_DP{rank}").children()[0] for rank in (0, 1)]
        assert [worker.cpu_affinity() for worker in workers] == [[cpu] for cpu in CPUS]
        assert (status.instances[0].idle_cpus, status.instances[0].repinned_threads) == ([], 0)
        workers[1].send_signal(signal.SIGKILL)
        lone.wait_for_restart("unified-0", 1)
        assert "Worker_DP1 died" in lone.instance("unified-0")["last_error"]
        assert all(map(is_gone, tree))
