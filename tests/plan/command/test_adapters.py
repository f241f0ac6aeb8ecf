from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.command.adapters import can_become
from tests.plan.builders import QWEN_8B, cards, engine, flag, machine, plan

UPDATES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def planned(adapters, host=None, version="0.32.0", env=None, **args):
    args = {name.replace("_", "-"): value for name, value in args.items()}
    args |= {"enable-lora": True, "lora-modules": [f"a{n}=/a{n}" for n in range(adapters)]}
    return plan(host or machine(), using=engine(version=version), engine={"args": args, "env": env or {}})


@pytest.mark.parametrize(
    ("adapters", "args", "slots"),
    [(0, {}, 8), (1, {}, 8), (7, {}, 8), (8, {}, 16), (1, {"max_loras": 2}, 2), (1, {"max_cpu_loras": 4}, 4)],
)
def test_the_last_slot_stays_empty_where_the_base_model_would_get_it(adapters, args, slots):
    for instance in planned(adapters, **args).instances:
        assert (flag(instance, "max-loras"), instance.adapter_limit) == (str(slots), slots - 1)


@pytest.mark.parametrize(
    "args",
    [
        {"max_loras": 1},
        {"max_loras": 2},
        {"max_cpu_loras": 2},
        {"max_loras": 3, "default_mm_loras": {"x": "/x"}},
    ],
)
def test_slots_that_the_adapters_would_fill_are_refused(args):
    with pytest.raises(BadInputError, match="would fill"):
        planned(2, **args)


@pytest.mark.parametrize("where", [{"version": "0.33.0"}, {"host": machine(devices=cards("cuda", 0, 0))}])
def test_other_kernels_need_no_spare_slot(where):
    instance = planned(2, **where, env={UPDATES: "1"}).instances[0]
    assert (flag(instance, "max-loras"), instance.adapter_limit, instance.env[UPDATES]) == (None, None, "1")


def test_an_engine_without_a_supervisor_can_load_no_more():
    assert UPDATES not in planned(1, env={UPDATES: "1"}).instances[0].env


def test_a_reload_can_add_adapters_without_a_restart():
    running = planned(1).instances[0]
    assert can_become(running, planned(7).instances[0])
    assert not can_become(running, planned(8).instances[0])
    assert not can_become(running, replace(running, fingerprint="other"))


def test_the_slots_take_memory_from_the_cache():
    def cache(**args):
        return (
            plan(machine(devices=cards("cuda", 0, 0)), QWEN_8B, engine={"args": args})
            .instances[0]
            .kv_cache_bytes
        )

    # An adapter of rank 16 for all of this model's matrices has 43.6 million parameters.
    taken = cache() - cache(**{"enable-lora": True, "max-loras": 16})
    assert taken == pytest.approx(16 * 2 * 43.6e6, rel=0.2)
