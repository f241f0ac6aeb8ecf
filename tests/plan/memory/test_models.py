"""What each part of a model takes."""

from dataclasses import replace

import pytest

from pdctl.plan.inputs.speculation import draft_of
from pdctl.units import GIB, MIB
from tests.plan.builders import LLAMA_1B, QWEN_8B, SMOL, cards, engine, flag, machine, plan, topology
from tests.plan.families import GEMMA_27B, QWEN3_5_9B, family
from tests.real.capacity import planned_tokens

XEON = machine(sockets=2, cores=16, gib=256, shm=256 * GIB)
CARD, CARDS = machine(devices=cards("cuda", 0)), machine(devices=cards("cuda", 0, 0))


def cache_on_card(model=QWEN_8B, **args):
    return plan(CARD, model, unified={"args": args}).instances[0].kv_cache_bytes


def test_windows_stay_window_sized():
    made = plan(XEON, GEMMA_27B)
    two_in_full_layers = 2 * 131072 * 10 * 8192
    assert made.max_model_len == 131072
    assert all(two_in_full_layers < i.kv_cache_bytes < 1.3 * two_in_full_layers for i in made.instances)


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": {"args": {"disable-hybrid-kv-cache-manager": True}}},
        {"transfer": {"connector": {"kv_connector": "Unknown", "kv_role": "kv_both"}}},
        {"using": engine(version="0.23.0")},
    ],
)
def test_windows_count_in_full_where_vllm_may_keep_all(settings):
    assert plan(XEON, GEMMA_27B, **settings).instances[1].kv_cache_bytes > 2 * 131072 * 62 * 8192


def test_a_hybrid_pays_for_its_attention_layers_only():
    made = plan(CARDS, QWEN3_5_9B, engine={"args": {"max-model-len": 65536}})
    assert (made.max_model_len, made.block_size) == (65536, 528)
    assert planned_tokens(made.choices, "decode") > 65536


def test_a_draft_model_takes_room_for_its_weights_and_its_kv():
    model = replace(QWEN_8B, drafts=(LLAMA_1B,))
    drafting = {"speculative-config": {"model": LLAMA_1B.name, "num_speculative_tokens": 3}}
    assert cache_on_card() - cache_on_card(model, **drafting) >= 2 * GIB
    roles = [{"kv_cache": "1GiB", "args": args} for args in ({}, drafting)]
    plain, drafted = (planned_tokens(plan(CARD, model, unified=role).choices, "unified") for role in roles)
    assert drafted / plain == pytest.approx(144 / (144 + 32), rel=0.01)


@pytest.mark.parametrize(
    ("args", "names"),
    [
        ({"speculative-config": {"model": "a/b"}}, ["a/b"]),
        ({"speculative-config": '{"model": "a/b"}'}, ["a/b"]),
        ({"speculative-config.model": "a/b"}, ["a/b"]),
        ({"spec-model": "a/b"}, ["a/b"]),
        ({"speculative-config": {"model": "ngram"}}, []),
        ({"speculative-config": {"method": "mtp"}}, []),
    ],
)
def test_a_draft_is_found_however_it_is_named(args, names):
    draft = draft_of(topology(decode={"args": args}).settings("decode"), "smol")
    assert ([draft.name] if draft else []) == names


def test_a_draft_that_cannot_be_read_is_guessed_and_never_refused():
    args = {"speculative-config": {"model": "./draft", "num_speculative_tokens": 1}}
    made = plan(CARD, QWEN_8B, unified={"args": args, "kv_cache": "4GiB"})
    assert "./draft could not be read" in str(made.assumptions)
    assert "the draft model" in str(made.warnings)


def test_a_vision_encoder_keeps_room_for_a_steps_images():
    vision = {"hidden_size": 1152, "depth": 27, "spatial_merge_size": 2}
    model = family("OtherForConditionalGeneration", vision_config=vision)
    assert model.parameters - family("OtherForCausalLM").parameters == pytest.approx(0.43e9, rel=0.01)
    assert cache_on_card(model, **{"language-model-only": True}) - cache_on_card(model) >= GIB


def test_room_for_images_does_not_cost_a_useful_context():
    host = machine(devices=cards("cuda", 0, gib=64))
    made, text_only = (
        plan(host, GEMMA_27B, unified={"args": {"language-model-only": is_on}}) for is_on in (False, True)
    )
    assert made.max_model_len >= min(32768, text_only.max_model_len)
    assert "a step's images" in str(made.warnings) and "images" not in str(text_only.warnings)


def test_quantizing_at_load_leaves_the_embeddings_whole():
    model = replace(QWEN_8B, embedding_parameters=2 * 151936 * 4096)
    assert cache_on_card(quantization="fp8") - cache_on_card(model, quantization="fp8") >= GIB


@pytest.mark.parametrize(("size", "is_warned"), [("200MiB", True), ("400MiB", False)])
def test_a_cache_that_one_request_fills_is_warned_of(size, is_warned):
    warnings = plan(machine(), SMOL, decode={"kv_cache": size}).warnings
    assert ["fills a KV cache" in text for text in warnings] == [True] * is_warned


def test_a_share_of_the_card_does_not_limit_a_cache_of_a_given_size():
    role, args = {"kv_cache": "976MiB"}, {"gpu-memory-utilization": 0.01}
    made = plan(CARD, LLAMA_1B, oversubscribe=True, engine={"args": args}, prefill=role, decode=role)
    assert {(i.kv_cache_bytes, flag(i, "gpu-memory-utilization")) for i in made.instances} == {
        (976 * MIB, "0.01")
    }
