import asyncio
import json
from itertools import pairwise
from unittest.mock import AsyncMock, Mock, patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.proxy.wire.client import UpstreamConnection
from tests.proxy.mock_engine import MODEL

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def event(document):
    """As one chunk of an HTTP body."""
    data = b"data: %b\n\n" % (document if isinstance(document, bytes) else json.dumps(document).encode())
    return b"%x\r\n%b\r\n" % (len(data), data)


TOKEN, LAST_TOKEN = (event({"choices": [{"text": " a", "finish_reason": end}]}) for end in (None, "length"))
END, DONE = b"0\r\n\r\n", event(b"[DONE]")
USAGE = event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def read(*packets):
    """A server sends these and closes the connection. The clock shows the number of the packet."""

    async def exchange():
        client = StreamClient(BenchServer("http://127.0.0.1:1", MODEL), 60)
        connection = UpstreamConnection(client.pool)
        connection.connection_made(Mock(is_closing=lambda: False))
        outcome = RequestOutcome(BenchRequest(1, 1))
        with patch.object(client.pool, "_connect", AsyncMock(return_value=connection)):
            sending = asyncio.create_task(client.send(b"{}", outcome))
            await asyncio.sleep(0)
        for second, packet in enumerate(packets):
            with patch("pdctl.bench.loadgen.client.perf_counter", return_value=second):
                connection.data_received(packet)
        connection.connection_lost(None)
        await sending
        return outcome

    return asyncio.run(exchange())


def test_only_chunks_with_choices_are_stamped():
    empty = event({"choices": [{"text": ""}]})
    ping = b"8\r\n: ping\n\n\r\n"
    outcome = read(STREAM_HEAD, ping, empty, TOKEN, LAST_TOKEN, USAGE, DONE + END)
    assert (outcome.chunks, outcome.input_len, outcome.output_len, outcome.error) == ([2, 3, 4], 7, 3, "")


@given(st.lists(st.integers(0, 400)))
def test_packet_boundaries_change_nothing(cuts):
    data, cuts = STREAM_HEAD + TOKEN + LAST_TOKEN + USAGE + DONE + END, [0, *sorted(cuts), None]
    outcome = read(*filter(None, (data[start:end] for start, end in pairwise(cuts))))
    assert (len(outcome.chunks), outcome.completion_tokens, outcome.error) == (2, 3, "")


def test_a_body_that_ends_with_its_connection_and_has_crlf_lines():
    body = b'data:{"choices":[{"finish_reason":"stop"}]}\r\n\r\n'
    outcome = read(b"HTTP/1.0 200 OK\r\n\r\n", body)
    assert (outcome.chunks, outcome.error) == ([1], "")


@pytest.mark.parametrize(
    ("tail", "error"),
    [
        (TOKEN, "cut"),
        (TOKEN + END, "cut"),
        (LAST_TOKEN, "cut"),
        (TOKEN + event({"error": {"message": "died\x1b[2J"}}) + DONE + END, "error event: died"),
        (TOKEN + event({"object": "error", "message": "old style"}) + DONE + END, "old style"),
        (TOKEN + b"d\r\nevent: error\n\r\n" + event(b"named") + DONE + END, "error event: named"),
        (event({"choices": [{"finish_reason": "abort"}]}) + DONE + END, "abort"),
        (TOKEN + event(b"{oops") + DONE + END, "not an OpenAI-style"),
        (event([1]) + DONE + END, "not an OpenAI-style"),
        (DONE + END, "no streamed token"),
    ],
)
def test_a_200_can_be_a_failure(tail, error):
    outcome = read(STREAM_HEAD, tail)
    assert error in outcome.error
    assert outcome.error.isprintable()


def test_other_replies():
    assert read(b"HTTP/1.1 503 -\r\nContent-Length: 4\r\n\r\nbusy").error == "HTTP 503: busy"
    assert read(b"SSH-2.0\r\n").error == "the reply is not HTTP"
    assert "before any reply" in read().error
