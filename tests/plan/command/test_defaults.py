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


def test_only_prefill_has_its_kernel_cache_bounded():
    capacities = [each.env.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY") for each in plan(machine()).instances]
    assert capacities == ["128", None]
