"""The routes that reach an engine, and how their requests and streams differ."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class ApiRoute:
    method: bytes
    path: str
    prompt_field: str = ""  # none: it generates nothing, and passes through to any engine
    limit_field: str = "max_tokens"
    token_mark: bytes = b""  # occurs once in an event that only carries a token, and in no other

    @cached_property
    def line(self) -> bytes:
        return b"%b %b" % (self.method, self.path.encode())


_UNFINISHED = b'"finish_reason":null'

COMPLETIONS = ApiRoute(b"POST", "/v1/completions", "prompt", token_mark=_UNFINISHED)
CHAT = ApiRoute(b"POST", "/v1/chat/completions", "messages", token_mark=_UNFINISHED)
RESPONSES = ApiRoute(b"POST", "/v1/responses", "input", "max_output_tokens", token_mark=b".delta\ndata:")
MESSAGES = ApiRoute(b"POST", "/v1/messages", "messages", token_mark=b"event: content_block_delta\n")
MODELS = ApiRoute(b"GET", "/v1/models")
DETOKENIZE = ApiRoute(b"POST", "/detokenize")

ROUTES = {
    route.path.encode(): route
    for route in (
        *(COMPLETIONS, CHAT, RESPONSES, MESSAGES, MODELS, DETOKENIZE),
        ApiRoute(b"POST", "/tokenize"),
        ApiRoute(b"POST", "/v1/messages/count_tokens"),
    )
}
