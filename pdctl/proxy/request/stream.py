"""The client's side of a streamed answer, which outlives any one engine's."""

from collections.abc import Callable

import orjson

from pdctl.proxy.request.body import Document, RequestBody
from pdctl.proxy.request.keep_alive import is_codex
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.request.resume import Transcript, is_resumable
from pdctl.proxy.request.routes import MESSAGES, RESPONSES
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest


class ClientStream:
    cache_figures: Document | None = None  # of the prefill that computed the client's prompt
    on_first_token: Callable[[], object] | None = None  # of the current attempt

    def __init__(self, request: HttpRequest, body: RequestBody, record: RequestRecord) -> None:
        self.request = request
        self.body = body
        self.record = record
        self.asks_for_ids = is_resumable(body)
        self.transcript: Transcript | None = None
        self.can_resume = False
        self.is_done = False  # the client has its last event

    def begin_attempt(self) -> None:
        """Forgets an earlier engine's events, unless the client has had any."""
        if self.asks_for_ids and not self.request.is_answering:
            self.transcript, self.can_resume = Transcript(self.body), True

    def end(self, events: bytes) -> None:
        self.is_done = True
        self.request.send_events(events, last=True)
        self.record.count()  # now, since the client may scrape before the engine ends its reply

    def end_with_error(self, error: HttpError) -> None:
        """In the form that each API's official client raises."""
        if self.body.route is MESSAGES:
            kind = error.fields["type"] if error.status < 500 else "api_error"
            fields: Document = {"type": "error", "error": {"type": kind, "message": error.message}}
        elif self.body.route is RESPONSES and is_codex(self.request):
            # It reads errors only from this event, and tries again unless the code says otherwise.
            code = "server_error" if error.status >= 500 or error.status == 429 else "invalid_prompt"
            failure = {"status": "failed", "error": {"code": code, "message": error.message}}
            fields = {"type": "response.failed", "response": failure}
        elif self.body.route is RESPONSES:
            fields = {
                "type": "error",
                "code": error.fields["type"],
                "message": error.message,
                "error": error.fields,
            }
        else:
            self.end(b"data: %b\n\ndata: [DONE]\n\n" % error.body)
            return
        self.end(b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), orjson.dumps(fields)))
