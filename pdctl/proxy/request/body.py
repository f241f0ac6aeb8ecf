"""A request's JSON: what routing needs to know of it, and the bodies that engines get."""

import json
import re
from functools import cached_property
from typing import Any

import orjson

from pdctl.proxy.callers import Caller
from pdctl.proxy.request.prompt import BYTES_PER_TOKEN, Prompt, as_rendered
from pdctl.proxy.request.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiRoute
from pdctl.proxy.wire.errors import HttpError

Document = dict[str, Any]

MAX_VALUES = 2_000_000  # parsed, each takes many times the bytes that it was written in
KEPT_BYTES = 65_536
# These tell an engine where to connect and what to read. vLLM takes them from `vllm_xargs` too.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")

# orjson reads an integer of over 64 bits as a float, and writes that with such an exponent.
_HUGE_NUMBER = re.compile(rb"e\+\d{2,3}[,\]}]")
_PLUS = ord("+")

_PREFILL_PARAMS = {"do_remote_decode": True}
_OFFERING_PARAMS = {**_PREFILL_PARAMS, "offer_first_token": True}
_MOONCAKE_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
# One handle cannot describe several sequences, and stored responses live in one engine.
# Truncation can depend on the token limit, so prefill would compute another prompt than decode has.
_ONE_ENGINE_ONLY = frozenset(
    ("use_beam_search", "prompt_embeds", "background", "previous_response_id", "truncate_prompt_tokens")
)
_RARE_FIELDS = _ONE_ENGINE_ONLY.union(
    ("n", "best_of", "echo", "prompt_logprobs", "min_tokens", "max_completion_tokens", "truncation")
)
_CLIENT_TOOLS = ("function", "custom", "namespace")  # of /v1/responses; the engine runs all others
# Clients vary these when they send a request again.
_INCIDENTAL_FIELDS = frozenset(
    (
        *("user", "safety_identifier", "request_id", "session_id", "metadata", "store", "service_tier"),
        *("priority", "cache_salt", "prompt_cache_key", "seed", "stream", "stream_options"),
    )
)


def _exact_integer(text: str) -> int | orjson.Fragment:
    number = int(text)
    return number if -(2**63) <= number < 2**64 else orjson.Fragment(text)


def load_exactly(data: bytes) -> Any:
    """Slower than orjson, which then writes integers of any size back as they were."""
    return json.loads(data, parse_int=_exact_integer)


def model_of(document: Document) -> str:
    model = document.get("model")
    return model if type(model) is str else ""


def parse_body(
    body: bytes, caller: Caller | None = None, *, is_response: bool = False, is_exact: bool = False
) -> tuple[Document, bytes]:
    """The document without transfer fields, and its JSON. Engines never see a client's own bytes."""
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise HttpError(413, f"The body holds over {MAX_VALUES:,} JSON values.")
    try:
        document = load_exactly(body) if is_exact else orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if type(document) is not dict:
        raise HttpError(400, "The body must be a JSON object.")
    extra = document.get("vllm_xargs")
    for name in TRANSFER_FIELDS:
        document.pop(name, None)
        if type(extra) is dict:
            extra.pop(name, None)
    if caller:
        caller.claim(document, is_response=is_response)
    try:
        data = orjson.dumps(document)
    except orjson.JSONEncodeError:
        raise HttpError(400, "The body is nested over 254 levels deep.") from None
    if _PLUS in data and not is_exact and _HUGE_NUMBER.search(data):
        return parse_body(body, caller, is_response=is_response, is_exact=True)
    return document, data


