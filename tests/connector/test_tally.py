import asyncio
import logging
import sys
from types import ModuleType, SimpleNamespace

import pytest

from pdctl.connector import tally


@pytest.fixture
def vllm(monkeypatch):
    """What the middleware uses of vLLM's output processor."""

    class RequestState:
        def __init__(self, request_index, prompt_len):
            self.request_index, self.prompt_len, self.is_prefilling = request_index, prompt_len, True
            self.stats = SimpleNamespace(queued_ts=1.0, scheduled_ts=1.25, num_preemptions=1)

    class OutputProcessor:
        def __init__(self):
            self.request_states = {}

        def process_outputs(self, outputs, timestamp=None):
            for output in outputs:
                if state := self.request_states.get(output.request_id):
                    state.is_prefilling = False

    module = ModuleType("vllm.v1.engine.output_processor")
    vars(module).update(RequestState=RequestState, OutputProcessor=OutputProcessor)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def serve(vllm, kind, *requests):
    """Two prompts of 100 tokens with two answers each, of 3 tokens a step. The replies to `requests`."""

    async def app(scope, receive, send):
        processor = vllm.OutputProcessor()
        processor.request_states = {name: vllm.RequestState(name % 2, 100) for name in range(4)}
        sources = SimpleNamespace(num_local_cached_tokens=16, num_external_cached_tokens=32)
        outputs = [
            SimpleNamespace(request_id=name, new_token_ids=[1, 2, 3], prefill_stats=sources)
            for name in range(5)
        ]
        processor.process_outputs(outputs, 0)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        for _ in range(2):
            await send({"type": "http.response.body", "body": b"data: a\n\n", "more_body": True})
            processor.process_outputs(outputs, 0)

    async def ask(middleware, path, name):
        sent = []

        async def send(message):
            sent.append(message)

        headers = [(b"x-request-id", b"abc"), *([(tally.HEADER, name)] if name else [])]
        await middleware({"type": "http", "path": path, "headers": headers}, None, send)
        return sent[0], b"".join(each["body"] for each in sent[1:])

    async def run():
        middleware = tally.CountRequests(app)
        return [await ask(middleware, *request) for request in requests]

    return asyncio.run(run())


def test_a_stream_gets_one_comment_and_its_last_tally_can_be_asked_for(vllm, caplog):
    caplog.set_level(logging.INFO, "vllm.pdctl")
    (_, stream), (_, last), (unknown, _), (_, plain) = serve(
        vllm, b"text/event-stream", ("/v1", b"1"), (tally.PATH, b"1"), (tally.PATH, b"2"), ("/v1", b"")
    )
    comment, _, events = stream.partition(b"\n\n")
    assert comment.startswith(b": tally 200 32 64 12 ") and events == plain == b"data: a\n\n" * 2
    assert last.startswith(b"200 32 64 36 ") and unknown["status"] == 404
    (line,) = caplog.messages
    counts = "prompt=200 cached=32 loaded=64 computed=104 answer=36 preemptions=4"
    assert line.startswith(f"id=abc status=200 {counts} queue_ms=250 first_token_ms=")


def test_a_whole_answer_gets_a_header(vllm):
    ((head, body),) = serve(vllm, b"application/json", ("/v1", b"1"))
    assert dict(head["headers"])[tally.HEADER].startswith(b"200 32 64 12 ") and b"tally" not in body
