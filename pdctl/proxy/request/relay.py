"""Relaying one engine's event stream. Only whole events reach the client, so another engine can go on."""

import re
from time import monotonic

import orjson

from pdctl.connector import tally
from pdctl.proxy.request.body import Document
from pdctl.proxy.request.generation import Generation
from pdctl.proxy.request.replies import ENGINE_DEAD, cut_prompt_ids, hide_transfer_fields
from pdctl.proxy.request.routes import CHAT, MESSAGES
from pdctl.proxy.request.stream import ClientStream
from pdctl.proxy.request.usage import replace_figures
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import UpstreamError, UpstreamFault
from pdctl.proxy.wire.server import StreamSource
from pdctl.units import MIB

MAX_PENDING = 256 * MIB  # an echoed prompt with log-probabilities is one event
_NEWLINE = ord("\n")  # `in` finds a number far sooner than bytes
_FINISHED = b'"finish_reason":"'
_OPENINGS = ("response.created", "response.in_progress", "message_start")
_ENDINGS = ("response.completed", "response.incomplete", "message_stop")


def _token_ending(before: bytes) -> tuple[re.Pattern[bytes], bytes]:
    """How vLLM ends a token's event when asked for ids, and how it does when not."""
    end = rb'(?:,"weight_versions":null)?\}\](?:,"kv_transfer_params":null)?\}\n\n'  # both since vLLM 0.33
    return re.compile(rb'%b"token_ids":\[([\d,]+)\](?=%b)' % (before, end)), before + b'"token_ids":null'


_COMPLETION_ENDING = _token_ending(b'"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,')
_CHAT_ENDING = _token_ending(b'"finish_reason":null,')


