"""ASGI middleware that counts each of the proxy's requests inside vLLM's server, and logs one line for it.

vLLM's own usage comes only with an answer's end, so a cancelled request has none. It also has one figure for
cached and loaded tokens, which covers one prompt of a batch and no embeddings. The proxy therefore gets a
tally: in a header of a whole answer, in a comment of a stream, and from PATH for a request that it has left.
"""

import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache
from time import monotonic
from typing import Any

from .guard import Message, Receive, Send

HEADER = b"x-pdctl-tally"  # in a request, a name for its tally; clients choose request ids, which can repeat
COMMENT = b": tally "
PATH = "/pdctl/tally"
KEPT = 4096  # of ended requests, for the proxy to ask for

logger = logging.getLogger("vllm.pdctl")


class Tally:
    def __init__(self) -> None:
        self.prompt = self.cached = self.loaded = self.answer = self.first_token_ms = 0
        self.began = monotonic()
        self.stats: list[Any] = []  # vLLM's, for each sequence

    def __bytes__(self) -> bytes:
        return b"%d %d %d %d %d" % (self.prompt, self.cached, self.loaded, self.answer, self.first_token_ms)

    def add(self, state: Any, core_output: Any) -> None:
        self.answer += len(core_output.new_token_ids)
        if not state.is_prefilling or state.request_index:  # the `n` answers to one prompt count it once
            return
        self.first_token_ms = self.first_token_ms or int((monotonic() - self.began) * 1000)
        self.prompt += state.prompt_len
        if sources := getattr(core_output, "prefill_stats", None):  # older releases lack it
            self.cached += sources.num_local_cached_tokens
            self.loaded += sources.num_external_cached_tokens

    def summary(self) -> str:
        waits = [each.scheduled_ts - each.queued_ts for each in self.stats if each.scheduled_ts]
        return (
            f"prompt={self.prompt} cached={self.cached} loaded={self.loaded} "
            f"computed={self.prompt - self.cached - self.loaded} answer={self.answer} "
            f"preemptions={sum(getattr(each, 'num_preemptions', 0) for each in self.stats)} "
            f"queue_ms={int(max(waits) * 1000) if waits else '-'} "
            f"first_token_ms={self.first_token_ms if self.prompt else '-'} "
            f"ms={int((monotonic() - self.began) * 1000)}"
        )


_current: ContextVar[Tally | None] = ContextVar("tally", default=None)


class CountRequests:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._tallies: dict[bytes, Tally] = {}
        self._ended: deque[bytes] = deque()
        if module := sys.modules.get("vllm.v1.engine.output_processor"):
            _follow_outputs(module)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        if not (name := headers.get(HEADER)):
            await self._app(scope, receive, send)
        elif scope["path"] == PATH:
            tally = self._tallies.get(name)
            await send({"type": "http.response.start", "status": 200 if tally else 404})
            await send({"type": "http.response.body", "body": bytes(tally) if tally else b""})
        else:
            tally = self._tallies[name] = Tally()
            reply, token = _Reply(tally, send), _current.set(tally)
            try:
                await self._app(scope, receive, reply.send)
            finally:
                _current.reset(token)
                self._ended.append(name)
                if len(self._ended) > KEPT:
                    self._tallies.pop(self._ended.popleft(), None)
                request_id = headers.get(b"x-request-id", b"-").decode(errors="replace")
                logger.info("id=%s status=%d %s", request_id, reply.status, tally.summary())


class _Reply:
    def __init__(self, tally: Tally, send: Send) -> None:
        self.status = 0
        self._tally, self._send = tally, send
        self._is_stream = False
        self._told_prompt = 0

    async def send(self, message: Message) -> None:
        tally = self._tally
        if message["type"] == "http.response.start":
            self.status, headers = message["status"], list(message.get("headers", ()))
            self._is_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
            if not self._is_stream:
                message = {**message, "headers": [*headers, (HEADER, bytes(tally))]}
        elif self._is_stream and tally.prompt != self._told_prompt and message.get("body"):
            self._told_prompt = tally.prompt
            message = {**message, "body": b"%b%b\n\n%b" % (COMMENT, bytes(tally), message["body"])}
        await self._send(message)


@cache
def _follow_outputs(module: Any) -> None:
    """A sequence's state is made in its request's task. Its outputs arrive in a task that all share."""
    create, process = module.RequestState.__init__, module.OutputProcessor.process_outputs

    def create_with_tally(state: Any, *args: Any, **kwargs: Any) -> None:
        create(state, *args, **kwargs)
        state.pdctl_tally = tally = _current.get()
        if tally and state.stats:
            tally.stats.append(state.stats)

    def count_and_process(processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        for core_output in outputs:
            state = processor.request_states.get(core_output.request_id)
            if tally := getattr(state, "pdctl_tally", None):
                tally.add(state, core_output)
        return process(processor, outputs, *args, **kwargs)

    module.RequestState.__init__ = create_with_tally
    module.OutputProcessor.process_outputs = count_and_process
