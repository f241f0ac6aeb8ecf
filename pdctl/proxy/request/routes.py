"""The routes that reach an engine, and how their requests and streams differ."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class ApiRoute:
    method: bytes
    path: str  # `ID` stands for any name
    prompt_field: str = ""  # none: it computes nothing, and needs no place in a queue
    limit_field: str = "max_tokens"
    token_mark: bytes = b""  # occurs once in an event that only carries a token, and in no other
    is_pooling: bool = False  # it embeds or scores, in one pass that leaves no KV to hand over

    @cached_property
    def line(self) -> bytes:
        return b"%b %b" % (self.method, self.path.encode())

    def id_in(self, path: bytes) -> bytes:
        """Empty if the path is not this route's."""
        before, _, after = self.path.encode().partition(b"ID")
        return (
            path[len(before) :].removesuffix(after)
            if path.startswith(before) and path.endswith(after)
            else b""
        )


_UNFINISHED = b'"finish_reason":null'
_POOLING_PATHS = (
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)

COMPLETIONS = ApiRoute(b"POST", "/v1/completions", "prompt", token_mark=_UNFINISHED)
CHAT = ApiRoute(b"POST", "/v1/chat/completions", "messages", token_mark=_UNFINISHED)
RESPONSES = ApiRoute(b"POST", "/v1/responses", "input", "max_output_tokens", token_mark=b".delta\ndata:")
MESSAGES = ApiRoute(b"POST", "/v1/messages", "messages", token_mark=b"event: content_block_delta\n")
MODELS = ApiRoute(b"GET", "/v1/models")
DETOKENIZE = ApiRoute(b"POST", "/detokenize")
MODEL = ApiRoute(b"GET", "/v1/models/ID")
STORED_RESPONSE = ApiRoute(b"GET", "/v1/responses/ID")
CANCEL_RESPONSE = ApiRoute(b"POST", "/v1/responses/ID/cancel")

ROUTES = {
    route.path.encode(): route
    for route in (
        *(COMPLETIONS, CHAT, RESPONSES, MESSAGES, MODELS, DETOKENIZE),
        *(ApiRoute(b"POST", path, "input", is_pooling=True) for path in _POOLING_PATHS),
        ApiRoute(b"POST", "/tokenize"),
        ApiRoute(b"POST", "/v1/messages/count_tokens"),
        ApiRoute(b"GET", "/version"),
    )
}


def route_with_id(path: bytes) -> ApiRoute | None:
    return next((route for route in (MODEL, CANCEL_RESPONSE, STORED_RESPONSE) if route.id_in(path)), None)
