from dataclasses import replace

import pytest

from pdctl.engine.model import Reference, Version
from pdctl.engine.model_config import model_from_config
from tests.engine.test_model_config import LLAMA_8B
from tests.plan.builders import SITE, SMOL, engine, kv_config, machine, plan

HOST = machine(cores=32)
MODEL = replace(SMOL, version=Version("a" * 40))
LONG_ROPE = {"rope_type": "longrope", "long_factor": [2]}


def fingerprint(host=HOST, model=MODEL, args=None, **settings):
    made = plan(host, model, engine={"args": args or {}}, **settings)
    (only,) = {each.fingerprint for each in made.instances}
    return only


@pytest.mark.parametrize(
    "change",
    [
        {"model": replace(MODEL, version=Version("b" * 40))},
        {"args": {"hf-overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}}},
        {"args": {"hf-over": '{"rope_theta": 500000}'}},
        {"args": {"dtype": "float32"}},
        {"decode": {"args": {"model-impl": "transformers"}}},
        {"host": replace(HOST, flags=HOST.flags | {"amx_tile"})},
        {"using": engine(version="0.33.0")},
        {"using": engine(packages={"nixl": "1.5.0", "vllm": "0.32.0+other"})},
        {"transfer": {"connector": "nixl"}},
        {"prefill": {"tensor_parallel": 3}, "decode": {"tensor_parallel": 3}},
        {"site": replace(SITE, adapter_epoch="1")},
    ],
)
def test_it_follows_all_that_decides_the_kv(change):
    assert fingerprint(**change) != fingerprint()


@pytest.mark.parametrize(
    "change",
    [
        {"model": replace(MODEL, path="/downloaded")},
        {"decode": {"replicas": 3, "kv_cache": "1GiB"}, "proxy": {"port": 9000}},
        {"site": replace(SITE, busy_ports=frozenset({8100}))},
        {"args": {"max-num-seqs": 3, "max-num-batched-tokens": 256, "max-model-len": 1024}},
        {"args": {"enable-lora": True, "lora-modules": ["a=/a"]}},
    ],
)
def test_it_follows_nothing_else(change):
    assert fingerprint(**change) == fingerprint()


@pytest.mark.parametrize("flag", ["hf-config-path", "tokenizer", "chat-template", "speculative-config"])
def test_it_follows_the_files_that_settings_name(flag):
    def of(stamp):
        model = replace(MODEL, references={Reference(flag, "/files"): Version(local_stamp=stamp)})
        return fingerprint(model=model, args={flag: {"model": "/files"} if "spec" in flag else "/files"})

    assert of("1") == of("1") != of("2")


@pytest.mark.parametrize(
    ("config", "args"), [({"rope_scaling": LONG_ROPE}, {}), ({}, {"hf-overrides.rope_parameters": LONG_ROPE})]
)
def test_it_follows_the_context_where_the_rope_does(config, args):
    model = model_from_config("m", LLAMA_8B | config | {"max_position_embeddings": 8192})
    short, long = (fingerprint(model=model, args={**args, "max-model-len": n}) for n in (4096, 8192))
    assert short != long


def test_the_tmpfs_connector_and_people_are_told():
    for each in plan(HOST, MODEL).instances:
        assert kv_config(each)["kv_connector_extra_config"]["kv_identity"] == each.fingerprint
        assert each.checkpoint == "smol@aaaaaaaaaaaa"
