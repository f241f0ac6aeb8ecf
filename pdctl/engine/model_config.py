"""A model's shape, from its config.json or Mistral's params.json."""

import json
import re

from pdctl.engine.config_keys import Config, items, number, section
from pdctl.engine.layers import has_state_layers, read_layers, sliding_window
from pdctl.engine.model import Attention, Encoder, Model
from pdctl.errors import BadInputError
from pdctl.text import decode

_FIX = "Choose a model that generates text, embeds or reranks, and that vLLM supports."
_UNSERVED = re.compile(r"For(QuestionAnswering|CTC)$")
_BIDIRECTIONAL = re.compile(r"(?i:bert|mpnet)|^(Gte|New)")  # these keep no KV
# Many models that generate text also end in `Model`.
_POOLING = re.compile(
    r"For(MaskedLM|\w+Classification|TextEncoding|Ranking|RewardModeling|Retrieval)$"
    r"|(Bert|Roberta|MPNet|Embedding|Embed|Reward|Classification|Bidirectional)Model$"
    r"|^(Gte|GteNew|New|Llama|Mistral|Qwen2|Qwen3|Gemma2|Gemma3Text)Model$"
)
_MEDIA_KEY = re.compile(r"vision|visual|image_|img_|audio|video_|mm_|multimodal|thinker_config")
_LARGEST_IMAGE_TOKENS = 16384  # in Qwen's models, which don't scale images down
_INDEX_SCALE_BYTES = 4  # the indexer's keys are bytes, with one scale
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
    nested = section(config, "text_config", "llm_config", "language_config")
    text = {**config, **_NESTED_DEFAULTS.get(str(nested.get("model_type")), {}), **nested}
    architecture = _architecture(config)
    if _UNSERVED.search(architecture):
        raise BadInputError(f"{name} is a {architecture}, which vLLM does not serve", _FIX)
    has_state = has_state_layers(text)
    hidden = number(text, "hidden_size", "n_embd", "n_embed", "d_model", "dim")
    layers = number(text, "num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "num_layers")
    layers = layers or len(items(text, "layers_block_type"))
    heads = number(text, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "num_heads")
    heads = heads or int(has_state)
    if not (hidden and layers and heads):
        raise BadInputError(
            f"the config of {name} gives no layers, heads and width of a language model", _FIX
        )
    kv_heads = number(text, "num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num")
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        kv_heads = 1
    kv_heads = kv_heads or heads
    head_size = number(text, "head_dim", "attention_head_dim", "kv_channels", "d_kv") or max(
        1, hidden // heads
    )
    vocab = number(text, "vocab_size", "padded_vocab_size")
    projections = 2 * hidden * head_size * (heads + kv_heads)
    embeddings = vocab * hidden * (1 if text.get("tie_word_embeddings", True) else 2)
    encoders = _encoders(config)
    unquantized = embeddings + sum(encoder.parameters for encoder in encoders)
    feed_forward, experts = _feed_forward_parameters(text, hidden, layers)
    parameters = unquantized + layers * projections + feed_forward
    quantization = section(text, "quantization_config")
    bits, weight_format = _weight_format(quantization)
    active = number(text, "num_experts_per_tok", "experts_per_token")
    rank, index = number(text, "kv_lora_rank"), number(text, "index_head_dim")
    latent = rank + number(text, "qk_rope_head_dim") if rank else None
    every = Attention(layers, kv_heads, head_size, None, latent, index and index + _INDEX_SCALE_BYTES)
    attention, state = read_layers(text, every, hidden)
    is_pooling = bool(_POOLING.search(architecture))
    # 2048 is what vLLM takes where the config is silent.
    positions = number(text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or 2048
    if "Roberta" in architecture and text.get("position_embedding_type", "absolute") == "absolute":
        positions = max(1, positions - 2)  # it counts from after the padding token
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
        max_positions=positions,
        hidden_size=hidden,
        vocab_size=vocab,
        quantized_bytes=2 * unquantized + (parameters - unquantized) * bits // 8 if quantization else None,
        latent_size=latent,
        sliding_window=sliding_window(text),
        has_state_layers=has_state,
        is_encoder_decoder=bool(config.get("is_encoder_decoder") or items(text, "cross_attention_layers")),
        has_own_code="auto_map" in config,
        is_multimodal=bool(nested) or any(_MEDIA_KEY.match(key) and config[key] for key in config),
        attention=() if is_pooling and _BIDIRECTIONAL.search(architecture) else attention,
        state=state,
        encoders=encoders,
        has_chunked_attention=bool(number(text, "attention_chunk_size")),
        has_sparse_attention=bool(number(text, "index_topk")),
        is_pooling=is_pooling,
        embedding_parameters=embeddings,
        expert_width=active * (number(text, "moe_intermediate_size") or _dense_width(text, hidden)),
        expert_share=experts / parameters,
        active_experts=min(1, active / _experts(text)) if active and experts else 1,
        prediction_layers=number(text, "num_nextn_predict_layers", "mtp_num_hidden_layers"),
        quant_method=_quant_method(config) or _quant_method(nested),
        weight_format=weight_format if quantization else None,
        rope_follows_context=rope_follows_context(text),
    )


def rope_follows_context(config: object) -> bool:
    """LongRoPE takes its long factors at every position, once the context exceeds the original one."""
    return bool(re.search(r"longrope|long_factor", str(config)))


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


def _architecture(config: Config) -> str:
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return "MistralForCausalLM" if "dim" in config and "model_type" not in config else ""


def _quant_method(config: Config) -> str | None:
    quantization = section(config, "quantization_config", "compression_config")
    if section(quantization, "producer").get("name") == "modelopt":  # vLLM then ignores the method's name
        return "modelopt"
    method = quantization.get("quant_method")
    return method if method and isinstance(method, str) else None


def _weight_format(quantization: Config) -> tuple[int, str]:
    """A weight's bits, and the format's name."""
    groups = section(quantization, "config_groups")  # compressed-tensors'
    group, words = section(groups, *groups), str(quantization).lower()
    weights = section(group, "weights")
    bits = number(quantization, "bits", "w_bit") or number(weights, "num_bits")
    if quantization.get("quant_method") == "bitsandbytes":
        return 4 if quantization.get("load_in_4bit") else 8, "bitsandbytes"
    bits = bits or (4 if "fp4" in words else 8)
    if weights.get("type") == "float" if weights else f"fp{bits}" in words:
        scales = "block" if quantization.get("weight_block_size") else weights.get("strategy")
        return bits, f"{scales} fp8" if bits == 8 and scales in ("block", "channel") else f"fp{bits}"
    # The activations decide the kernel too. GPTQ and AWQ, which name their bits, leave them as they are.
    keeps_activations = not group.get("input_activations") if group else number(quantization, "bits", "w_bit")
    scheme = f"W{bits}A{16 if keeps_activations else 8}"
    if scheme == "W8A8" and section(group, "input_activations").get("dynamic") is False:
        return bits, "static int8"
    return bits, {"W8A8": "int8", "W4A16": "int4"}.get(scheme, scheme)


def _experts(text: Config) -> int:
    return number(text, "num_local_experts", "n_routed_experts", "num_experts")


def _feed_forward_parameters(text: Config, hidden: int, layers: int) -> tuple[int, int]:
    """Of all layers, and the routed experts' part. Every expert is in memory, however few a token uses."""
    dense = _dense_width(text, hidden)
    # A gate is a third matrix. SiLU comes with one, and so does any activation beside RMS norms.
    activation = str(text.get("hidden_act") or text.get("activation_function") or text.get("activation"))
    is_gated = re.search("silu|swish|glu", activation) or "rms_norm_eps" in text or "norm_eps" in text
    matrices = 3 if is_gated else 2
    if not (experts := _experts(text)):
        return matrices * hidden * dense * layers, 0
    each = number(text, "moe_intermediate_size") or dense
    shared = number(text, "shared_expert_intermediate_size", "shared_intermediate_size")
    sparse = each * (experts + number(text, "n_shared_experts", "num_shared_experts")) + shared
    period = number(text, "decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
    plain = number(text, "first_k_dense_replace", "num_dense_layers") + len(items(text, "mlp_only_layers"))
    with_experts = max(0, layers // period - plain)
    without = layers - with_experts
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):  # its other layers have no MLP
        with_experts, without = pattern.count("E"), pattern.count("-")
    width = matrices * hidden
    return width * (sparse * with_experts + dense * without), width * each * experts * with_experts


def _dense_width(text: Config, hidden: int) -> int:
    keys = ("intermediate_size", "ffn_hidden_size", "hidden_dim", "ffn_dim", "n_inner", "d_ff")
    return number(text, *keys) or 4 * hidden


def _encoders(config: Config) -> tuple[Encoder, ...]:
    parts = (section(config, "vision_config", "visual"), section(config, "audio_config"))
    return tuple(_encoder(config, part) for part in parts if part)


def _encoder(config: Config, own: Config) -> Encoder:
    """What the config leaves out is taken from SigLIP, the most common one."""
    hidden = number(own, "embed_dim", "hidden_size", "d_model", "width") or 1152
    layers = number(own, "num_hidden_layers", "depth", "encoder_layers", "layers") or 27
    parameters = layers * hidden * (4 * hidden + 2 * _dense_width(own, hidden))
    patches = (number(own, "image_size") // (number(own, "patch_size") or 14)) ** 2
    if tokens := number(config, "mm_tokens_per_image"):
        return Encoder(parameters, hidden, max(1, patches // tokens), 0)
    side = number(own, "spatial_merge_size") or number(config, "scale_factor", "spatial_merge_size") or 1
    is_unbounded = "spatial_merge_size" in own
    return Encoder(parameters, hidden, side**2, _LARGEST_IMAGE_TOKENS * is_unbounded)
