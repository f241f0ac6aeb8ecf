"""The supervisor's own calls to an engine."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.errors import PdctlError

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
    http: httpx.AsyncClient
    name: str
    url: str
    model: str

    async def is_healthy(self) -> bool:
        try:
            await self._call("GET", "/health", timeout=_QUICK)
        except EngineError:
            return False
        return True

    async def metrics(self) -> EngineMetrics:
        reply = await self._call("GET", "/metrics", timeout=_QUICK)
        with self._reading(reply):
            return parse_metrics(reply.text)

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._call("POST", "/tokenize", json={"model": self.model, "prompt": text})
        with self._reading(reply):
            return list(reply.json()["tokens"])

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
        reply = await self._call("POST", "/v1/completions", json=body)
        with self._reading(reply):
            document = reply.json()
            logprobs, handle = document["choices"][0]["logprobs"], document.get("kv_transfer_params")
            return Answer(logprobs["tokens"], logprobs["top_logprobs"], handle, time.perf_counter() - started)

    @contextmanager
    def _reading(self, reply: httpx.Response) -> Iterator[None]:
        """An odd answer is that engine's failure, and must not end the supervisor."""
        try:
            yield
        except (ValueError, LookupError, TypeError):
            raise EngineError(f"{self.name} gave an unreadable answer: {reply.text[:300]}") from None

    async def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            reply = await self.http.request(method, self.url + path, **options)
        except httpx.HTTPError as error:
            raise EngineError(f"{self.name} did not answer {path}: {error!r}") from None
        if reply.status_code != 200:
            raise EngineError(f"{self.name} answered {path} with {reply.status_code}: {reply.text[:300]}")
        return reply
