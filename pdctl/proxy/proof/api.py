"""pdctl's own calls to an engine."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.errors import PdctlError
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.errors import HttpError, UpstreamError
from pdctl.proxy.wire.timeouts import within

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

    async def is_healthy(self) -> bool:
        try:
            await self._get("/health")
        except EngineError:
            return False
        return True

    async def metrics(self) -> EngineMetrics:
        reply = await self._get("/metrics")
        with self._reading(reply):
            return parse_metrics(reply)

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
            "cache_salt": secrets.token_hex(16),
            **fields,
        }
        started = time.perf_counter()
        reply = await self._post("/v1/completions", body)
        with self._reading(reply):
            document = json.loads(reply)
            logprobs, handle = document["choices"][0]["logprobs"], document.get("kv_transfer_params")
            return Answer(logprobs["tokens"], logprobs["top_logprobs"], handle, time.perf_counter() - started)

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
