"""The supervisor's own calls to an engine."""

import secrets
import time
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
        return parse_metrics((await self._call("GET", "/metrics", timeout=_QUICK)).text)

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._call("POST", "/tokenize", json={"model": self.model, "prompt": text})
        tokens: list[int] = reply.json()["tokens"]
        return tokens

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
        reply = (await self._call("POST", "/v1/completions", json=body)).json()
        logprobs = reply["choices"][0]["logprobs"]
        handle = reply.get("kv_transfer_params")
        return Answer(logprobs["tokens"], logprobs["top_logprobs"], handle, time.perf_counter() - started)

    async def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            reply = await self.http.request(method, self.url + path, **options)
        except httpx.HTTPError as error:
            raise EngineError(f"{self.name} did not answer {path}: {error!r}") from None
        if reply.status_code != 200:
            raise EngineError(f"{self.name} answered {path} with {reply.status_code}: {reply.text[:300]}")
        return reply
