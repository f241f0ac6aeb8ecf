"""One engine's work on an answer, and what routing learns from it."""

import re

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.upstreams.backlog import PromptJob
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.upstreams.usage import Hold

_PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d{1,9})')  # `input_tokens` may leave out cached ones
_ANSWER_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,9})')


class Generation:
    __slots__ = (
        "_body",
        "_engine",
        "_has_begun",
        "_hold",
        "_job",
        "_lease",
        "answer_tokens",
        "prompt_tokens",
    )

    def __init__(
        self, engine: Upstream, body: RequestBody, job: PromptJob | None, lease: Hold | None
    ) -> None:
        self.prompt_tokens = 0  # until an engine says
        self.answer_tokens = 0
        self._engine, self._body, self._lease = engine, body, lease
        self._has_begun = False
        self._job = job  # in the engine's backlog, if it has to compute the prompt
        self._hold = engine.usage.hold("request", body.kv_tokens)

    def note_first_token(self) -> None:
        """It shows that the prompt is computed, or that decode has read its blocks."""
        if self._has_begun or not self._hold.is_held:
            return
        self._has_begun = True
        self._engine.cache.add(self._body.prompt)
        if self._lease:
            self._lease.release()
        if self._job:
            self._engine.backlog.finish(self._job, is_timed=True)

    def note_usage(self, data: bytes) -> None:
        if (start := data.rfind(b'"usage"')) < 0:
            return
        if not self.prompt_tokens and (found := _PROMPT_TOKENS.search(data, start)):
            self.prompt_tokens = int(found[1])
        if found := _ANSWER_TOKENS.search(data, start):
            self.answer_tokens = int(found[1])

    def note_whole_answer(self, data: bytes) -> None:
        self._has_begun = True
        self.note_usage(data)
        if self._job:
            self._engine.backlog.finish(self._job, is_timed=self.answer_tokens == 1)

    def end(self) -> None:
        """Only the first call counts."""
        if not self._hold.is_held:
            return
        self._hold.release()
        if self._job:
            self._engine.backlog.finish(self._job)
        if self._has_begun:
            prompt = self._body.prompt
            self._engine.cache.add(prompt, (self.prompt_tokens or prompt.tokens, self.answer_tokens))
            if self._engine.disk:
                self._engine.disk.add(prompt, self._engine.fingerprint)
