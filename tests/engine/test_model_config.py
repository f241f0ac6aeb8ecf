import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.engine.model_config import guess_model, model_from_config
from pdctl.errors import BadInputError

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
GPT2 = {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
MIXTRAL = LLAMA_8B | {"vocab_size": 32000, "num_local_experts": 8}


@pytest.mark.parametrize(("config", "published"), [(LLAMA_8B, 8.03e9), (GPT2, 124e6), (MIXTRAL, 46.7e9)])
def test_parameters_are_estimated_closely(config, published):
    assert model_from_config("m", config).parameters == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize(
    ("extra", "field", "expected"),
    [
        ({"head_dim": None}, "head_size", 128),
        ({"vision_config": None}, "is_multimodal", False),
        ({"vision_config": {"depth": 2}}, "is_multimodal", True),
        ({"audio_token_index": 7}, "is_multimodal", True),
        ({"head_dim": 256}, "head_size", 256),
        ({"multi_query": True}, "kv_heads", 1),
        ({"sliding_window": 4096}, "sliding_window", 4096),
        ({"sliding_window": 4096, "use_sliding_window": False}, "sliding_window", None),
        ({"sliding_window": 4096, "layer_types": ["full_attention"]}, "sliding_window", None),
        ({"attention_chunk_size": 8192}, "sliding_window", 8192),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, "latent_size", 576),
        ({"layer_types": ["linear_attention", "full_attention"]}, "has_state_layers", True),
        ({"mamba_d_state": 16}, "has_state_layers", True),
        ({"text_config": {"num_hidden_layers": 7}}, "layers", 7),
        ({"quantization_config": {"bits": 4}}, "quantized_bytes", pytest.approx(5.7e9, rel=0.03)),
    ],
)
def test_variants(extra, field, expected):
    assert getattr(model_from_config("m", LLAMA_8B | extra), field) == expected


GEMMA_3_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
LLAVA_7B = {"model_type": "llama", "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("nested", "shape"), [(GEMMA_3_4B, (34, 8, 4, 256, 131072)), (LLAVA_7B, (32, 32, 32, 128, 4096))]
)
def test_a_nested_config_may_leave_its_defaults_out(nested, shape):
    model = model_from_config("m", {"text_config": nested})
    assert (
        model.layers,
        model.attention_heads,
        model.kv_heads,
        model.head_size,
        model.max_positions,
    ) == shape


@pytest.mark.parametrize(
    "config", [{"depths": [3, 4]}, LLAMA_8B | {"architectures": ["BertForQuestionAnswering"]}]
)
def test_what_vllm_has_no_use_for_is_refused(config):
    with pytest.raises(BadInputError):
        model_from_config("m", config)


KEYS = [*LLAMA_8B, "text_config", "layer_types", "quantization_config", "head_dim", "dtype"]
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers())


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_config_gives_a_usable_model_or_a_clear_error(damage):
    try:
        model = model_from_config("m", LLAMA_8B | damage)
    except BadInputError:
        return
    assert model.kv_bytes_per_token(2) > 0
    assert model.weight_bytes(2) > 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("a/Llama-3.1-70B", 70e9),
        ("a/M-8x7B-v0.1", 56e9),
        ("a/Q2.5-0.5B", 5e8),
        ("a/S2-135M", 135e6),
        ("x", 8e9),
    ],
)
def test_a_guess_takes_the_size_from_the_name(name, parameters):
    assert guess_model(name).parameters == parameters


def test_a_gate_is_known_by_its_activation():
    config = {key: value for key, value in LLAMA_8B.items() if key != "rms_norm_eps"} | {"hidden_act": "silu"}
    assert model_from_config("m", config).parameters == pytest.approx(8.03e9, rel=0.01)
