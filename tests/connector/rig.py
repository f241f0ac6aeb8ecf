"""An engine made of vLLM's own scheduler and cache tensors, the connector, and a model that only checks.

A token's right KV is a hash of the prompt up to it, of the adapter and of the layer. The model fails wherever
it would attend to anything else.
The worker's hooks are called by the V2 model runner's own code; tests/real runs V1.
The engine's Python runs this.
"""

import itertools
import json
import pickle
import random
import time
import zlib
from collections import Counter
from functools import partial, reduce
from pathlib import Path
from unittest import mock

import numpy
import torch
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    LoRAConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from pdctl.connector import connector
from pdctl.connector.shortest_first import ShortestFirstScheduler
from pdctl.connector.streams_first import StreamsFirstScheduler
from tests.connector.rig_cases import BLOCK, CHUNK, CONTEXT, STEP, WINDOW
from tests.connector.rig_releases import plan_cache, runner_hooks, runner_output

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": CONTEXT}

connector.get_tensor_model_parallel_rank = lambda: 0
kv_cache_utils.init_none_hash(sha256)
_numbers = itertools.count()


def model_in(folder, **settings):
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return ModelConfig(
        model=str(folder), skip_tokenizer_init=True, dtype="float32", **{"enforce_eager": True, **settings}
    )


class Engine:
    def __init__(
        self,
        model,
        role,
        layers,
        *,
        caching=True,
        blocks=200,
        is_v2=False,
        has_lora=False,
        kernel=None,
        drafts=0,
        lookahead=0,
        **settings,
    ):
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
        config.lora_config = LoRAConfig(max_loras=4) if has_lora else None
        self.drafts, self.chance = drafts, random.Random(0)
        if drafts:
            targets = {"target_model_config": model, "target_parallel_config": config.parallel_config}
            config.speculative_config = SpeculativeConfig(
                method="ngram", num_speculative_tokens=drafts, **targets
            )
        # A device schedules a step before it has the last one's output.
        self.lag = config.scheduler_config.async_scheduling = "staging_bytes" in settings
        self.kinds = {f"model.layers.{number}.attn": kind for number, kind in enumerate(layers)}
        cache, scheduler_cache = plan_cache(config, self.kinds)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(cache, torch.device("cpu"), layout)
        # Cut before the connector sees the cache, as vLLM's latent and state layers cut theirs.
        self.views = {name: tensor.view(torch.int32)[:, 0, :, 0] for name, tensor in tensors.items()}
        ours = ShortestFirstScheduler if role == "kv_producer" else StreamsFirstScheduler
        kind = AsyncScheduler if self.lag else ours
        with mock.patch.object(VllmConfig, "use_v2_model_runner", is_v2, create=True):
            self.worker = connector.TmpfsConnector(config, KVConnectorRole.WORKER, cache)
            sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler_cache, config)
            self.scheduler = kind(config, scheduler_cache, StructuredOutputManager(config), *sizes)
        self.scheduler.num_lookahead_tokens = (
            lookahead  # the room that a draft with KV layers writes ahead in
        )
        kv_transfer_state._KV_CONNECTOR_AGENT = self.worker
        if kernel:
            config.compilation_config.static_forward_context |= dict.fromkeys(self.kinds, kernel)
        # Engines share this process, so each keeps its own copy of the method that the connector wraps.
        with mock.patch.object(WorkerLoRAManager, "_load_adapter", self._read_adapter):
            self.hooks, self.config = runner_hooks(config, cache, tensors), config
            self.load_adapter = partial(WorkerLoRAManager._load_adapter, None)
        self.scheduler.connector.set_xfer_handshake_metadata({0: self.worker.get_handshake_metadata()})
        self.hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.groups, self.counts, self.replies = scheduler_cache.kv_cache_groups, Counter(), {}
        self.outputs, self.tokens, self.adapters = [], {}, {}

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
        step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        names, sampled = list(step.num_scheduled_tokens), []
        if names:
            self.hooks.pre_forward(step)
            for name, count in step.num_scheduled_tokens.items():
                drafts = step.scheduled_spec_decode_tokens.get(name, [])
                sampled.append(self._compute(self.scheduler.requests[name], count, drafts))
            self.hooks.finish_forward()
            report = self.hooks.post_forward(step.finished_req_ids)
        else:
            report = self.hooks.no_forward(step).kv_connector_output
        for stats in (
            report and report.kv_connector_stats,
            self.scheduler.connector.get_kv_connector_stats(),
        ):
            self.counts.update(stats.data if stats else {})
        output = runner_output(names, sampled_token_ids=sampled, kv_connector_output=report)
        self.outputs.append((step, output))
        if len(self.outputs) <= self.lag:
            return
        for outputs in self.scheduler.update_from_output(*self.outputs.pop(0)).values():
            self.replies |= {
                each.request_id: each.kv_transfer_params for each in outputs.outputs if each.finished
            }
        if self.drafts:
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, list(map(self._draft, names))))

    def finish(self, *requests):
        """Their handles."""
        run([self], lambda: all(request.is_finished() for request in requests))
        return [self.replies[request.request_id] for request in requests]

    @property
    def is_empty(self):
        return not self.scheduler.requests and self.scheduler.kv_cache_manager.usage == 0

    def _read_adapter(self, manager, adapter):
        weights = Path(adapter.lora_path, "adapter_model.safetensors").read_text()
        self.adapters[adapter.lora_int_id] = _mix(0, weights)

    def _draft(self, name):
        """Right up to a random token."""
        state, draft = reduce(_mix, self.tokens[name], 0), []
        for _ in range(self.drafts):
            draft.append((state + (self.chance.random() < 0.3)) % 1000)
            state = _mix(state, draft[-1])
        return draft

    def _compute(self, request, count, drafts):
        start, end = request.num_computed_tokens - count, request.num_computed_tokens
        self.counts["computed"] += count
        tokens = self.tokens[request.request_id]
        adapter = self.adapters[request.lora_request.lora_int_id] if request.lora_request else 0
        hashes = itertools.accumulate([*tokens, *drafts][:end], _mix, initial=adapter)
        hashes = numpy.array(list(hashes)[1:], dtype=numpy.int32)
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in zip(self.groups, tables, strict=True):
            for name in group.layer_names:
                right, cache, kind = hashes ^ _mix(0, name), self.views[name].numpy(), self.kinds[name]
                size, table = getattr(group, "kv_cache_spec", group).block_size, numpy.array(table)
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
        known = end - len(drafts)
        sampled = (hashes[known - 1 :] % 1000).tolist()
        accepted = next((at for at, token in enumerate(drafts) if token != sampled[at]), len(drafts))
        self.counts.update(accepted=accepted, rejected=len(drafts) - accepted)
        tokens[known:] = sampled[: accepted + 1]
        return tokens[known:]


def run(engines, is_done):
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline, "the engines are stuck"
        for engine in engines:
            engine.step()


def _mix(earlier, value):
    return zlib.crc32(str(value).encode(), earlier) >> 1