class StreamRelay:
    """Events that only carry a token are recognised by their bytes. Only the others are parsed."""

    def __init__(
        self,
        stream: ClientStream,
        gap_timeout: float,
        generation: Generation,
        is_early: bool,
        hides_usage: bool = False,
    ) -> None:
        stream.begin_attempt()
        self._stream = stream
        self._request = stream.request
        self._transcript, self._record = stream.transcript, stream.record
        self._route = route = stream.body.route
        self._gap_timeout = gap_timeout
        self._generation = generation
        self._with_ids, self._without_ids = _CHAT_ENDING if route is CHAT else _COMPLETION_ENDING
        self._shows_ids = bool(stream.body.document.get("return_token_ids"))
        self._partial = bytearray()
        self._held: list[bytes] = []  # events before the first token: while they wait, a retry is still free
        self._is_flowing = False  # past the first token, with events that need no relabelling
        self._is_early = is_early  # the next token is prefill's, which decode sends before it reads the KV
        self._hides_usage = hides_usage  # which the proxy has asked for, and the client has not
        self._has_ended = False

    def accepts(self, reply: HttpReply) -> bool:
        return reply.status == 200 and reply.content_type.startswith(b"text/event-stream")

    def attach(self, source: StreamSource | None) -> None:
        if self._has_ended:  # the client's connection may be on its next request
            return
        connection = self._request.connection
        connection.source = source
        if source and connection.is_congested:
            source.pause()

    def feed(self, data: bytes) -> float:
        if self._is_flowing and not self._partial and (tokens := self._pass_tokens(data)):
            self._request.send_events(tokens)
            return self._gap_timeout
        if self._has_ended:
            return 0
        ready, record = self._held, self._record
        has_data = False  # vLLM's keep-alive comments go on with a frozen worker
        try:
            for event in self._whole_events(data):
                if shown := (self._is_flowing and self._pass_tokens(event)) or self._translate(event):
                    ready.append(shown)
                has_data |= not event.startswith(b":")
                if self._has_ended:
                    break
        finally:  # what came before an error is in the transcript, so the client must get it
            if record.first_token_at and ready:
                if self._has_ended:  # now, since the next turn may come before the engine ends its reply
                    self._generation.end()
                send = self._stream.end if self._has_ended else self._request.send_events
                send(b"".join(ready))
                ready.clear()
        return self._gap_timeout if has_data and record.first_token_at else 0

    def _pass_tokens(self, events: bytes) -> bytes:
        """The client's copy, if these are whole events with a token each and nothing else."""
        transcript = self._transcript
        count = events.count(b"\n\n")
        if transcript is None or not self._stream.can_resume:
            is_plain = events.endswith(b"\n\n") and events.count(self._route.token_mark) == count
            if not is_plain or (transcript and b'ids":[' in events):
                return b""
            self._record.add_tokens(count)
            return events
        parts = self._with_ids.split(events)
        if not events.endswith(b"\n\n") or len(parts) != 2 * count + 1:
            return b""
        ids = b",".join(parts[1::2]) + b","
        transcript.generated += ids
        transcript.last = events
        self._record.add_tokens(ids.count(b","))  # with speculation, an event has several
        return events if self._shows_ids else self._without_ids.join(parts[::2])

    def _note_first_token(self) -> None:
        record = self._record
        if record.stage != "decode":
            record.enter("decode")
        record.first_token_at, record.has_begun = record.first_token_at or monotonic(), True
        self._generation.note_first_token()
        if self._stream.on_first_token:
            self._stream.on_first_token()

    def _whole_events(self, data: bytes) -> list[bytes]:
        pending = self._partial
        pending += data
        if len(pending) > MAX_PENDING:
            raise UpstreamError(UpstreamFault.ERROR, "it sent an endless event")
        if _NEWLINE not in data:
            return []
        data, transcript = bytes(pending), self._transcript
        if transcript and not (transcript.prompt or self._shows_ids):
            data, transcript.prompt = cut_prompt_ids(data)
        *events, rest = data.replace(b"\r\n", b"\n").split(b"\n\n")
        events = [event + b"\n\n" for event in events]
        pending[:] = self._hold_finishing(events) + rest if self._hides_usage else rest
        return events

    def _hold_finishing(self, events: list[bytes]) -> bytes:
        """Takes out those that wait for the fingerprint, which vLLM has moved from them to the usage.

        An answer that ends before its request's others gets the engine's last one, so that it need not wait.
        """
        known, waiting = self._generation.engine.system_fingerprint, b""
        for index in reversed(range(len(events))):
            if _FINISHED not in (event := events[index]):
                if b"data:" in event and self._route.token_mark not in event:  # the usage, or another end
                    break
            elif known is None or index == len(events) - 1:
                waiting = events.pop(index) + waiting
            else:
                events[index] = _stamped(event, known)
        return waiting

    def _translate(self, event: bytes) -> bytes:
        before, found, payload = event.partition(b"data:")
        if not found or before[-1:] not in (b"", b"\n"):
            if not event.startswith(tally.COMMENT):
                return event  # another comment
            self._generation.note_tally(event)
            return b""
        if payload.strip() == b"[DONE]":
            if not self._is_flowing:
                self._note_first_token()
            self._has_ended, self._is_flowing = True, False
            return event
        try:
            chunk = orjson.loads(payload)
            if self._hides_usage and chunk.get("usage") and self._hide_usage(chunk):
                return b""
            return b"%bdata: %b\n\n" % (before, orjson.dumps(chunk)) if self._review(chunk, event) else event
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            self._stream.can_resume = False
            raise UpstreamError(
                UpstreamFault.ERROR, f"it sent a malformed event ({type(error).__name__})"
            ) from None

    def _hide_usage(self, chunk: Document) -> bool:
        if chunk.get("choices"):  # this engine gives usage to everyone
            self._hides_usage = False
            return False
        self._generation.note_usage(chunk["usage"])
        fingerprint = self._generation.engine.system_fingerprint = chunk.get("system_fingerprint") or ""
        self._held[:] = (_stamped(each, fingerprint) if _FINISHED in each else each for each in self._held)
        return True

    def _review(self, chunk: Document, event: bytes) -> bool:
        """Follows the stream's state. True if the chunk was changed."""
        kind = chunk.get("type")
        if chunk.get("error") or kind in ("error", "response.failed"):
            code = (chunk.get("error") or chunk).get("code")
            if not (type(code) is int and 400 <= code < 500):
                # On the messages route vLLM garbles the cause, so assume the worst.
                has_died = ENGINE_DEAD in event or self._route is MESSAGES
                raise UpstreamError(
                    UpstreamFault.LOST if has_died else UpstreamFault.ERROR,
                    "it reported an error in a stream",
                )
            self._stream.can_resume = False  # the request's own fault, which the client should see
        if _is_cut_short(chunk, kind):
            raise UpstreamError(UpstreamFault.ERROR, "it aborted the request")
        transcript = self._transcript
        is_resumed = transcript is not None and transcript.resumed_at is not None
        if self._is_flowing or not _is_opening(chunk):
            if self._is_early:
                self._is_early, record = False, self._record
                record.first_token_at = record.first_token_at or monotonic()
            elif not self._is_flowing:
                self._note_first_token()
                self._is_flowing = not is_resumed
            if count := _tokens_in(chunk) if "choices" in chunk else event.count(self._route.token_mark):
                self._record.add_tokens(count)
        answer = chunk.get("response") or chunk.get("message") or chunk
        if "usage" in answer and not chunk.get("choices"):  # beside a choice, it is that choice's alone
            self._generation.note_usage(answer["usage"])
        is_changed = hide_transfer_fields(answer)
        if transcript and "choices" in chunk:
            is_changed = True
            if is_resumed:
                transcript.relabel(chunk)
                event = orjson.dumps(chunk)
            self._stream.can_resume &= transcript.note(chunk, event)
            if transcript.prompt and not self._record.prompt_tokens:
                self._generation.note_prompt(transcript.prompt.count(b",") + 1)
        elif kind in _ENDINGS:
            self._has_ended, self._is_flowing = True, False
        if self._stream.cache_figures:
            is_changed |= replace_figures(answer, self._stream.cache_figures)
        return is_changed


def _stamped(event: bytes, fingerprint: str) -> bytes:
    if not fingerprint or b'"system_fingerprint":' in event:
        return event
    return b'%b,"system_fingerprint":%b}\n\n' % (event[:-3], orjson.dumps(fingerprint))


def _tokens_in(chunk: Document) -> int:
    """A choice without ids counts as one, until the usage corrects it."""
    count = 0
    for choice in chunk["choices"]:
        count += 1 if (ids := choice.get("token_ids")) is None else len(ids)
    return count


def _is_cut_short(chunk: Document, kind: object) -> bool:
    """An engine that shuts down ends its streams as if they were complete."""
    for choice in chunk.get("choices") or ():
        if choice.get("finish_reason") in ("abort", "error"):
            return True
    if kind == "message_delta":
        return not chunk["delta"].get("stop_reason")
    return kind == "response.completed" and chunk.get("response", {}).get("status") == "cancelled"


def _is_opening(chunk: Document) -> bool:
    if not chunk.get("choices"):
        return chunk.get("type") in _OPENINGS
    choice = chunk["choices"][0]
    if choice.get("token_ids") or choice.get("finish_reason"):
        return False
    delta = choice.get("delta") or {}
    return "role" in delta and not any(delta[name] for name in delta if name != "role")
