import re
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.command.config import configure_without_host
from tests.plan.builders import LLAMA_1B, SITE, cards, engine, machine, plan, topology

NPUS = machine(cores=32, devices=cards("ascend", *[0] * 8))
MODEL = replace(LLAMA_1B, attention_heads=28, kv_heads=4)


@pytest.mark.parametrize(
    ("roles", "args", "fact", "shape"),
    [
        ({"unified": {"devices": "0-2"}}, {"pipeline-parallel-size": 3}, "no pipeline parallelism", (2, 1)),
        ({"unified": {"tensor_parallel": 2}}, {"pipeline-parallel": 2}, "no pipeline parallelism", (4, 1)),
        ({"prefill": {}, "decode": {}}, {"data-parallel-size": 4}, "no data parallelism", (1, 4)),
        ({"unified": {}}, {"data-parallel-size": 4, "enable-expert-parallel": True}, "no data", (4, 1)),
        ({"unified": {"tensor_parallel": 4}}, {"data-parallel-size": 32}, "no data parallelism", (4, 1)),
        ({"unified": {"tensor_parallel": 4}}, {"nnodes": 2, "node-rank": 1}, "manages one host", (4, 1)),
    ],
)
def test_the_refusal_is_true_and_its_advice_plans(roles, args, fact, shape):
    with pytest.raises(BadInputError, match=fact) as error:
        plan(NPUS, MODEL, engine={"args": args}, **roles)
    assert "`pdctl proxy" in error.value.fix
    advised = re.findall(r"`tensor_parallel: (\d+)` and `replicas: (\d+)` for (\w+)", error.value.fix)
    assert [(int(size), int(replicas), role) for size, replicas, role in advised] == [
        (*shape, r) for r in roles
    ]
    changed = {
        role: {**spec, "tensor_parallel": shape[0], "replicas": shape[1]} for role, spec in roles.items()
    }
    assert len(plan(NPUS, MODEL, **changed).instances) == len(roles) * shape[1]


def test_no_layout_is_advised_where_none_plans():
    with pytest.raises(BadInputError, match="no data parallelism") as error:
        plan(NPUS, MODEL, unified={"devices": "9", "args": {"data-parallel-size": 2}})
    assert "tensor_parallel" not in error.value.fix
    assert "asks for device 9" in error.value.fix


def test_an_export_is_refused_alike():
    wanted = topology(MODEL, decode={"args": {"data-parallel-size": 2}})
    with pytest.raises(BadInputError, match="no data parallelism") as error:
        configure_without_host(wanted, "cuda", engine(), MODEL, SITE)
    assert "`replicas: 2` for decode" in error.value.fix


@pytest.mark.parametrize(
    ("role", "replicas"),
    [
        ({"env": {"VLLM_DP_SIZE": "4"}}, 4),
        ({"args": {"data-parallel-rank": 0}}, 1),
        ({"args": {"data-parallel-external-lb": True}}, 1),
    ],
)
def test_data_parallelism_is_known_without_its_size_flag(role, replicas):
    with pytest.raises(BadInputError, match="no data parallelism") as error:
        plan(NPUS, MODEL, unified=role)
    assert f"`replicas: {replicas}`" in error.value.fix
