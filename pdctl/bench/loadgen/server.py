"""The server under test, and the request bodies that it takes."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.runtime.instance.engine_key import key_headers
from pdctl.runtime.status import Status

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

# Above the control tokens that start some vocabularies, and within the smallest in use.
TOKEN_IDS = np.arange(1000, 10_000)
# After a space, each of these is one token in the common vocabularies.
WORDS = np.array(
    """the of and to in is that for it as was with be by on not he this are or his from at which but have
    an had they you were their one all we can her has there been if more when will would who so no she
    other its may these what them than some him time into only do such about up out""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class BenchServer:
    url: str  # scheme, host, port and any path before /v1
    model: str
    endpoint: str = COMPLETIONS
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    max_model_len: int | None = None
    takes_token_ids: bool = True  # else prompts are made of WORDS
    takes_vllm_fields: bool = True  # ignore_eos and cache_salt
    added_tokens: int = 0  # what it puts around a text prompt: a start token, a chat template
    deployment: Status | None = None  # if pdctl runs it

    @property
    def is_chat(self) -> bool:
        return self.endpoint.endswith("/chat/completions")

    @property
    def engines(self) -> int:
        return len(self.deployment.instances) if self.deployment else 1

    @property
    def checks_certificate(self) -> bool:
        """Not that of a deployment on this host, whose certificate is for the name that others use."""
        return self.url.startswith("https") and not self.deployment

    def one_engine(self) -> "BenchServer":
        """Any engine serves whole requests, so one of them shows both costs, without the proxy's routing."""
        assert self.deployment
        return replace(self, url=self.deployment.instances[-1].url, headers=key_headers(self.deployment.name))

    def http_client(self, timeout: float) -> httpx.Client:
        """For all but the load."""
        return httpx.Client(timeout=timeout, trust_env=False, verify=self.checks_certificate)


class BodyMaker:
    """The bodies of one run.

    Lengths and times follow the seed, but the tokens do not: a second run with the same tokens would be
    served from the first one's prefix cache.
    """

    def __init__(self, server: BenchServer, *, ignore_eos: bool = True, prefix_cache: bool = False) -> None:
        self._server = server
        self._ignore_eos = ignore_eos
        self._prefix_cache = prefix_cache
        self._nonce = secrets.randbits(64)
        self._random = np.random.default_rng(self._nonce)

    def body(self, request: BenchRequest) -> bytes:
        if request.text is None and self._server.takes_token_ids:
            return self._encode(request, {"prompt": TOKEN_IDS[self._picks(request, len(TOKEN_IDS))]})
        return self.turn_body(request, [self.message(request)])

    def message(self, request: BenchRequest) -> str:
        """What the user says in this turn."""
        if request.text is not None:
            return request.text
        return " ".join(WORDS[self._picks(request, len(WORDS))].tolist())

    def turn_body(self, request: BenchRequest, transcript: Sequence[str]) -> bytes:
        """`transcript` has the user's messages and the server's answers in turns, up to this message."""
        if self._server.is_chat:
            messages = zip(cycle(("user", "assistant")), transcript)
            return self._encode(request, {"messages": [{"role": r, "content": text} for r, text in messages]})
        # An answer goes on from its prompt as it is. A message needs a space before its first word.
        rest = (gap + text for gap, text in zip(cycle(("", " ")), transcript[1:]))
        return self._encode(request, {"prompt": "".join([transcript[0], *rest])})

    def _encode(self, request: BenchRequest, prompt: Mapping[str, Any]) -> bytes:
        server = self._server
        body: dict[str, Any] = {
            "model": server.model,
            "max_tokens": request.output_len,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **prompt,
        }
        if server.takes_vllm_fields:
            body["ignore_eos"] = self._ignore_eos
            if request.text is not None:
                body["cache_salt"] = f"{self._nonce:x}" if self._prefix_cache else secrets.token_hex(8)
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)

    def _picks(self, request: BenchRequest, choices: int) -> NDArray[np.int64]:
        length = max(1, request.new_len - (0 if request.history_len else self._server.added_tokens))
        shared = [
            np.random.default_rng([self._nonce, 1, block]).integers(choices, size=tokens)
            for block, tokens in request.prefix
        ]
        own = self._random.integers(choices, size=max(0, length - sum(map(len, shared))))
        return np.concatenate([*shared, own])[:length]
