"""What each of a model's layers keeps for a request: all its KV, a window of it, or a state.

Where a config leaves that open, a layer counts as keeping all. That wastes memory, but never stops a start.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from pdctl.engine.config_keys import Config, items, number, section
from pdctl.engine.model import Attention, State

_STATE_KEY = re.compile(r"mamba_|ssm_|linear_(attn|conv|key)|state_size|conv_L_cache|hybrid_override_pattern")
_STATE_LAYER = re.compile(r"mamba|linear|conv|recurrent|hybrid")
_NO_KV_LAYER = re.compile(r"mamba|linear|conv|recurrent|mlp|moe")
# One layer in this many has full attention, where the config does not list them.
_WINDOW_PERIODS = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "gemma3_text": 6, "gemma4_text": 6}
_ALL_WINDOWS = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")
_ATTENTION_ONLY_IF_LISTED = ("mamba", "mamba2", "falcon_mamba")


class Counts(NamedTuple):
    full: int
    window: int = 0
    state: int = 0


def has_state_layers(text: Config) -> bool:
    if kinds := _listed_kinds(text):
        return any(map(_STATE_LAYER.search, kinds))
    return any(_STATE_KEY.match(key) for key in text)


def sliding_window(text: Config) -> int | None:
    if chunk := number(text, "attention_chunk_size"):
        return chunk
    kinds = _listed_kinds(text)
    if text.get("use_sliding_window") is False or (kinds and "sliding" not in str(kinds)):
        return None
    return number(text, "sliding_window") or None


def read_layers(text: Config, every: Attention, hidden: int) -> tuple[tuple[Attention, ...], State | None]:
    """`every` describes the model as if all its layers had full attention."""
    counts = _count(text, every.layers)
    full = replace(_full_layer(text, every), layers=counts.full)
    window = replace(every, layers=counts.window, window=sliding_window(text))
    attention = tuple(kind for kind in (full, window) if kind.layers)
    return attention, _state(text, counts.state, hidden, every) if counts.state else None


def _listed_kinds(text: Config) -> list[str]:
    return [str(kind) for kind in items(text, "layer_types", "layers_block_type")]


def _count(text: Config, layers: int) -> Counts:
    if kinds := _listed_kinds(text):
        # The last layers of some models read the KV of earlier ones.
        kinds = kinds[: max(1, len(kinds) - number(text, "num_kv_shared_layers"))]
        with_kv = [kind for kind in kinds if not _NO_KV_LAYER.search(kind)]
        windows = sum("sliding" in kind for kind in with_kv) if sliding_window(text) else 0
        return Counts(len(with_kv) - windows, windows, sum(bool(_STATE_LAYER.search(kind)) for kind in kinds))
    if has_state_layers(text):
        return _count_hybrid(text, layers)
    if not sliding_window(text) or number(text, "attention_chunk_size"):
        return Counts(layers)  # vLLM keeps all the KV of chunked attention
    model_type = str(text.get("model_type"))
    if period := number(text, "sliding_window_pattern") or _WINDOW_PERIODS.get(model_type):
        return Counts(layers // period, layers - layers // period)
    return Counts(0, layers) if model_type in _ALL_WINDOWS else Counts(layers)


def _count_hybrid(text: Config, layers: int) -> Counts:
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):
        return Counts(pattern.count("*"), state=pattern.count("M"))
    if text.get("model_type") in _ATTENTION_ONLY_IF_LISTED:
        return Counts(0, state=layers)
    listed = items(text, "full_attn_idxs", "attn_layer_indices") or items(
        section(text, "linear_attn_config"), "full_attn_layers"
    )
    period = number(text, "attn_layer_period", "full_attention_interval")
    period = period or 4 * ("linear_key_head_dim" in text)
    if not (listed or period):
        return Counts(layers, state=layers)  # side by side in each layer, as in Falcon-H1
    full = min(layers, len(listed) or layers // period)
    return Counts(full, state=layers - full)


def _full_layer(text: Config, every: Attention) -> Attention:
    """Gemma 4's layers with full attention have other heads than its windows."""
    own = section(text, "per_layer_config")
    own = section(own, *own)
    few_heads = number(text, "num_global_key_value_heads") if text.get("attention_k_eq_v") else 0
    return replace(
        every,
        kv_heads=number(own, "num_key_value_heads") or few_heads or every.kv_heads,
        head_size=number(own, "head_dim") or number(text, "global_head_dim") or every.head_size,
    )


def _state(text: Config, layers: int, hidden: int, attention: Attention) -> State:
    if taps := number(text, "conv_L_cache"):
        return State("short convolution", layers, number(text, "conv_dim") or hidden, taps - 1, 0)
    if key_size := number(text, "linear_key_head_dim"):
        values = number(text, "linear_num_value_heads") * number(text, "linear_value_head_dim")
        width = 2 * number(text, "linear_num_key_heads") * key_size + values
        rows = (number(text, "linear_conv_kernel_dim") or 4) - 1
        dtype = str(text.get("mamba_ssm_dtype") or "") or None
        return State("gated delta net", layers, width, rows, values * key_size, dtype)
    if kimi := section(text, "linear_attn_config"):
        size = number(kimi, "head_dim")
        width, rows = number(kimi, "num_heads") * size, (number(kimi, "short_conv_kernel_size") or 4) - 1
        return State("gated delta net", layers, 3 * width, rows, width * size, "float32")
    if size := number(text, "mamba_d_state", "ssm_state_size", "state_size", "mamba_state_dim"):
        return _mamba_state(text, layers, hidden, size)
    return State("linear attention", layers, 0, 0, hidden * attention.head_size)


def _mamba_state(text: Config, layers: int, hidden: int, size: int) -> State:
    width = (
        number(text, "mamba_d_ssm")
        or number(text, "mamba_num_heads") * number(text, "mamba_head_dim")
        or (number(text, "mamba_expand", "expand") or 2) * hidden
    )
    rows = (number(text, "mamba_d_conv", "conv_kernel") or 4) - 1
    groups = number(text, "mamba_n_groups", "n_groups", "mamba_ngroups", "mamba_num_groups")
    if not (groups or number(text, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads")):
        return State("Mamba", layers, width, rows, width * size)
    is_nemotron = text.get("model_type") == "nemotron_h"
    dtype = str(text.get("mamba_ssm_cache_dtype") or "float32") if is_nemotron else None
    return State("Mamba2", layers, width, rows, width * size, dtype, groups or 1, 2 * size)
