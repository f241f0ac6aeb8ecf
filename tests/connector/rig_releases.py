"""What the rig builds in one way for vLLM 0.32, and in another for 0.36."""

from importlib.util import find_spec

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from tests.connector.rig_cases import BLOCK, CHUNK, CONTEXT, PAGE, WINDOW

HAS_MANAGER_CONFIGS = bool(find_spec("vllm.v1.core.kv_cache_planning"))
ATTENTION = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
LATENT = {**ATTENTION, "head_size": 16}


def runner_hooks(config, cache, tensors):
    """This registers the tensors with the worker's connector."""
    if HAS_MANAGER_CONFIGS:
        return ActiveKVConnector(config, cache, tensors, output_copy_stream=None)
    return ActiveKVConnector(config, tensors)


def runner_output(names, **fields):
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {name: number for number, name in enumerate(names)}
    return ModelRunnerOutput(names, **fields)


def plan_cache(config, kinds):
    """The worker's KVCacheConfig and the scheduler's. `kinds` is by layer."""
    caching = config.cache_config.enable_prefix_caching
    state = {"shapes": ((100,),), "dtypes": (torch.float32,), "page_size_padded": PAGE}
    state["block_size"] = BLOCK if caching else CONTEXT
    config.cache_config.block_size = state["block_size"] if set(kinds.values()) == {"state"} else BLOCK
    return (_from_managers if HAS_MANAGER_CONFIGS else _from_specs)(config, kinds, state, caching)


def _from_specs(config, kinds, state, caching):
    mode = config.cache_config.mamba_cache_mode = "align" if caching and "state" in kinds.values() else "none"
    managers.register_all_kvcache_specs(config)
    by_kind = {
        "full": specs.FullAttentionSpec(**ATTENTION),
        "latent": specs.MLAAttentionSpec(**LATENT),
        "window": specs.SlidingWindowSpec(**ATTENTION, sliding_window=WINDOW),
        "chunk": specs.ChunkedLocalAttentionSpec(**ATTENTION, attention_chunk_size=CHUNK),
        "state": specs.MambaSpec(**state, mamba_cache_mode=mode),
    }
    layers = {name: by_kind[kind] for name, kind in kinds.items()}
    (cache,) = kv_cache_utils.get_kv_cache_configs(config, [layers], [2**30])
    return cache, kv_cache_utils.generate_scheduler_kv_cache_config([cache])


def _from_managers(config, kinds, state, caching):
    from vllm.v1.core import kv_cache_planning

    def layer(spec, manager, **params):
        return specs.KVCacheLayerConfig(specs.ManagerConfig(manager, manager.Params(**params)), spec)

    attention = specs.AttentionSpec(**ATTENTION)
    by_kind = {
        "full": layer(attention, managers.FullAttentionManager),
        "latent": layer(specs.MLAAttentionSpec(**LATENT), managers.FullAttentionManager),
        "window": layer(attention, managers.SlidingWindowManager, sliding_window=WINDOW),
        "chunk": layer(attention, managers.ChunkedLocalAttentionManager, attention_chunk_size=CHUNK),
        "state": layer(specs.MambaSpec(**state), managers.MambaManager, enable_prefix_caching=caching),
    }
    layers = [{name: by_kind[kind] for name, kind in kinds.items()}]
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    scheduler_cache, (cache,) = kv_cache_planning.plan_kv_cache(config, layers, [2**30], groups)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler_cache, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler_cache, config, *sizes)
    for each in (cache, scheduler_cache):
        each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment
    return cache, scheduler_cache
