import pytest

from pdctl.bench.metrics.slo import parse_targets
from pdctl.errors import BadInputError


@pytest.mark.parametrize("text", ["ttft", "ttft:0", "ttft:-1", "ttft:nan", "ttft:1e16", "ttft:1,5", "x:1"])
def test_bad_targets(text):
    with pytest.raises(BadInputError, match="is not a target"):
        parse_targets([text])
