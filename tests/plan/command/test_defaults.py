import pytest

from pdctl.plan.command.proxy import proxy_settings
from pdctl.topology.load import load_topology
from tests.plan.builders import machine, plan


@pytest.mark.parametrize(
    ("overrides", "active"),
    [
        ([], 256),
        (["decode.args.max-num-seqs=8"], 8),
        (["engine.args.max-num-seqs=8"], 8),
        (["prefill.args.max-num-seqs=8"], 256),
        (["decode.args.max-num-seqs=512"], 256),
        (["decode.args.max-num-seqs=8", "proxy.max_active=256"], 256),
    ],
)
def test_no_more_requests_are_handed_over_than_decode_runs(overrides, active):
    assert proxy_settings(load_topology(None, "org/model", overrides)).max_active == active


@pytest.mark.parametrize(
    ("setting", "cpu_ranks", "active"),
    [("replicas=1", 0, 256), ("replicas=1", 1, 128), ("replicas=1", 2, 256), ("args.max-num-seqs=8", 1, 8)],
)
def test_a_unified_engine_gets_no_more_than_it_runs(setting, cpu_ranks, active):
    topology = load_topology(None, "org/model", ["prefill=null", "decode=null", f"unified.{setting}"])
    assert proxy_settings(topology, cpu_ranks).max_active == active


def test_only_prefill_has_its_kernel_cache_bounded():
    capacities = [each.env.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY") for each in plan(machine()).instances]
    assert capacities == ["128", None]
