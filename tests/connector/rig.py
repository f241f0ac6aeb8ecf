"""An engine made of vLLM's own scheduler and cache tensors, the connector, and a model that only checks.

A token's right KV is a hash of the prompt up to it and of the layer. The model fails wherever it would attend
to anything else. The engine's Python runs this, and it builds vLLM's objects as the tested release does.
"""

import itertools
import json
import time
import zlib
from collections import Counter
from dataclasses import asdict

import numpy
import torch
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from pdctl.connector import connector
from pdctl.connector.shortest_first import ShortestFirstScheduler

BLOCK, WINDOW, CHUNK, STEP, CONTEXT = 32, 75, 64, 96, 512
PAGE = BLOCK * 64  # bytes, of one layer
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": CONTEXT}

connector.get_tensor_model_parallel_rank = lambda: 0
kv_cache_utils.init_none_hash(sha256)
_numbers = itertools.count()


def model_in(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return ModelConfig(model=str(folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True)


def spec_of(kind, caching):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    match kind:
        case "full":
            return FullAttentionSpec(**shape)
        case "latent":
            return MLAAttentionSpec(**{**shape, "head_size": 16})
        case "window":
            return SlidingWindowSpec(**shape, sliding_window=WINDOW)
        case "chunk":
            return ChunkedLocalAttentionSpec(**shape, attention_chunk_size=CHUNK)
    return MambaSpec(
        block_size=BLOCK if caching else CONTEXT,
        shapes=((100,),),
        dtypes=(torch.float32,),
        page_size_padded=PAGE,
        mamba_cache_mode="align" if caching else "none",
    )


class Engine:
    def __init__(self, model, role, layers, *, caching=True, blocks=200, **settings):
        transfer = KVTransferConfig(
            kv_connector="TmpfsConnector",
            kv_connector_module_path=connector.__name__,
            kv_role=role,
            kv_load_failure_policy="recompute",
            kv_connector_extra_config=settings,
        )
        config = VllmConfig(
            model_config=model,
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=caching),
            scheduler_config=SchedulerConfig(
                max_model_len=CONTEXT, is_encoder_decoder=False, max_num_batched_tokens=STEP, max_num_seqs=16
            ),
            kv_transfer_config=transfer,
        )
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks_override = "LBHNC", blocks
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.mamba_cache_mode = "align" if caching and "state" in layers else "none"
        # A device schedules a step before it has the last one's output.
        self.lag = config.scheduler_config.async_scheduling = "staging_bytes" in settings
        register_all_kvcache_specs(config)
        self.kinds = {f"model.layers.{number}.attn": kind for number, kind in enumerate(layers)}
        specs = {name: spec_of(kind, caching) for name, kind in self.kinds.items()}
        (cache,) = kv_cache_utils.get_kv_cache_configs(config, [specs], [2**30])
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(cache, torch.device("cpu"), layout)
        # Cut before the connector sees the cache, as vLLM's latent and state layers cut theirs.
        self.views = {name: tensor.view(torch.int32)[:, 0, :, 0] for name, tensor in tensors.items()}
        self.worker = connector.TmpfsConnector(config, KVConnectorRole.WORKER, cache)
        self.worker.register_kv_caches(tensors)

        cache = kv_cache_utils.generate_scheduler_kv_cache_config([cache])
        config.cache_config.block_size = min(
            group.kv_cache_spec.block_size for group in cache.kv_cache_groups
        )
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        kind = AsyncScheduler if self.lag else ShortestFirstScheduler if role == "kv_producer" else Scheduler
        self.scheduler = kind(config, cache, StructuredOutputManager(config), *sizes, log_stats=True)
        self.scheduler.connector.set_xfer_handshake_metadata({0: self.worker.get_handshake_metadata()})
        self.hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.groups, self.counts, self.replies = cache.kv_cache_groups, Counter(), {}
        self.outputs, self.tokens = [], {}

    def add(self, prompt, tokens, params=None, **fields):
        sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params})
        request = Request(
            str(next(_numbers)), list(prompt), sampling, None, block_hasher=self.hasher, **fields
        )
        self.scheduler.add_request(request)
        self.tokens[request.request_id] = list(request.all_token_ids)
        return request

    def step(self):
        step = self.scheduler.schedule()
        self.worker.bind_connector_metadata(step.kv_connector_metadata)
        names = list(step.num_scheduled_tokens)
        sampled = [
            self._compute(self.scheduler.requests[name], step.num_scheduled_tokens[name]) for name in names
        ]
        self.worker.start_load_kv(None)
        results = self.worker.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            **asdict(results), invalid_block_ids=self.worker.get_block_ids_with_load_errors()
        )
        for side in (self.worker, self.scheduler.connector):
            self.counts.update(stats.data if (stats := side.get_kv_connector_stats()) else {})
        order = {name: number for number, name in enumerate(names)}
        output = ModelRunnerOutput(names, order, sampled_token_ids=sampled, kv_connector_output=report)
        self.outputs.append((step, output))
        if len(self.outputs) <= self.lag:
            return
        for outputs in self.scheduler.update_from_output(*self.outputs.pop(0)).values():
            self.replies |= {
                each.request_id: each.kv_transfer_params for each in outputs.outputs if each.finished
            }

    def finish(self, *requests):
        """Their handles."""
        run([self], lambda: all(request.is_finished() for request in requests))
        return [self.replies[request.request_id] for request in requests]

    @property
    def is_empty(self):
        return not self.scheduler.requests and self.scheduler.kv_cache_manager.usage == 0

    def _compute(self, request, count):
        start, end = request.num_computed_tokens - count, request.num_computed_tokens
        self.counts["computed"] += count
        tokens = self.tokens[request.request_id]
        hashes = itertools.accumulate(tokens[:end], _mix, initial=0)
        hashes = numpy.array(list(hashes)[1:], dtype=numpy.int32)
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in zip(self.groups, tables, strict=True):
            for name in group.layer_names:
                right, cache, kind = hashes ^ _mix(0, name), self.views[name].numpy(), self.kinds[name]
                size, table = group.kv_cache_spec.block_size, numpy.array(table)
                if kind == "state":
                    assert not start or cache[table[(start - 1) // size], 0] == right[start - 1], (
                        name,
                        start,
                    )
                    cache[table[(end - 1) // size], 0] = right[-1]
                    continue
                first = {"window": max(0, start - WINDOW + 1), "chunk": start // CHUNK * CHUNK}.get(kind, 0)
                read, written = numpy.arange(first, start), numpy.arange(start, end)
                assert (cache[table[read // size], read % size] == right[read]).all(), (name, start)
                cache[table[written // size], written % size] = right[written]
        if request.is_prefill_chunk:
            return []
        tokens[end:] = [int(hashes[-1]) % 1000]
        return tokens[end:]


def run(engines, is_done):
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline, "the engines are stuck"
        for engine in engines:
            engine.step()


def _mix(earlier, value):
    return zlib.crc32(str(value).encode(), earlier) >> 1
