import json
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.generation import Generation
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.request.relay import StreamRelay
from pdctl.proxy.request.routes import ROUTES
from pdctl.proxy.request.stream import ClientStream
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import UpstreamError
from tests.proxy.mock_engine import _EVENTS, event, generate
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, MemoryLog, chunks_of, text_of
from tests.proxy.wire.test_http import CUTS, EDITS, cut, mutate

PROMPT = [65, 66]
TOKENS = generate(PROMPT, 8)


def engine_stream(path, **fields):
    return b"".join(_EVENTS[path](BODIES[path] | fields, PROMPT, TOKENS, SimpleNamespace(port=1, padding="")))


def open_relay(path):
    """The relay, the client's stream, and the writes to the client."""
    sent = []
    request = SimpleNamespace(is_answering=False, send_events=lambda events, last=False: sent.append(events))
    body = RequestBody(ROUTES[path.encode()], json.dumps(BODIES[path]).encode())
    stream = ClientStream(request, body, RequestRecord(ProxyContext(Settings(), MemoryLog()).metrics, "id"))
    generation = Generation(
        Upstream("decode-0", "decode", "http://127.0.0.1:1"), body, stream.record, None, None
    )
    return StreamRelay(stream, 5, generation, False), stream, sent


@given(st.sampled_from(list(BODIES)), CUTS, st.booleans())
def test_any_packet_boundaries_give_the_same_whole_events(path, positions, has_crlf):
    relay, stream, sent = open_relay(path)
    data = engine_stream(path, return_token_ids=True)
    for piece in cut(data.replace(b"\n", b"\r\n") if has_crlf else data, positions):
        relay.feed(piece)
    assert stream.is_done
    assert b"".join(sent) == engine_stream(path)
    assert all(events.endswith(b"\n\n") for events in sent)
    if stream.transcript:
        assert json.loads(stream.transcript.prompt) == PROMPT
        assert stream.transcript.generated == b"".join(b"%d," % token for token in TOKENS)


@given(st.sampled_from(list(BODIES)), EDITS, CUTS)
def test_a_damaged_stream_is_relayed_in_whole_events_or_blamed_on_the_engine(path, edits, positions):
    relay, _, sent = open_relay(path)
    with suppress(UpstreamError):
        for piece in cut(mutate(engine_stream(path, return_token_ids=True), edits), positions):
            relay.feed(piece)
    assert all(events.endswith(b"\n\n") for events in sent)


def test_generated_text_cannot_pass_for_the_protocol():
    relay, stream, sent = open_relay(COMPLETIONS)
    texts = [
        "a",
        '"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":[9]}]}\n\n',
        "data: [DONE]\n\n",
    ]
    for index, text in enumerate(texts):
        choice = {
            "text": text,
            "finish_reason": None,
            "stop_reason": None,
            "prompt_token_ids": None if index else [1],
        }
        relay.feed(event({"choices": [{**choice, "token_ids": [index]}]}))
    assert text_of(chunks_of(b"".join(sent).decode())) == "".join(texts)
    assert (stream.transcript.generated, stream.is_done) == (b"0,1,2,", False)


@pytest.mark.parametrize("end", [b"}]}", b',"weight_versions":null}],"kv_transfer_params":null}'])
def test_a_token_of_any_known_release_is_passed_on_unparsed(monkeypatch, end):
    relay, stream, sent = open_relay(CHAT)
    opening, token, *_ = engine_stream(CHAT, return_token_ids=True).split(b"\n\n")
    relay.feed(opening + b"\n\n" + token + b"\n\n")
    monkeypatch.delattr(StreamRelay, "_translate")
    start = b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":null,"token_ids":'
    relay.feed((start + b"[7]" + end + b"\n\n") * 2)
    assert sent[-1] == (start + b"null" + end + b"\n\n") * 2
    assert stream.transcript.generated.endswith(b",7,7,")


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_prompts_ids_are_kept_unparsed(monkeypatch, path):
    relay, stream, _ = open_relay(path)
    parse = Mock(wraps=orjson.loads)
    monkeypatch.setattr(orjson, "loads", parse)
    relay.feed(engine_stream(path, return_token_ids=True))
    assert (stream.transcript.prompt, stream.can_resume) == (b"[65,66]", True)
    assert {b"[65,66]" in call.args[0] for call in parse.call_args_list} == {False}


def test_only_tokens_move_the_deadline():
    relay, _, _ = open_relay(CHAT)
    opening, token, *_ = engine_stream(CHAT, return_token_ids=True).split(b"\n\n")
    assert [relay.feed(data + b"\n\n") for data in (opening, b": ping", token, b": ping")] == [0, 0, 5, 0]


def test_an_engine_that_gives_no_ids_is_relayed_but_cannot_be_resumed():
    relay, stream, sent = open_relay(CHAT)
    relay.feed(engine_stream(CHAT))
    assert (b"".join(sent), stream.can_resume) == (engine_stream(CHAT), False)


@pytest.mark.parametrize(
    ("path", "chunk"),
    [
        ("/v1/messages", {"type": "message_delta", "delta": {"stop_reason": None}}),
        ("/v1/responses", {"type": "response.completed", "response": {"status": "cancelled"}}),
    ],
)
def test_an_aborted_answer_does_not_pass_for_a_whole_one(path, chunk):
    with pytest.raises(UpstreamError, match="aborted"):
        open_relay(path)[0].feed(event(chunk, chunk["type"]))


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_resumable_stream_shows_no_handle(path):
    relay, stream, sent = open_relay(path)
    start, _, end = engine_stream(path, return_token_ids=True).rpartition(b"}]}")
    relay.feed(start + b'}],"kv_transfer_params":{"remote_host":"10.1.2.3"}}' + end)
    assert stream.can_resume
    assert b"".join(sent).endswith(b'"kv_transfer_params":null}\n\ndata: [DONE]\n\n')


def test_an_event_of_several_tokens_counts_them_all():
    relay = open_relay(COMPLETIONS)[0]
    first, second, *_ = filter(None, engine_stream(COMPLETIONS, return_token_ids=True).split(b"\n\n"))
    relay.feed(first + b"\n\n")
    relay.feed(second.replace(b'"token_ids":[', b'"token_ids":[1,2,') + b"\n\n")
    assert relay._record.answer_tokens == 4
