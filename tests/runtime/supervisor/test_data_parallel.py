"""The data-parallel ranks behind one port are one engine."""

import os

import pytest

from tests.deployment import Traffic, is_gone
from tests.standin.environment import make_model

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(len(CPUS) < 2, reason="two ranks need two CPUs")]

TWO_RANKS = {
    "oversubscribe": True,
    "prefill": {"cpus": CPUS, "data_parallel": 2},
    "decode": {"cpus": CPUS, "data_parallel": 2},
}
EXPERTS = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4, "num_experts_per_tok": 2}


def workers_of(pair, name):
    return [pair.process(name, f"EngineCore_DP{rank}").children()[0] for rank in (0, 1)]


@pytest.mark.parametrize(
    ("connector", "config"), [("tmpfs", {}), ("nixl", EXPERTS)], ids=["dense", "experts"]
)
def test_each_rank_is_pinned_and_the_death_of_one_replaces_all(deploy, tmp_path, connector, config):
    model = make_model(tmp_path / "model", **config)
    more = {"transfer": {"connector": connector}, "supervisor": {"spare": connector == "tmpfs"}}
    pair = deploy({**TWO_RANKS, "model": model, **more}).up()
    for each in pair.status()["instances"]:
        assert [worker.cpu_affinity() for worker in workers_of(pair, each["name"])] == [[cpu] for cpu in CPUS]
        assert each["idle_cpus"] == []
    tree = pair.process("prefill-0").children(recursive=True)
    with Traffic(pair, ["a b c", "d e f"], 8):
        workers_of(pair, "prefill-0")[1].kill()
        pair.wait_for_restart("prefill-0", 1)
    assert "Worker_DP1 died" in pair.instance("prefill-0")["last_error"]
    assert all(map(is_gone, tree)) and pair.instance("decode-0")["restarts"] == 0
    if connector == "tmpfs":
        assert len(list(pair.kv_dir.glob("*.pool"))) == 2
        assert " spare" not in pair.pdctl("logs").stdout


def test_wrong_kv_on_one_rank_fails_the_start(deploy, faults):
    (faults / "decode_dp1.corrupt").touch()
    result = deploy(TWO_RANKS).try_up()
    assert result.returncode == 1 and "wrong answer" in result.stderr
