import pytest

from pdctl.errors import BadInputError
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
        ({"env": {"VLLM_KV_CACHE_LAYOUT": "NHD"}}, "under `engine.env`"),
        ({"env": {"PYTHONHASHSEED": "0"}}, "hash blocks differently"),
        ({"env": {"VLLM_USE_RUST_FRONTEND": "1"}}, "Python front end"),
        ({"args": {"api-server-count": 4}}, "`replicas`"),
        ({"args": {"allowed-origins": '["*"]'}}, "`proxy.allowed_origins`"),
        ({"env": {"LD_LIBRARY_PATH": "/opt/lib:$LD_LIBRARY_PATH"}}, "write the value out"),
        ({"env": {"VLLM_NIXL_SIDE_CHANNEL_HOST": "192.0.2.3"}}, "an address of this host"),
        ({"env": {"VLLM_HOST_IP": "192.0.2.3"}}, "an address of this host"),
        ({"env": {"VLLM_NIXL_ABORT_REQUEST_TIMEOUT": "600"}}, "`transfer.lease_seconds`"),
    ],
)
def test_a_questionable_setting_is_planned_with_a_warning(decode, words):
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


@pytest.mark.parametrize(
    "args",
    [
        {"load-format": "dummy"},
        {"calculate-kv-scales": True},
        {"hf-config-path": "/other"},
        {"code-revision": "v2"},
        {"default-chat-template-kwargs": {"enable_thinking": False}},
        {"mm-processor-kwargs.max_pixels": 1000},
    ],
)
def test_what_gives_the_roles_different_kv_is_refused(args):
    with pytest.raises(BadInputError, match=next(iter(args)).partition(".")[0]):
        warnings(decode={"args": args})


def test_the_plans_own_address_gets_none():
    assert "address" not in warnings(decode={"env": {"VLLM_HOST_IP": "localhost"}})


@pytest.mark.parametrize(("selector", "warned"), [("level_zero:1", True), ("level_zero:*", False)])
def test_intels_selector_is_warned_of_where_it_numbers_cards(selector, warned):
    made = plan(machine(devices=cards("xpu", 0, 0)), decode={"env": {"ONEAPI_DEVICE_SELECTOR": selector}})
    assert any("ONEAPI_DEVICE_SELECTOR" in warning for warning in made.warnings) == warned
