"""pdctl's own calls to an engine."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, nan
from typing import Any

from pdctl.connector.salts import throwaway_salt
from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.errors import PdctlError
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.errors import HttpError, UpstreamError
from pdctl.proxy.wire.timeouts import within
from pdctl.tasks import together

_QUICK = 5.0


class EngineError(PdctlError):
    """An engine refused a call, or did not answer it."""


@dataclass(frozen=True)
class Answer:
    tokens: list[str]
    top_logprobs: list[dict[str, float]]
    handle: dict[str, Any] | None
    seconds: float


@dataclass(frozen=True)
class EngineApi:
    pool: ConnectionPool
    name: str
    model: str
    headers: bytes = b""
    is_pooling: bool = False  # an embedding or reranking model, which generates nothing

    async def is_healthy(self) -> bool:
        try:
            await self._get("/health")
        except EngineError:
            return False
        return True

    async def metrics(self) -> EngineMetrics:
        return parse_metrics(await self._get("/metrics"))

    async def ranks(self) -> list["EngineApi"]:
        """A way to each data-parallel rank. vLLM obeys the header when it generates, but not on /pooling."""
        count = (await self.metrics()).ranks
        if count == 1:
            return [self]
        header = b"%bx-data-parallel-rank: %d\r\n"
        return [
            replace(self, name=f"{self.name} rank {rank}", headers=header % (self.headers, rank))
            for rank in range(count)
        ]

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._post("/tokenize", {"model": self.model, "prompt": text})
        with self._reading(reply):
            return list(json.loads(reply)["tokens"])

    async def complete(self, prompt: list[int], tokens: int, **fields: Any) -> Answer:
        """Greedily, and with a fresh salt, so that the prefix cache never stands in for the work."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 5,
            "return_tokens_as_token_ids": True,
            "cache_salt": throwaway_salt(),
            **fields,
        }
        started = time.perf_counter()
        reply = await self._post("/v1/completions", body)
        with self._reading(reply):
            document = json.loads(reply)
            logprobs, handle = document["choices"][0]["logprobs"], document.get("kv_transfer_params")
            return Answer(logprobs["tokens"], logprobs["top_logprobs"], handle, time.perf_counter() - started)

    async def encode(self, texts: list[str]) -> list[list[float]]:
        """A pooling model's vector or scores for each text. Every kind of them has this route."""
        reply = await self._post("/pooling", {"model": self.model, "input": texts})
        with self._reading(reply):
            return [_numbers(item["data"]) for item in json.loads(reply)["data"]]

    async def work_briefly(self) -> None:
        """On every rank. vLLM deals a batch of texts out to them."""
        ranks = await self.ranks()
        if self.is_pooling:
            await self.encode(["a"] * len(ranks))
        else:
            await together(rank.complete([1], 1) for rank in ranks)

    async def load_adapter(self, name: str, path: str, *, is_3d: bool) -> None:
        layout = {"is_3d_lora_weight": True} if is_3d else {}
        await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, **layout})

    async def unload_adapter(self, name: str) -> None:
        """If it has one of that name. Requests that are under way keep it."""
        reply = await self._call("GET", "/v1/models", b"")
        with self._reading(reply):
            has_it = any(card["id"] == name and card.get("parent") for card in json.loads(reply)["data"])
        if has_it:
            await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    @contextmanager
    def _reading(self, reply: str) -> Iterator[None]:
        """An odd answer is that engine's failure, and must not end the caller."""
        try:
            yield
        except (ValueError, LookupError, TypeError):
            raise EngineError(f"{self.name} gave an unreadable answer: {reply[:300]}") from None

    async def _get(self, path: str) -> str:
        try:
            return await within(_QUICK, self._call("GET", path, b""))
        except TimeoutError:
            raise EngineError(f"{self.name} did not answer {path} within {_QUICK:g} s") from None

    async def _post(self, path: str, body: dict[str, Any]) -> str:
        """It has no deadline, since a step can take minutes."""
        return await self._call("POST", path, json.dumps(body).encode())

    async def _call(self, method: str, path: str, body: bytes) -> str:
        try:
            reply = await self.pool.request(f"{method} {path}".encode(), self.headers, body, inf)
        except (UpstreamError, HttpError) as error:
            raise EngineError(f"{self.name} did not answer {path}: {error}") from None
        text = reply.body.decode(errors="replace")
        if reply.status != 200:
            raise EngineError(f"{self.name} answered {path} with {reply.status}: {text[:300]}")
        return text


def _numbers(data: Any) -> list[float]:
    """Some models give a vector for each token. JSON has no NaN, so vLLM may send null."""
    if isinstance(data, list):
        return [number for item in data for number in _numbers(item)]
    return [nan if data is None else float(data)]
