"""A model's shape, from its config.json or Mistral's params.json."""

import json
import re
from typing import Any

from pdctl.engine.model import Model
from pdctl.errors import BadInputError
from pdctl.text import decode

Config = dict[str, Any]

_FIX = "Choose a model that generates text, and that vLLM supports."
_NOT_GENERATIVE = re.compile(
    r"For(MaskedLM|\w+Classification|QuestionAnswering|CTC)$|(Bert|Roberta|MPNet)Model$"
)
_STATE_KEY = re.compile(r"mamba_|ssm_|linear_(attn|conv|key)|state_size|conv_L_cache|hybrid_override_pattern")
_MEDIA_KEY = re.compile(r"vision|visual|image_|img_|audio|video_|mm_|multimodal|thinker_config")
_STATE_LAYER = re.compile(r"mamba|linear|conv|recurrent")
# The language model inside a larger one may list only what differs from its type's defaults in Transformers.
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "rms_norm_eps": 1e-6,
}
_LONG_CONTEXT = {"max_position_embeddings": 131072, "sliding_window": 4096}
_NESTED_DEFAULTS: dict[str, Config] = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, **_LONG_CONTEXT, "intermediate_size": 14336, "num_key_value_heads": 8},
    "gemma3_text": {
        **_LONG_CONTEXT,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "rms_norm_eps": 1e-6,
    },
}


def parse_config(name: str, data: bytes) -> Config:
    try:
        config = json.loads(decode(data))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"the config of {name} is not JSON: {error}", "Fetch the model again.") from None
    if not isinstance(config, dict):
        raise BadInputError(f"the config of {name} is not a JSON object", "Fetch the model again.")
    return config


def model_from_config(name: str, config: Config) -> Model:
    """The sizes are estimates: the checkpoint itself gives better."""
    nested = _section(config, "text_config", "llm_config", "language_config")
    text = {**config, **_NESTED_DEFAULTS.get(str(nested.get("model_type")), {}), **nested}
    architecture = _architecture(config)
    if _NOT_GENERATIVE.search(architecture):
        raise BadInputError(f"{name} is a {architecture}, which does not generate text", _FIX)
    has_state_layers = _has_state_layers(text)
    hidden = _number(text, "hidden_size", "n_embd", "n_embed", "d_model", "dim")
    layers = _number(text, "num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "num_layers")
    heads = _number(text, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "num_heads")
    heads = heads or int(has_state_layers)
    if not (hidden and layers and heads):
        raise BadInputError(
            f"the config of {name} gives no layers, heads and width of a language model", _FIX
        )
    kv_heads = _number(text, "num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num")
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        kv_heads = 1
    kv_heads = kv_heads or heads
    head_size = _number(text, "head_dim", "kv_channels", "d_kv") or max(1, hidden // heads)
    vocab = _number(text, "vocab_size", "padded_vocab_size")
    attention = 2 * hidden * head_size * (heads + kv_heads)
    embeddings = vocab * hidden * (1 if text.get("tie_word_embeddings", True) else 2)
    parameters = embeddings + layers * (attention + _feed_forward_parameters(text, hidden))
    quantization = _section(text, "quantization_config")
    bits = _number(quantization, "bits", "w_bit") or (4 if "fp4" in str(quantization).lower() else 8)
    latent = _number(text, "kv_lora_rank")
    return Model(
        name=name,
        path=None,
        architecture=architecture,
        parameters=parameters,
        dtype=str(text.get("dtype") or text.get("torch_dtype") or "float32").removeprefix("torch."),
        layers=layers,
        attention_heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        # 2048 is what vLLM takes where the config is silent.
        max_positions=_number(text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
        or 2048,
        hidden_size=hidden,
        vocab_size=vocab,
        quantized_bytes=2 * embeddings + (parameters - embeddings) * bits // 8 if quantization else None,
        latent_size=latent + _number(text, "qk_rope_head_dim") if latent else None,
        sliding_window=_sliding_window(text),
        has_state_layers=has_state_layers,
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
        has_own_code="auto_map" in config,
        is_multimodal=bool(nested) or any(_MEDIA_KEY.match(key) and config[key] for key in config),
    )


def guess_model(name: str) -> Model:
    """A Llama-like model of the size in the name (`-70B`, `8x7B`, `135M`), else of 8 billion parameters."""
    size = re.search(r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)([bm])(?![a-z])", name.lower())
    parameters = int(size[1] or 1) * float(size[2]) * {"b": 1e9, "m": 1e6}[size[3]] if size else 8e9
    layers, heads, head_size = (
        (80, 64, 128) if parameters > 2e10 else (32, 32, 128 if parameters > 2e9 else 64)
    )
    return Model(
        name=name,
        path=None,
        architecture="LlamaForCausalLM",
        parameters=int(parameters),
        dtype="bfloat16",
        layers=layers,
        attention_heads=heads,
        kv_heads=8,
        head_size=head_size,
        max_positions=8192,
        assumed=True,
    )


def _number(config: Config, *keys: str) -> int:
    """The first of `keys` that holds a positive whole number, else 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int and 0 < config[key] < 2**40), 0)


def _section(config: Config, *keys: str) -> Config:
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), {})


def _architecture(config: Config) -> str:
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return "MistralForCausalLM" if "dim" in config and "model_type" not in config else ""


def _feed_forward_parameters(text: Config, hidden: int) -> int:
    width = _number(text, "intermediate_size", "ffn_hidden_size", "hidden_dim", "ffn_dim", "n_inner", "d_ff")
    # Models with RMS norms have a gate, and so a third matrix.
    matrices = 3 if "rms_norm_eps" in text or "norm_eps" in text else 2
    if experts := _number(text, "num_local_experts", "n_routed_experts", "num_experts"):
        width = (_number(text, "moe_intermediate_size") or width) * (
            experts + _number(text, "n_shared_experts")
        )
    return matrices * hidden * (width or 4 * hidden)


def _sliding_window(text: Config) -> int | None:
    if chunk := _number(text, "attention_chunk_size"):
        return chunk
    kinds = text.get("layer_types")
    if text.get("use_sliding_window") is False or (kinds and "sliding" not in str(kinds)):
        return None
    return _number(text, "sliding_window") or None


def _has_state_layers(text: Config) -> bool:
    if kinds := text.get("layer_types") or text.get("layers_block_type"):
        return bool(_STATE_LAYER.search(str(kinds)))
    return any(_STATE_KEY.match(key) for key in text)
