import pytest

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer, BodyMaker
from tests.proxy.mock_engine import MODEL


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_the_users_prompts_are_salted_unless_they_may_hit_the_cache(prefix_cache):
    maker, request = (
        BodyMaker(BenchServer("", MODEL), prefix_cache=prefix_cache),
        BenchRequest(1, 1, text="hi"),
    )
    assert (maker.body(request) == maker.body(request)) == prefix_cache
