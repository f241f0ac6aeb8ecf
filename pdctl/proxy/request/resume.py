"""Continuing a stream on another engine, from the token ids that the first one sent.

The continuation is always a completion whose prompt is the old prompt's ids and the answer's so far.
Nothing is tokenized or templated again, so nothing can shift.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from pdctl.proxy.request.body import Document, RequestBody
from pdctl.proxy.request.routes import CHAT, COMPLETIONS, DETOKENIZE, MODELS, ApiRoute

Ask = Callable[[ApiRoute, Document | None], Awaitable[Document]]

# Fields that mean the same after any number of tokens, on both routes.
_CARRIED = frozenset(
    (
        *("model", "stream", "stream_options", "temperature", "top_p", "top_k", "min_p", "logit_bias"),
        *("allowed_token_ids", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
        *("spaces_between_special_tokens", "include_stop_str_in_output", "cache_salt", "priority"),
        *("user", "request_id", "session_id", "stream_interval", "return_token_ids"),
        "repetition_penalty",  # it treats the prompt and the answer alike
    )
)
# Fields that are worked out anew, are already in the prompt's ids, or do not bear on the text.
_SPENT = frozenset(
    (
        *("max_tokens", "max_completion_tokens", "min_tokens", "prompt", "messages"),
        *("add_special_tokens", "add_generation_prompt", "continue_final_message", "chat_template"),
        *("chat_template_kwargs", "documents", "reasoning_effort", "truncate_prompt_tokens"),
        *("truncation_side", "parallel_tool_calls", "metadata", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
    )
)
_STATELESS = _CARRIED | _SPENT
# These count the answer's tokens, so they must be 0. Left out, they would become the model's defaults.
_PENALTIES = ("frequency_penalty", "presence_penalty")
# Any other field may carry state, unless it is null or empty, or has the value that turns it off.
_EMPTY: tuple[object, ...] = (None, "", [], {})
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty"), (1,)),
    **dict.fromkeys((*_PENALTIES, "top_logprobs", "echo", "use_beam_search"), (0,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}
_COMPLETION_LIMIT = 16  # the API's default
_STATED_LIMIT = re.compile(r"max_tokens=(\d+)")
_MAX_HELD_TOKENS = 8


class CannotResumeError(Exception):
    pass


def is_resumable(body: RequestBody) -> bool:
    document = body.document
    if (body.route is not COMPLETIONS and body.route is not CHAT) or body.is_batch or not body.is_text_only:
        return False
    for name in document.keys() - _STATELESS:
        value = document[name]
        is_off = value in _EMPTY or value in _OFF.get(name, ()) or (name == "logprobs" and value is False)
        if not is_off and not (name == "seed" and document.get("temperature") == 0):  # greedy draws nothing
            return False
    return True


class Transcript:
    """What a client has been sent, in the form that is cheapest to keep."""

    __slots__ = ("body", "first", "generated", "is_finished", "last", "prompt", "resumed_at")

    def __init__(self, body: RequestBody) -> None:
        self.body = body
        self.first: Document = {}  # the first chunk, whose id and time all others repeat
        self.prompt = b""  # ids, as a JSON list
        self.generated = bytearray()  # ids, each followed by a comma
        self.last = b""  # ends with the newest event that had a token
        self.is_finished = False
        self.resumed_at: int | None = None  # how many tokens of the answer are in the engine's prompt

    def note(self, chunk: Document, event: bytes) -> bool:
        """Takes the ids out of a chunk. False if they are missing, so that the stream cannot be resumed."""
        hide = not self.body.document.get("return_token_ids")
        self.first = self.first or chunk
        is_complete = True
        for holder in (chunk, *chunk["choices"]):
            if prompt := holder.get("prompt_token_ids"):
                if hide or self.prompt:
                    holder["prompt_token_ids"] = None
                self.prompt = self.prompt or orjson.dumps(prompt)
        for choice in chunk["choices"]:
            if ids := choice.get("token_ids"):
                self.generated += orjson.dumps(ids)[1:-1] + b","
                self.last = event
            elif choice.get("text") or (choice.get("delta") or {}).get("content"):
                is_complete = False
            if hide and "token_ids" in choice:
                choice["token_ids"] = None
            self.is_finished |= choice.get("finish_reason") is not None
        return is_complete and bool(self.prompt)

    def relabel(self, chunk: Document) -> None:
        """Makes a continuation's chunk look like the stream's own."""
        chunk.update({name: self.first[name] for name in ("id", "object", "created") if name in self.first})
        if self.body.route is CHAT:
            for choice in chunk["choices"]:
                choice["delta"] = {"content": choice.pop("text", "")}
                choice.pop("prompt_token_ids", None)
        if usage := chunk.get("usage"):
            usage["prompt_tokens"] -= self.resumed_at
            usage["completion_tokens"] += self.resumed_at
            details = usage.get("prompt_tokens_details") or {}
            if details.get("cached_tokens"):  # the answer so far may be among them
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])

    def closing_events(self, cache_figures: Document) -> bytes:
        """The end of a stream whose engine died after its last token."""
        done = b"data: [DONE]\n\n"
        if not (self.body.document.get("stream_options") or {}).get("include_usage"):
            return done
        prompt, generated = self.prompt.count(b",") + 1, self.generated.count(b",")
        chunk = {name: self.first.get(name) for name in ("id", "object", "created", "model")}
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated}
        return b"data: %b\n\n%b" % (
            orjson.dumps({**chunk, "choices": [], "usage": usage | cache_figures}),
            done,
        )

    async def continuation(self, ask: Ask) -> RequestBody:
        document = self.body.document
        try:
            prompt = orjson.loads(self.prompt)
            generated = await self._delivered_tokens(ask)
            limit = document.get("max_completion_tokens") or document.get("max_tokens")
            if not limit and self.body.route is CHAT:
                limit = await self._default_limit(ask, len(prompt))
            fields = {
                name: document[name] for name in (*_CARRIED, *_PENALTIES) if document.get(name) is not None
            }
            fields["prompt"] = prompt + generated
            fields["max_tokens"] = int(limit or _COMPLETION_LIMIT) - len(generated)
            fields["min_tokens"] = max(int(document.get("min_tokens") or 0) - len(generated), 0)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CannotResumeError(f"an engine's answer had an unknown form ({error!r})") from None
        self.resumed_at = len(generated)
        self.generated = bytearray(b"".join(b"%d," % token for token in generated))
        return RequestBody(COMPLETIONS, orjson.dumps(fields))

    async def _delivered_tokens(self, ask: Ask) -> list[int]:
        """The answer's ids, without any at the end that are half a character, whose text is still unsent."""
        generated: list[int] = orjson.loads(b"[%b]" % bytes(self.generated[:-1]))
        choice = orjson.loads(self.last.rstrip().rpartition(b"\n")[2].removeprefix(b"data:"))["choices"][0]
        text = choice.get("text")
        if "delta" in choice:
            text = choice["delta"].get("content")
            if text is None or any(choice["delta"].get(name) for name in ("reasoning", "reasoning_content")):
                raise CannotResumeError("the engine's reasoning parser had state")
        if text and len(choice["token_ids"]) == 1:
            return generated
        for end in range(len(generated), max(len(generated) - _MAX_HELD_TOKENS, 0), -1):
            tail = generated[max(end - _MAX_HELD_TOKENS, 0) : end]
            decoded = await ask(DETOKENIZE, {"model": self.body.document.get("model"), "tokens": tail})
            if not decoded["prompt"].endswith("\ufffd"):
                break
        else:
            if len(generated) > _MAX_HELD_TOKENS:
                raise CannotResumeError("it stopped inside a character")
            end = 0
        if end < len(generated) and self.body.document.get("return_token_ids"):
            raise CannotResumeError("it stopped inside a character, whose first ids were sent")
        return generated[:end]

    async def _default_limit(self, ask: Ask, prompt_tokens: int) -> int:
        """A chat's limit if it sets none: the model's own default, or else the rest of the context.

        No route shows that default, but vLLM states the limit when it refuses a `min_tokens` above it.
        """
        impossible = self.body.document | {"min_tokens": 2**31 - 1, "stream": False, "stream_options": None}
        if stated := _STATED_LIMIT.search((await ask(CHAT, impossible))["error"]["message"]):
            return int(stated[1])
        models: list[dict[str, Any]] = (await ask(MODELS, None))["data"]
        return (
            min(int(model["max_model_len"]) for model in models if model.get("max_model_len")) - prompt_tokens
        )
