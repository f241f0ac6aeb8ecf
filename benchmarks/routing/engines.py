"""Mock engines that schedule and cache as vLLM does, at about the pace of an 8B model on a GPU.

A word is a token. Engines share no cache, and don't know which proxy is in front of them.
Run as a process: it prints its ports, and serves until it is terminated.
"""

import asyncio
import random
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

import orjson
import uvloop

from pdctl.bench.loadgen.server import WORDS
from pdctl.proxy.wire.request import HttpRequest
from pdctl.proxy.wire.server import HttpServer

ENGINES = 8
BLOCK_TOKENS = 16
BLOCKS = 4096
STEP_TOKENS = 2048
STEP_SECONDS = 0.02
STREAM_SECONDS = 0.0003  # added to a step by each running stream
TOKEN_SECONDS = 0.0001  # and by each prompt token
LOAD_SECONDS = 0.000005  # to transfer one token's KV

_WORDS: list[str] = WORDS.tolist()
_IDS = {word: index for index, word in enumerate(_WORDS)}
_HANDLE = {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_engine_id": "mock"}


class BlockCache:
    def __init__(self, blocks: int) -> None:
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached(self, tokens: list[int]) -> int:
        """The last token is always computed."""
        keys = _block_keys(tokens[:-1])
        return BLOCK_TOKENS * next((n for n, key in enumerate(keys) if key not in self._blocks), len(keys))

    def keep(self, tokens: list[int]) -> None:
        for key in reversed(_block_keys(tokens)):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


def _block_keys(tokens: list[int]) -> list[int]:
    keys = [0]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(hash((keys[-1], *tokens[end - BLOCK_TOKENS : end])))
    return keys[1:]


@dataclass(eq=False)
class MockSequence:
    request: HttpRequest
    body: dict[str, Any]
    tokens: list[int]
    computed: int | None = None  # None until it is first scheduled
    generated: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)


class TimedEngine:
    def __init__(self) -> None:
        self._cache = BlockCache(BLOCKS)
        self._sequences: list[MockSequence] = []
        self._has_work = asyncio.Event()
        self._sources: Counter[str] = Counter()
        self._steps = 0

    async def handle(self, request: HttpRequest) -> None:
        if request.method != b"POST":
            request.respond(200, self._metrics().encode() if request.path == b"/metrics" else b"{}")
            return
        body = orjson.loads(request.body)
        sequence = MockSequence(request, body, [_IDS[word] for word in body["prompt"].split()])
        if request.path == b"/v1/completions/render":  # vllm-router has engines tokenize, which is free here
            request.respond(200, orjson.dumps([{"token_ids": sequence.tokens, "model": body["model"]}]))
            return
        if request.path != b"/v1/completions":
            request.respond(404, b"{}")
            return
        if (body.get("kv_transfer_params") or {}).get("do_remote_prefill"):
            cached = self._cache.cached(sequence.tokens)
            sequence.computed = len(sequence.tokens) - 1
            self._sources.update(local_cache_hit=cached, external_kv_transfer=sequence.computed - cached)
            await asyncio.sleep((sequence.computed - cached) * LOAD_SECONDS)
        self._sequences.append(sequence)
        self._has_work.set()
        try:
            await sequence.done.wait()
        finally:
            if sequence in self._sequences:
                self._sequences.remove(sequence)

    async def run(self) -> None:
        while await self._has_work.wait():
            streams = [sequence for sequence in self._sequences if sequence.generated]
            prompts, tokens = self._schedule_prompts(STEP_TOKENS - len(streams))
            await asyncio.sleep(STEP_SECONDS + STREAM_SECONDS * len(streams) + TOKEN_SECONDS * tokens)
            self._steps += 1
            for sequence in streams + prompts:
                if sequence in self._sequences:
                    self._emit(sequence)
            if not self._sequences:
                self._has_work.clear()

    def _schedule_prompts(self, budget: int) -> tuple[list[MockSequence], int]:
        """In order of arrival. Gives those that this step completes, and the tokens that it computes."""
        completed, total = [], 0
        for sequence in self._sequences:
            if sequence.generated or total == budget:
                continue
            if sequence.computed is None:
                sequence.computed = self._cache.cached(sequence.tokens)
                self._sources["local_cache_hit"] += sequence.computed
            chunk = min(len(sequence.tokens) - sequence.computed, budget - total)
            sequence.computed += chunk
            total += chunk
            self._cache.keep(sequence.tokens[: sequence.computed])
            if sequence.computed == len(sequence.tokens):
                completed.append(sequence)
        self._sources["local_compute"] += total
        return completed, total

    def _emit(self, sequence: MockSequence) -> None:
        body, token = sequence.body, random.randrange(len(_WORDS))
        sequence.generated += 1
        is_last, with_ids = sequence.generated >= body["max_tokens"], body.get("return_token_ids")
        choice = {
            "index": 0,
            "text": f" {_WORDS[token]}",
            "finish_reason": "length" if is_last else None,
            "stop_reason": None,
            "prompt_token_ids": sequence.tokens if with_ids and sequence.generated == 1 else None,
            "token_ids": [token] if with_ids else None,
        }
        if not body.get("stream"):  # only prefill's half of a request is
            sequence.request.respond(200, orjson.dumps({"choices": [choice], "kv_transfer_params": _HANDLE}))
        else:
            events = b"data: %b\n\n" % orjson.dumps({"id": "cmpl-0", "choices": [choice]})
            sequence.request.send_events(events + b"data: [DONE]\n\n" * is_last, last=is_last)
        if is_last:
            self._cache.keep(sequence.tokens)
            self._sequences.remove(sequence)
            sequence.done.set()
        sequence.tokens.append(token)

    def _metrics(self) -> str:
        lines = [
            f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{BLOCKS}"}} 1',
            f"vllm:iteration_tokens_total_count {self._steps}",
            *(f'vllm:prompt_tokens_by_source_total{{source="{k}"}} {n}' for k, n in self._sources.items()),
        ]
        return "\n".join(lines) + "\n"


async def serve() -> None:
    loop, engines = asyncio.get_running_loop(), [TimedEngine() for _ in range(ENGINES)]
    servers = [
        await loop.create_server(HttpServer(engine.handle, lambda request: None, 2**24), "127.0.0.1", 0)
        for engine in engines
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.gather(*(engine.run() for engine in engines))


if __name__ == "__main__":
    uvloop.run(serve())
