from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.bench.loadgen.client import EventReader
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from tests.bench.scripted import LAST_TOKEN, STREAM_HEAD, TOKEN, event

END, DONE = b"0\r\n\r\n", event(b"[DONE]")
USAGE = event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def read(*packets):
    reply = EventReader(RequestOutcome(BenchRequest(1, 1)))
    for second, packet in enumerate(packets):
        reply.feed(packet, second)
    reply.closed()
    return reply.outcome


def test_only_chunks_with_choices_are_stamped():
    empty = event({"choices": [{"text": ""}]})
    ping = b"8\r\n: ping\n\n\r\n"
    outcome = read(STREAM_HEAD, ping, empty, TOKEN, LAST_TOKEN, USAGE, DONE + END)
    assert (outcome.chunks, outcome.input_len, outcome.output_len, outcome.error) == ([2, 3, 4], 7, 3, "")


@given(st.lists(st.integers(0, 400)))
def test_packet_boundaries_change_nothing(cuts):
    data, cuts = STREAM_HEAD + TOKEN + LAST_TOKEN + USAGE + DONE + END, [0, *sorted(cuts), None]
    outcome = read(*(data[start:end] for start, end in pairwise(cuts)))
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
