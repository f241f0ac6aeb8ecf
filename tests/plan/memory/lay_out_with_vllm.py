"""The engine's Python runs this file: for each cache on stdin, what vLLM's own arithmetic makes of it."""

import json
import sys
from types import SimpleNamespace

import torch
from vllm.config import VllmConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheLayout, MambaSpec, SlidingWindowSpec


def specs(case):
    for layers, heads, window in case["attention"]:
        shape = {"block_size": case["block"], "num_kv_heads": heads, "head_size": 64, "dtype": torch.bfloat16}
        yield (
            layers,
            SlidingWindowSpec(**shape, sliding_window=window) if window else FullAttentionSpec(**shape),
        )
    if case["state_layers"]:
        page = case["block"] * case["attention"][0][1] * 256
        shape = {"shapes": ((case["state_bytes"],),), "dtypes": (torch.uint8,), "page_size_padded": page}
        yield case["state_layers"], MambaSpec(block_size=case["context"], **shape)


def capacity(config, case):
    """The tokens that it logs, or None where it refuses to start."""
    config.model_config = SimpleNamespace(max_model_len=case["context"], original_max_model_len=None)
    config.scheduler_config.max_num_batched_tokens = case["step"]
    layers = {f"{i}.{j}": spec for i, (count, spec) in enumerate(specs(case)) for j in range(count)}
    try:
        (cache,) = kv_cache_utils.get_kv_cache_configs(config, [layers], [case["bytes"]])
    except ValueError as error:
        assert "KV cache" in str(error) or "cache blocks" in str(error), error
        return None
    return kv_cache_utils.get_kv_cache_capacity(config, cache)[0]


if __name__ == "__main__":
    shared = VllmConfig()
    shared.cache_config.get_resolved_kv_cache_layout = lambda: KVCacheLayout.LBHNC
    print(json.dumps([capacity(shared, case) for case in json.load(sys.stdin)]))
