"""Mock engines that answer at once, in vLLM's own format, at the least cost that Python allows.

Run as a process: it prints its ports, and serves until it is terminated.
"""

import asyncio
import re
from collections.abc import Iterator
from typing import cast

import httptools
import uvloop

ENGINES = 4
TOKEN_SECONDS = 0.02
CROWD = 2000  # streams of the model `crowd` stall after one token, until so many have begun
CROWD_SECONDS = 60

_LIMIT = re.compile(rb'"max_tokens": ?(\d+)')
_HEAD = b'{"id":"cmpl-%b","object":"text_completion","created":1700000000,"model":"mock",' % (b"0" * 32)
_CHOICE = (
    b'"choices":[{"index":0,"text":" tok","logprobs":null,"finish_reason":%b,"stop_reason":null,'
    b'"prompt_token_ids":%b,"token_ids":%b}]'
)
_USAGE = b',"usage":{"prompt_tokens":1000,"total_tokens":1001,"completion_tokens":1},"kv_transfer_params":%b}'
_HANDLE = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[[1,2,3,4,5,6,7,8]],'
    b'"remote_engine_id":"mock","remote_host":"127.0.0.1","remote_port":5600,"tp_size":1}'
)
_PROMPT_IDS = str(list(range(10_000, 11_000))).replace(" ", "").encode()


def _whole(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _token(reason: bytes, prompt_ids: bytes, ids: bytes) -> bytes:
    return _chunk(_HEAD + _CHOICE % (reason, prompt_ids, ids) + b"}")


_ANSWER = _HEAD + _CHOICE % (b'"length"', b"null", b"null") + _USAGE
_PREFILLED, _DECODED = _whole(_ANSWER % _HANDLE), _whole(_ANSWER % b"null")
_MODELS = _whole(b'{"object":"list","data":[{"id":"mock"},{"id":"crowd"}]}')
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = _chunk(b"[DONE]") + b"0\r\n\r\n"
# A stream's only write, or else its first, middle and last; without and with token ids.
_WRITES = [
    (
        _STREAM_HEAD + _token(b'"length"', prompt_ids, ids) + _END,
        _STREAM_HEAD + _token(b"null", prompt_ids, ids),
        _token(b"null", b"null", ids),
        _token(b'"length"', b"null", ids) + _END,
    )
    for prompt_ids, ids in ((b"null", b"null"), (_PROMPT_IDS, b"[12345]"))
]

Streams = dict["Connection", Iterator[bytes]]


class Connection(asyncio.Protocol):
    def __init__(self, streams: Streams, crowd: Streams) -> None:
        self._streams, self._crowd = streams, crowd
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._streams.pop(self, None)
        self._crowd.pop(self, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        body = b"".join(self._pieces)
        self._pieces.clear()
        if b'"do_remote_decode":true' in body or b'"do_remote_decode": true' in body:
            self.transport.write(_PREFILLED)
        elif not body:  # the list of models, which also does for a health check
            self.transport.write(_MODELS)
        elif b"remote_block_ids" not in body and b'"direct"' not in body:
            # A proxy that skips the KV transfer must not look fast.
            self.transport.write(b"HTTP/1.1 400 No Handle\r\ncontent-length: 0\r\n\r\n")
        elif b'"stream":true' in body or b'"stream": true' in body:
            only, first, middle, last = _WRITES[b"return_token_ids" in body]
            between = int(_LIMIT.findall(body)[0]) - 2
            self.transport.write(only if between < 0 else first)
            if between >= 0:
                batch = self._crowd if b'"crowd"' in body else self._streams
                batch[self] = iter([middle] * between + [last])
        else:
            self.transport.write(_DECODED)


async def serve() -> None:
    loop = asyncio.get_running_loop()
    streams: Streams = {}
    crowd: Streams = {}
    servers = [
        await loop.create_server(lambda: Connection(streams, crowd), "127.0.0.1", 0, backlog=4096)
        for _ in range(ENGINES)
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    waited = 0.0
    while True:  # one step of a batch: a token for every stream
        await asyncio.sleep(TOKEN_SECONDS)
        waited = waited + TOKEN_SECONDS if crowd else 0
        if len(crowd) >= CROWD or waited > CROWD_SECONDS:
            streams.update(crowd)
            crowd.clear()
        for connection, writes in list(streams.items()):
            if data := next(writes, None):
                connection.transport.write(data)
            else:
                del streams[connection]


if __name__ == "__main__":
    uvloop.run(serve())
