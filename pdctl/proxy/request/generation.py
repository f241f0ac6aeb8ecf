"""One engine's work on an answer: what it adds to the request's counts, and what routing learns from it."""

from pdctl.connector import tally
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.request.usage import counts_of, read_tally, usage_in
from pdctl.proxy.upstreams.backlog import PromptJob
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.upstreams.usage import Hold
from pdctl.proxy.wire.client import HttpReply, fetch

TALLY_SECONDS = 1.5  # within the time that a stopping proxy gives its background tasks


class Generation:
    __slots__ = (
        *("_body", "_earlier", "_has_begun", "_hold", "_is_first", "_job", "_lease", "_record"),
        "engine",
    )

    def __init__(
        self,
        engine: Upstream,
        body: RequestBody,
        record: RequestRecord,
        job: PromptJob | None,
        lease: Hold | None,
    ) -> None:
        self.engine, self._body, self._record, self._lease = engine, body, record, lease
        self._earlier = record.answer_tokens  # which a continuation has in its prompt
        self._is_first = not record.prompt_tokens  # a later engine finds cached what this request computed
        self._has_begun = False
        self._job = job  # in the engine's backlog, if it has to compute the prompt
        self._hold = engine.usage.hold("request", body.kv_tokens)
        record.loaded_tokens = record.prompt_tokens if lease else 0  # unless the engine's tally says

    def note_first_token(self) -> None:
        """It shows that the prompt is computed, or that decode has read its blocks."""
        if self._has_begun or not self._hold.is_held:
            return
        self._has_begun = True
        self.engine.cache.add(self._body.prompt)
        if self._lease:
            self._lease.release()
        if self._job:
            self.engine.backlog.finish(self._job, is_timed=True)

    def note_prompt(self, tokens: int, cached: int = 0) -> None:
        if self._is_first:
            self._record.note_prompt(tokens, 0 if self._lease else cached)

    def note_usage(self, usage: object) -> None:
        prompt, cached, answer = counts_of(usage)
        self.note_prompt(prompt, cached)
        if answer:
            self._record.answer_tokens = self._earlier + answer

    def note_tally(self, text: bytes, *, is_last: bool = False) -> None:
        """A stream's is ahead of its events, so only the last one tells the answer's length."""
        prompt, cached, loaded, answer, first_token_ms = read_tally(text)
        if not prompt:
            return
        record = self._record
        self.note_prompt(prompt, cached + loaded)
        record.loaded_tokens = loaded
        if is_last:
            record.answer_tokens = self._earlier + answer
            if not self._body.is_stream:
                record.backdate("transfer" if self._lease else "prefill", first_token_ms)

    async def ask_for_tally(self, headers: bytes) -> None:
        """For an answer that was cut short, which has no usage."""
        text = await fetch(self.engine.url, b"GET " + tally.PATH.encode(), headers, TALLY_SECONDS)
        self.note_tally(text or b"", is_last=True)

    def note_whole_answer(self, reply: HttpReply) -> None:
        if reply.tally:
            self.note_tally(reply.tally, is_last=True)
        is_bytes = reply.content_type == b"application/octet-stream"  # embeddings, described in a header
        self.note_usage(usage_in(reply.headers if is_bytes else reply.body))
        self._has_begun = not self._body.route.is_pooling
        if self._job:
            self.engine.backlog.finish(
                self._job, is_timed=self._record.answer_tokens == 1 or self._body.route.is_pooling
            )

    def end(self) -> None:
        """Only the first call counts."""
        if not self._hold.is_held:
            return
        self._hold.release()
        if self._job:
            self.engine.backlog.finish(self._job)
        if self._has_begun:
            prompt, record, earlier = self._body.prompt, self._record, self._earlier
            length = record.prompt_tokens + earlier if record.prompt_tokens else prompt.tokens
            self.engine.cache.add(prompt, (length, record.answer_tokens - earlier))
            if self.engine.disk:
                self.engine.disk.add(prompt, self.engine.fingerprint)
