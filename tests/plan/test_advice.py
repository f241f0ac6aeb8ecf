"""Follows the words of each refusal, as a user would."""

import copy
import itertools
import re

import pytest
import yaml

from pdctl.errors import BadInputError, SeveralFaultsError
from pdctl.units import GIB, MIB
from tests.plan.builders import LLAMA_70B, QWEN_8B, SMOL, cards, engine, machine, plan
from tests.plan.families import EMBEDDER, GEMMA_27B, MAMBA2, QWEN3_5_9B, SHORT_CONV

HOSTS = {
    "one core": machine(cores=1, gib=24),
    "small": machine(gib=24),
    "container": machine(gib=256, shm=400 * MIB),
    "two sockets": machine(sockets=2, gib=96, shm=96 * GIB),
    "one Arc": machine(gib=256, devices=cards("xpu", 0)),
    "two Arcs": machine(devices=cards("xpu", 0, 0)),
    "four GPUs": machine(devices=cards("cuda", 0, 0, 0, 0, gib=48)),
    "NPUs": machine(devices=cards("ascend", 0, 0, gib=64)),
}
MODELS = [SMOL, QWEN_8B, LLAMA_70B, GEMMA_27B, QWEN3_5_9B, MAMBA2, SHORT_CONV, EMBEDDER]
SETTINGS = [
    {},
    {"unified": {}},
    {"transfer": {"connector": "nixl"}},
    {"transfer": {"connector": "tmpfs"}, "using": engine(version="0.23.0")},
    {"transfer": {"connector": "tmpfs", "tmpfs": {"staging": "8MiB"}}},
    {"engine": {"args": {"max-model-len": 131072}}},
    {"engine": {"args": {"dtype": "float32"}}},
    {"prefill": {"kv_cache": "40GiB"}, "decode": {"kv_cache": "40GiB"}},
    {"prefill": {"kv_cache": "2MiB"}, "decode": {"kv_cache": "2MiB"}},
    {"prefill": {"tensor_parallel": 1}, "decode": {"tensor_parallel": 1}},
    {"prefill": {"tensor_parallel": 5}, "decode": {"tensor_parallel": 5}},
    {"prefill": {"replicas": 3}},
    {"prefill": {"replicas": 12}},
]
NOT_TRIED = re.compile(r"a model of|free some|more devices|sudo|--shm-size|`pdctl install`|not enough")
SETTING = re.compile(r"`([\w-]+):\s?([^`]*)`")


def followed(settings, advice):
    changed = {key: value if key == "using" else copy.deepcopy(value) for key, value in settings.items()}
    for key, text in SETTING.findall(advice):
        value = yaml.safe_load(text)
        if key == "unified":
            changed = {k: v for k, v in changed.items() if k not in ("prefill", "decode")} | {"unified": {}}
            if "no `transfer`" in advice:
                del changed["transfer"]
        elif key in ("oversubscribe", "platform"):
            changed[key] = value
        elif key == "connector":
            changed.setdefault("transfer", {})[key] = value
        elif key == "staging":
            changed["transfer"]["tmpfs"][key] = value
        elif key in ("kv_cache", "tensor_parallel"):
            for role in ["unified"] if "unified" in changed else ["prefill", "decode"]:
                changed.setdefault(role, {})[key] = value
        else:
            changed.setdefault("engine", {}).setdefault("args", {})[key] = value
    if "to pdctl" in advice:
        for role, key in itertools.product(("prefill", "decode"), ("replicas", "tensor_parallel")):
            changed.get(role, {}).pop(key, None)
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_any_advice_in_a_refusal_itself_plans(host):
    tried, failures = 0, []
    for model, settings in itertools.product(MODELS, SETTINGS):
        try:
            plan(HOSTS[host], model, **settings)
            continue
        except SeveralFaultsError:  # no one piece of advice can mend them all
            continue
        except BadInputError as error:
            assert error.fix, error.message
            fix = error.fix
        for advice in re.split(r", or (?!a quantized)|\. Or ", fix):
            if SETTING.search(advice) and not NOT_TRIED.search(advice):
                tried += 1
                try:
                    plan(HOSTS[host], model, **followed(settings, advice))
                except BadInputError as error:
                    failures.append(f"{model.name}, {settings}: {advice} -> {error.message}")
    assert not failures, "\n".join(failures)
    assert tried > 20


def test_where_no_role_fits_the_advice_is_another_model_or_platform():
    with pytest.raises(BadInputError) as error:
        plan(machine(gib=256, devices=cards("xpu", 0, 0)), GEMMA_27B)
    assert "unified" not in error.value.fix and "give each engine" not in error.value.fix
    assert "billion parameters" in error.value.fix and "`platform: cpu`" in error.value.fix


def test_advice_that_is_not_enough_says_what_stands_behind_it():
    with pytest.raises(BadInputError, match="can't be 5") as error:
        plan(machine(cores=2), prefill={"tensor_parallel": 5})
    assert re.search("`tensor_parallel: 3`. That is not enough.* cores for 3 ranks", error.value.fix)
