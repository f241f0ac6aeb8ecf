"""Which changes `reload` refuses."""

import pytest

from pdctl.errors import BadInputError
from pdctl.runtime.supervisor import diff
from tests.plan.builders import machine, plan, topology


def reload(old, new):
    diff.check_topologies(topology(engine={"args": old}), topology(engine={"args": new}))
    diff.check_plans(plan(machine(), engine={"args": old}), plan(machine(), engine={"args": new}))


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"hf-overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}}, "hf-overrides"),
        ({"hf-overrides.rope_theta": 500000}, "hf-overrides"),
        ({"hf-over": '{"rope_theta": 500000}'}, "hf-overrides"),
        ({"hf-config-path": "/other"}, "hf-config-path"),
        ({"model-impl": "transformers"}, "model-impl"),
        ({"quantiz": "fp8"}, "quantization"),
        ({"max-model-len": 512}, "max-model-len"),
    ],
)
def test_a_change_to_the_kv_is_refused_however_it_is_written(args, name):
    with pytest.raises(BadInputError, match=f"`{name}` can't change under load"):
        reload({}, args)


def test_another_spelling_of_the_same_value_is_no_change():
    reload({"dtype": "half", "max-model-len": "4K"}, {"dtype": "float16", "max-model-len": 4096})
    with pytest.raises(BadInputError, match="dtype"):
        reload({"dtype": "half"}, {"dtype": "float32"})
