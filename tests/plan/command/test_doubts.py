import pytest

from tests.plan.builders import LLAMA_1B, cards, machine, plan

GPUS = machine(devices=cards("cuda", 0, 0))
EAGLE = {"method": "eagle", "model": "draft", "num_speculative_tokens": 3}


def warnings(**settings):
    return " | ".join(plan(GPUS, LLAMA_1B, **settings).warnings)


@pytest.mark.parametrize(
    ("decode", "words"),
    [
        ({"args": {"speculative-config": EAGLE}}, "KV layers may differ"),
        ({"args": {"speculative-config": '{"method": "mtp"}'}}, "KV layers may differ"),
        ({"args": {"speculative-config.method": "mtp"}}, "KV layers may differ"),
        ({"args": {"spec-method": "mtp"}}, "KV layers may differ"),
        ({"args": {"attention-config.backend": "FLASHINFER"}}, "differ in `attention-config`"),
        ({"args": {"default-chat-template-kwargs": {"enable_thinking": False}}}, "different tokens"),
        ({"env": {"VLLM_KV_CACHE_LAYOUT": "NHD"}}, "under `engine.env`"),
        ({"env": {"PYTHONHASHSEED": "0"}}, "hash blocks differently"),
        ({"args": {"load-format": "dummy"}}, "noise"),
        ({"args": {"api-server-count": 4}}, "`replicas`"),
        ({"args": {"allowed-origins": '["*"]'}}, "`proxy.allowed_origins`"),
        ({"env": {"LD_LIBRARY_PATH": "/opt/lib:$LD_LIBRARY_PATH"}}, "write the value out"),
    ],
)
def test_a_doubtful_setting_is_planned_with_a_warning(decode, words):
    assert words in warnings(decode=decode)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({"speculative-config": {**EAGLE, "num_speculative_tokens": 1}}, {"speculative-config": EAGLE}),
        ({}, {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}}),
        ({"attention-config": {"backend": "A"}}, {"attention-config.backend": "A"}),
        ({"enable-prefix-caching": False, "enforce-eager": True}, {"decode-context-parallel-size": 1}),
    ],
)
def test_differences_that_leave_the_kv_alone_get_none(prefill, decode):
    assert "differ" not in warnings(prefill={"args": prefill}, decode={"args": decode})
