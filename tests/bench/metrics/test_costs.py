from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import measure_costs
from tests.proxy.mock_engine import MODEL, timed_engine


def test_costs_are_probed_through_a_passing_failure():
    with timed_engine(gap=0.002, prefill_per_token=1e-5, faults={1: 500}) as engine:
        costs = measure_costs(BenchServer(engine.url, MODEL), BenchRequest(1000, 50))
    assert costs.prefill_per_token > 0.8e-5
    assert costs.batch >= 4
