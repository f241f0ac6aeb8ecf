import json

import pytest

from pdctl.errors import BadInputError
from tests.plan.builders import LLAMA_1B, cards, flag, machine, plan

HOST = machine()


def test_the_topologys_flags_reach_argv_as_they_are():
    args = {"dtype": "float", "max-model-len": "4K", "served-model-name": ["a b", "c"], "revision": "-x; y"}
    made = plan(HOST, engine={"args": args})
    assert (made.dtype, made.max_model_len, made.served_model) == ("float32", 4096, "a b")
    argv = made.instances[0].argv
    assert argv[argv.index("--served-model-name") + 1 :][:2] == ("a b", "c")
    assert "--revision=-x; y" in argv


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"engine": {"args": {"port": 1}}}, "proxy.port"),
        ({"engine": {"args": {"kv-cache-memory": "2G"}}, "decode": {"kv_cache": "1GiB"}}, "kv_cache"),
        ({"decode": {"args": {"distributed-executor-backend": "ray"}}}, "pdctl proxy"),
        ({"prefill": {"replicas": 2, "args": {"port": 8100}}}, "proxy.port"),
        (
            {"prefill": {"args": {"max-model-len": 64}}, "decode": {"args": {"max-model-len": 65}}},
            "engine.args",
        ),
        ({"decode": {"args": {"hf-overrides.rope_theta": 5}}}, "engine.args"),
        ({"engine": {"args": {"device": "cuda"}}}, "platform"),
        ({"decode": {"args": {"kv-transfer-config.kv_role": "x"}}}, "transfer.connector"),
        ({"decode": {"tensor_parallel": 1, "args": {"tensor-parallel-size": 3}}}, "tensor_parallel"),
        ({"decode": {"args": {"dtype": "float32"}}}, "engine.args"),
        ({"engine": {"args": {"dtype": "int3"}}}, "bfloat16"),
        ({"engine": {"args": {"max-model-len": "long"}}}, "4k"),
        ({"decode": {"kv_cache": "1GiB", "env": {"VLLM_CPU_KVCACHE_SPACE": "4"}}}, "kv_cache"),
        ({"transfer": {"connector": "mooncake"}}, "auto"),
    ],
)
def test_settings_that_would_defeat_the_plan_are_refused(settings, fix):
    with pytest.raises(BadInputError) as error:
        plan(HOST, **settings)
    assert fix in error.value.fix


@pytest.mark.parametrize(
    "prefill",
    [
        {"args": {"port": 8100, "host": "localhost", "model": "smol", "device": "cpu"}},
        {"args": {"tensor-parallel-size": 1, "distributed-executor-backend": "uni"}},
        {"args": {"dtype": "bfloat16", "block-size": "128", "max-model-len": "8K"}},
        {"env": {"CUDA_VISIBLE_DEVICES": "", "VLLM_NIXL_SIDE_CHANNEL_PORT": "5600"}},
        {"env": {"VLLM_CPU_OMP_THREADS_BIND": "0-2"}},
    ],
)
def test_a_setting_that_agrees_with_the_plan_changes_nothing(prefill):
    nixl = {"connector": "nixl"}
    made = plan(HOST, prefill=prefill, transfer=nixl)
    assert (made.instances, made.warnings) == (plan(HOST, transfer=nixl).instances, ())


def test_flags_that_ask_for_nothing_new_are_passed_on():
    args = {"distributed-executor-backend": "mp", "pipeline-parallel-size": 1}
    instance = plan(HOST, engine={"args": args}).instances[0]
    assert [flag(instance, name) for name in args] == ["mp", "1"]


def test_two_spellings_of_one_value_match():
    prefill = {"dtype": "half", "max-model-len": "4K", "kv-cache-dtype": "auto", "hf-overrides": '{"a": 1}'}
    decode = {"dtype": "float16", "max-model-len": 4096, "enable-lora": False, "hf-overrides": {"a": 1}}
    made = plan(HOST, prefill={"args": prefill}, decode={"args": decode})
    assert (made.dtype, made.max_model_len) == ("float16", 4096)


def test_a_scripts_sizes_devices_and_transports_are_applied():
    made = plan(
        machine(cores=32, devices=cards("cuda", 0, 0, 0, 0)),
        LLAMA_1B,
        engine={"args": {"tensor-parallel-size": 2, "max-model-len": 512}, "env": {"UCX_TLS": "all"}},
        prefill={"env": {"CUDA_VISIBLE_DEVICES": "2,3"}, "args": {"kv-cache-memory-bytes": "2G"}},
        decode={
            "env": {"CUDA_VISIBLE_DEVICES": "0"},
            "args": {"tensor-parallel-size": 1, "kv-cache-memory": "1g"},
        },
    )
    assert [(i.devices, i.tensor_parallel, i.kv_cache_bytes, i.env["UCX_TLS"]) for i in made.instances] == [
        ((2, 3), 2, 2 * 2**30, "all"),
        ((0,), 1, 10**9, "all"),
    ]
    on_cpu = plan(HOST, engine={"env": {"VLLM_CPU_KVCACHE_SPACE": "4"}}).instances[0]
    assert (on_cpu.kv_cache_bytes, on_cpu.env.get("VLLM_CPU_KVCACHE_SPACE")) == (4 * 2**30, None)


@pytest.mark.parametrize("args", [{"additional-config": '{"a": 1}'}, {"additional-config.a": 1}])
def test_a_json_flag_keeps_pdctls_keys_however_it_is_written(args):
    instance = plan(machine(devices=cards("ascend", 0, 0)), engine={"args": args}).instances[0]
    assert json.loads(flag(instance, "additional-config")) == {"enable_cpu_binding": False, "a": 1}
    assert "--additional-config.a" not in instance.argv


def test_a_thread_count_other_than_the_teams_is_left_out_with_a_warning():
    made = plan(HOST, prefill={"env": {"OMP_NUM_THREADS": "32"}}, decode={"env": {"OMP_NUM_THREADS": "4"}})
    assert [i.env.get("OMP_NUM_THREADS") for i in made.instances] == [None, "4"]
    (warning,) = made.warnings
    assert "each prefill rank has 4 threads" in warning


def test_each_engine_publishes_kv_events_on_a_port_of_its_own():
    made = plan(HOST, engine={"args": {"kv-events-config": '{"enable_kv_cache_events": true}'}})
    assert [i.side_ports for i in made.instances] == [(5557,), (5558,)]
    assert json.loads(flag(made.instances[1], "kv-events-config"))["endpoint"] == "tcp://*:5558"


def test_expandable_segments_are_refused_only_with_a_connector():
    gpus, env = machine(devices=cards("cuda", 0, 0)), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with pytest.raises(BadInputError, match="no KV connector with expandable_segments"):
        plan(gpus, engine={"env": env})
    assert env.items() <= plan(gpus, unified={"env": env}).instances[0].env.items()
