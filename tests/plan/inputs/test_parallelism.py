import pytest

from pdctl.errors import BadInputError
from tests.plan.builders import cards, machine, plan

NPUS = machine(cores=32, devices=cards("ascend", *[0] * 8))


@pytest.mark.parametrize(
    ("args", "fact"),
    [
        ({"pipeline-parallel-size": 3}, "no pipeline parallelism"),
        ({"pipeline-parallel": 2}, "no pipeline parallelism"),
        ({"nnodes": 2}, "manages one host"),
        ({"data-parallel-rank": 0}, "behind one port"),
        ({"data-parallel-external-lb": True}, "behind one port"),
    ],
)
def test_a_kind_that_is_not_planned_is_refused_with_the_nearest(args, fact):
    with pytest.raises(BadInputError, match=fact) as error:
        plan(NPUS, engine={"args": args})
    assert "`tensor_parallel`" in error.value.fix and "`pdctl proxy" in error.value.fix