class RequestBody:
    def __init__(self, route: ApiRoute, data: bytes, caller: Caller | None = None) -> None:
        document, data = parse_body(data, caller, is_response=route is RESPONSES)
        self.route, self.document, self.caller = route, document, caller
        self.size = len(data)
        self.kv_tokens = 0  # the space that admission keeps for it
        self.is_batch = False  # of several prompts
        # Kept for the first engine that generates, if it is small and fields can be appended to it.
        self._json = data if 2 < self.size < KEPT_BYTES and "return_token_ids" not in document else b""
        self.is_stream = bool(document.get("stream"))
        prompt = document.get(route.prompt_field)
        self.model = model_of(document)
        self.is_text_only = route is COMPLETIONS or _is_text(document.get("messages"))
        # vLLM's chat route takes prefill's token ids in place of templating and tokenizing again.
        self.can_reuse_tokens = (
            route is CHAT
            and self.is_text_only
            and not (document.get("echo") or document.get("return_prompt_text"))
        )
        if route.is_pooling:  # as an empty prompt, it counts against no cache and is never split
            self.is_stream, self.tokens, self.can_split = False, 0, False
            self.prompt = Prompt({}, [], is_chat=False)
            return
        if route is not COMPLETIONS:
            self.tokens = self.size // BYTES_PER_TOKEN  # tools and instructions are prompt too
        else:
            if type(prompt) is list and prompt and type(prompt[0]) is not int:
                self.is_batch, prompt = len(prompt) > 1, prompt[0]
            self.tokens = len(prompt) if type(prompt) is list else self.size // BYTES_PER_TOKEN
        self.can_split = bool(prompt) and not self.is_batch and self._allows_split()
        if route is MESSAGES:
            document = as_rendered(document)
            prompt = document.get("messages")
        self.prompt = Prompt(document, prompt, is_chat=route is not COMPLETIONS)

    @cached_property
    def fingerprint(self) -> int:
        """Equal for one caller's requests that ask for the same work. Valid within this process."""
        work = {k: v for k, v in self.document.items() if v is not None and k not in _INCIDENTAL_FIELDS}
        return hash(
            (
                self.caller and self.caller.secret,
                self.route.path,
                orjson.dumps(work, option=orjson.OPT_SORT_KEYS),
            )
        )

    @property
    def answer_limit(self) -> int:
        """Of a chat that may be split; 0 if it sets none."""
        return self.document.get("max_completion_tokens") or self.document.get("max_tokens") or 0

    @property
    def omits_usage(self) -> bool:
        """Whether it is a stream that has no usage unless the proxy asks. A malformed one is left alone."""
        if self.document.get("stream") is not True or not (self.route is CHAT or self.route is COMPLETIONS):
            return False
        options = self.document.get("stream_options")
        return options is None or (type(options) is dict and options.get("include_usage") in (None, False))

    def prefill_body(self, connector: str, *, offers_token: bool = False) -> bytes:
        document = self.document.copy()
        document["stream"] = False
        document[self.route.limit_field] = 1
        document.pop("stream_options", None)
        document.pop("min_tokens", None)
        document.pop("seed", None)  # with one, a prompt of several steps kills vLLM's V1 runner on CPUs
        if "max_completion_tokens" in document:
            document["max_completion_tokens"] = 1
        if self.route is RESPONSES:
            document["store"] = False
        elif self.can_reuse_tokens:
            document["return_token_ids"] = True
        elif type(thinking := document.get("thinking")) is dict and thinking.get("type") == "enabled":
            del document["thinking"]  # vLLM refuses a budget over the limit, and it shapes no prompt
        document.update(prefill_fields(connector))
        if offers_token and connector == "tmpfs":
            document["kv_transfer_params"] = _OFFERING_PARAMS
            if self.document.get("min_tokens"):  # the token must be one that decode could have drawn
                document["min_tokens"] = 1
        return orjson.dumps(document)

    def decode_body(
        self,
        prefilled: Document | None,
        *,
        reuse_tokens: bool,
        with_token_ids: bool,
        with_usage: bool = False,
    ) -> bytes:
        """The original request, with the handle in prefill's reply if there is one."""
        added: Document = {"return_token_ids": True} if with_token_ids else {}
        if with_usage:
            added["stream_options"] = {"include_usage": True}
        if prefilled:
            handle = prefilled["kv_transfer_params"]
            if reuse_tokens:
                handle = {**handle, "prompt_token_ids": prefilled["prompt_token_ids"]}
            added["kv_transfer_params"] = handle
        data, self._json = self._json, b""
        if not data or (with_usage and "stream_options" in self.document):
            return orjson.dumps(self.document | added)
        return b",".join((data[:-1], orjson.dumps(added)[1:])) if added else data

    def _allows_split(self) -> bool:
        """Also false when a field that prefill never sees is malformed: one engine then gives the error."""
        document = self.document
        if not _is_count(document.get(self.route.limit_field), 1):
            return False
        if document.get("stream_options") is not None and not self.is_stream:
            return False
        if "tools" in document and not self._tools_allow_split():
            return False
        if _RARE_FIELDS.isdisjoint(document):
            return True
        # Decode skips the prompt, so it has no log-probabilities for it.
        scores_prompt = document.get("prompt_logprobs") is not None or (
            document.get("echo") and (document.get("logprobs") is not None or self.route is CHAT)
        )
        return (
            not scores_prompt
            and not any(map(document.get, _ONE_ENGINE_ONLY))
            and document.get("truncation") != "auto"
            and document.get("n") in (None, 1)
            and document.get("best_of") in (None, 1)
            and _is_count(document.get("max_completion_tokens"), 1)
            and _is_count(document.get("min_tokens"), 0)
        )

    def _tools_allow_split(self) -> bool:
        tools, choice = self.document["tools"], self.document.get("tool_choice")
        if self.route is MESSAGES:  # vLLM would parse prefill's one token as a forced call's arguments
            return not (type(choice) is dict and choice.get("type") in ("tool", "any"))
        if self.route is RESPONSES and type(tools) is list:
            # Each turn of the engine's own tool loop would use the handle again, after its blocks are freed.
            return all(type(tool) is dict and tool.get("type") in _CLIENT_TOOLS for tool in tools)
        return True


def _is_count(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)


def _is_text(messages: object) -> bool:
    """Whether token ids say all about them, which they do not for images or sound."""
    if type(messages) is not list:
        return False
    for message in messages:
        if type(message) is not dict:
            return False
        parts = message.get("content")
        if type(parts) is list and not all(
            type(part) is dict and part.get("type") == "text" for part in parts
        ):
            return False
    return True


def prefill_fields(connector: str) -> Document:
    """What makes a request prefill's half of a split one. The canary sends the same."""
    if connector == "mooncake":
        return {"min_tokens": 1, "kv_transfer_params": _MOONCAKE_PARAMS}
    return {"kv_transfer_params": _PREFILL_PARAMS}
