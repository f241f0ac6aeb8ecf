import pytest

from pdctl.plan.planner import make_plan
from pdctl.topology.load import load_topology
from tests.plan.builders import LLAMA_1B, SITE, cards, engine, machine, plan

UNIFIED = ["prefill=null", "decode=null"]


@pytest.mark.parametrize(
    ("overrides", "active"),
    [
        ([], 256),
        (["decode.args.max-num-seqs=8"], 8),
        (["engine.args.max-num-seqs=8"], 8),
        (["prefill.args.max-num-seqs=8"], 256),
        (["decode.args.max-num-seqs=512"], 256),
        (["decode.args.max-num-seqs=8", "proxy.max_active=256"], 256),
        ([*UNIFIED, "unified.tensor_parallel=1"], 128),
        ([*UNIFIED, "unified.tensor_parallel=2"], 256),
        ([*UNIFIED, "unified.tensor_parallel=1", "unified.args.performance-mode=throughput"], 256),
        ([*UNIFIED, "unified.args.max-num-seqs=8"], 8),
    ],
)
def test_no_more_requests_are_handed_over_than_an_engine_runs(overrides, active):
    made = make_plan(load_topology(None, "org/model", overrides), machine(nodes=2), engine(), LLAMA_1B, SITE)
    assert made.proxy.settings.max_active == active


def test_a_unified_engine_on_a_device_runs_more_than_one_on_cpus():
    made = plan(machine(devices=cards("cuda", 0)), using=engine("cuda"), unified={})
    assert made.proxy.settings.max_active == 256


def test_only_prefill_has_its_kernel_cache_bounded():
    capacities = [each.env.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY") for each in plan(machine()).instances]
    assert capacities == ["128", None]
