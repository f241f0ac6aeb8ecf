import asyncio
import json
import re

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.errors import UpstreamError
from pdctl.proxy.wire.server import HttpServer
from tests.proxy.rig import rig

POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
BODY = b'{"prompt":"hello"}'
PLAIN = POST + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n5\r\n%b\r\nd;x=y\r\n%b\r\n0\r\nA: b\r\n\r\n" % (
    BODY[:5],
    BODY[5:],
)
UPGRADE = PLAIN.replace(b"Host", b"Connection: Upgrade\r\nUpgrade: h2c\r\nHost")


def sized(body):
    return POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


async def read_response(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(
        await reader.readexactly(int(re.search(rb"length: (\d+)", head)[1]))
    )


REFUSALS = {
    "declared too large": (POST + b"Content-Length: 200000000\r\n\r\n", 413),
    "sent too large": (sized(b"x" * 8_000_000), 413),
    "chunked too large": (POST + b"Transfer-Encoding: chunked\r\n\r\n500000\r\n" + b"x" * 0x500000, 413),
    "too many values": (sized(b'{"prompt":[' + b"[]," * 1_100_000 + b"[]]}"), 413),
    "huge header": (POST + b"A: " + b"x" * 70_000 + b"\r\n\r\n", 431),
    "endless header": (POST + b"A: " + b"x" * 500_000, 431),
    "many headers": (POST + b"".join(b"H%d: x\r\n" % index for index in range(300)) + b"\r\n", 431),
    "length and chunks": (POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
    "two lengths": (POST + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{} ", 400),
    "negative length": (POST + b"Content-Length: -1\r\n\r\n", 400),
    "other coding": (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
    "space before colon": (POST + b"Content-Length : 2\r\n\r\n{}", 400),
    "not HTTP": (b"\x16\x03\x01\x02\x00", 400),
    "tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 405),
    "compressed": (POST + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}", 415),
    "unwanted upload": (b"POST /other HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n", 404),
    "not JSON": (sized(b"{"), 400),
    "not UTF-8": (sized(b'{"prompt":"\xff"}'), 400),
    "not an object": (sized(b"[]"), 400),
    "deep": (sized(b'{"a":' + b"[" * 300 + b"]" * 300 + b"}"), 400),
    "very deep": (sized(b"[" * 100_000), 400),
    "stalled head": (POST, 408),
    "stalled body": (PLAIN[:-1], 408),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_bad_requests_get_an_openai_error_and_reach_no_engine(case):
    data, wanted = REFUSALS[case]
    async with rig(0, 0, 1, max_body=4_000_000, upload_timeout=0.01 if wanted == 408 else 60) as proxy:
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        writer.write(data)
        status, body = await read_response(reader)
        assert status == body["error"]["code"] == wanted
        assert proxy["unified-0"].bodies == []
        writer.transport.abort()


async def test_one_connection_takes_pipelined_chunked_and_expecting_requests():
    async with rig() as proxy:
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        writer.write(PLAIN + CHUNKED + b"GET /other HTTP/1.1\r\n\r\n" + UPGRADE)
        assert [(await read_response(reader))[0] for _ in range(4)] == [200, 200, 404, 200]
        writer.write(POST + b"Expect: 100-continue\r\nConnection: close\r\nContent-Length: 18\r\n\r\n")
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(BODY)
        assert (await read_response(reader))[0] == 200
        assert await reader.read() == b""
        assert [body["prompt"] for body in proxy["decode-0"].bodies] == ["hello"] * 4
        writer.close()


async def test_json_of_any_shape_never_breaks_the_proxy():
    fields = (
        "prompt",
        "messages",
        "stream",
        "stream_options",
        "n",
        "max_tokens",
        "vllm_xargs",
        "stop",
        "cache_salt",
    )
    async with rig(2, 1) as proxy:
        for engine in proxy.engines.values():
            engine.fault = 400
        for path in ("/v1/completions", "/v1/chat/completions"):
            for name in fields:
                for value in (None, 1.5, "x", [], [None], [[]], {"a": [1]}, [{"content": [1]}]):
                    assert (await proxy.post(path, **{"stream": True, name: value})).status == 400


class Transport:
    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data

    def can_write_eof(self):
        return True

    def get_extra_info(self, name): ...

    def pause_reading(self): ...

    resume_reading = write_eof = close = pause_reading


def serve(pieces):
    """What a server that echoes bodies writes, when it is fed these pieces."""

    async def echo(request):
        request.refuse(request.refusal) if request.refusal else request.respond(200, request.body)

    async def run():
        connection, transport = HttpServer(echo, lambda request: None, 1000)(), Transport()
        connection.connection_made(transport)
        for piece in pieces:
            connection.data_received(piece)
            while connection.task:
                await connection.task
        await asyncio.sleep(0)  # an answer's end leaves at the loop's next turn
        return transport.written

    return uvloop.run(run())


def cut(data, positions):
    bounds = sorted({0, len(data), *(position % (len(data) + 1) for position in positions)})
    return [data[start:end] for start, end in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007


def mutate(data, edits):
    for position, removed, inserted in edits:
        position %= len(data) + 1
        data = data[:position] + inserted + data[position + removed :]
    return data


CUTS = st.lists(st.integers(0, 10_000), max_size=12)
NOISE = st.binary(max_size=3) | st.sampled_from([b"\r\n", b"\n\n", b"0", b" ", b'"', b"null", b"[", b"}"])
EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 6), NOISE), min_size=1, max_size=3)
PIPELINES = st.lists(st.sampled_from([PLAIN, CHUNKED, UPGRADE]), min_size=1, max_size=3)


@given(PIPELINES, CUTS)
def test_requests_survive_any_packet_boundaries(requests, positions):
    assert serve(cut(b"".join(requests), positions)).count(b"\r\n\r\n" + BODY) == len(requests)


@given(PIPELINES, EDITS, CUTS)
def test_damaged_requests_are_judged_alike_in_any_packets_and_nothing_follows_a_refusal(
    requests, edits, positions
):
    data = mutate(b"".join(requests), edits)
    whole, split = (
        re.findall(rb"HTTP/1.1 (\d+) \w+[ \w]*\r\ncontent-type", serve(pieces))
        for pieces in ([data], cut(data, positions))
    )
    assert whole == split
    assert set(whole[:-1]) <= {b"200"}


REPLIES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n4\r\ndone\r\n0\r\n\r\n",
    b"HTTP/1.0 200 OK\r\n\r\ndone",
]


@given(st.sampled_from(REPLIES), st.none() | EDITS)
def test_any_reply_is_read_or_blamed_on_the_engine(reply, edits):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(mutate(reply, edits or []))
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            pool = ConnectionPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            try:
                body = (await asyncio.wait_for(pool.request(b"GET /", b"", b"", 60), 60)).body
            except UpstreamError:
                body = None
            assert not pool.busy
            pool.abort("done")
            return body

    assert uvloop.run(run()) == b"done" or edits
