import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.errors import BadInputError
from tests.plan.builders import cards, machine, plan
from tests.plan.families import GEMMA_27B, GPT_OSS, MAMBA2, QWEN3_5_9B, SHORT_CONV, WINDOW, family

SLIDING, FULL = "sliding_attention", "full_attention"


def other(**keys):
    return family("OtherForCausalLM", **keys)


@pytest.mark.parametrize(
    ("model", "attention", "state"),
    [
        (WINDOW, {4096: 32}, None),
        (GEMMA_27B, {None: 10, 1024: 52}, None),
        (GPT_OSS, {None: 16, 128: 16}, None),
        (other(sliding_window=512), {None: 32}, None),
        (other(attention_chunk_size=8192, layer_types=["chunked_attention", FULL] * 16), {None: 32}, None),
        (
            other(sliding_window=512, layer_types=[SLIDING, FULL] * 16, num_kv_shared_layers=12),
            {None: 10, 512: 10},
            None,
        ),
        (MAMBA2, {None: 4}, ("Mamba2", 28)),
        (QWEN3_5_9B, {None: 8}, ("gated delta net", 24)),
        (SHORT_CONV, {None: 6}, ("short convolution", 26)),
        (other(hybrid_override_pattern="M-M*ME", ssm_state_size=128, n_groups=8), {None: 1}, ("Mamba2", 3)),
        (other(mamba_d_state=16, attn_layer_period=8), {None: 4}, ("Mamba", 28)),
        (other(model_type="falcon_h1", mamba_d_state=256, mamba_n_heads=24), {None: 32}, ("Mamba2", 32)),
        (other(model_type="mamba2", state_size=128, n_groups=8), {}, ("Mamba2", 32)),
    ],
)
def test_each_kind_of_layer_is_counted(model, attention, state):
    assert {kind.window: kind.layers for kind in model.attention_layers} == attention
    assert (model.state and (model.state.kind, model.state.layers)) == state


def test_layers_with_full_attention_may_have_other_heads():
    heads = {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    model = other(sliding_window=512, layer_types=[SLIDING, FULL] * 16, **heads)
    assert [(kind.kv_heads, kind.head_size) for kind in model.attention_layers] == [(2, 512), (4, 128)]


def test_sparse_attention_also_keeps_its_indexers_keys():
    model = other(kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128, index_topk=2048)
    assert model.kv_bytes_per_token(2) == 32 * (2 * 576 + 132)


KEYS = [
    *("layer_types", "sliding_window", "sliding_window_pattern", "num_kv_shared_layers", "conv_L_cache"),
    *("mamba_d_state", "n_groups", "hybrid_override_pattern", "linear_key_head_dim", "linear_attn_config"),
    *("full_attn_idxs", "per_layer_config", "vision_config", "num_experts", "kv_lora_rank", "model_type"),
]
WORDS = st.sampled_from([SLIDING, FULL, "mamba", "mlp", "hybrid", "mistral", "M*", ""])
VALUES = st.none() | st.integers(-1, 5000) | WORDS | st.lists(WORDS) | st.dictionaries(WORDS, WORDS)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5), st.booleans())
def test_any_layers_give_a_plan_or_a_refusal_with_a_fix(keys, on_cpu):
    host = machine(devices=() if on_cpu else cards("cuda", 0, 0))
    try:
        assert plan(host, other(**keys)).max_model_len > 0
    except BadInputError as error:
        assert error.fix
