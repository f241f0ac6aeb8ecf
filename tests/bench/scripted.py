"""An OpenAI-style server whose timings are known: `python -m tests.bench.scripted TTFT_MS GAP_MS`."""

import asyncio
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter

import httptools
import orjson
import uvloop

MODEL = "scripted"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def event(document):
    data = b"data: %b\n\n" % (document if isinstance(document, bytes) else orjson.dumps(document))
    return b"%x\r\n%b\r\n" % (len(data), data)


TOKEN = event({"choices": [{"index": 0, "text": " a", "finish_reason": None}]})


def last_token(text, is_chat):
    content = {"delta": {"content": text}} if is_chat else {"text": text}
    return event({"choices": [{"index": 0, **content, "finish_reason": "length"}]})


LAST_TOKEN = last_token(" a", is_chat=False)


def common_length(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


@dataclass
class Script:
    ttft: float = 0.0
    gap: float = 0.0
    prefill_per_token: float = 0.0  # prompts wait for one another
    max_model_len: int = 4096
    key: str | None = None
    paths: tuple = ("/v1/completions", "/v1/chat/completions")
    strict: bool = False  # refuses token ids, and fields that OpenAI does not have
    faults: dict = field(default_factory=dict)  # by the request's number: cut, error, hang or 500
    counts_tokens: bool = False  # it serves vLLM's counters, and keeps text prompts in a prefix cache
    tokens: Counter = field(default_factory=Counter)  # by vLLM's name for their source
    cache: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    url: str = ""
    connections: int = 0
    streams: int = 0
    most_streams: int = 0
    busy_until: float = 0.0


class Connection(asyncio.Protocol):
    def __init__(self, script):
        self.script, self.parser = script, httptools.HttpRequestParser(self)
        script.connections += 1

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.arrived, self.path, self.body, self.headers = perf_counter(), url.decode(), b"", {}

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.body += body

    def reply(self, status, document):
        body = orjson.dumps(document if status == 200 else {"error": {"message": document}})
        head = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self.transport.write(head % (status, len(body)) + body)

    def on_message_complete(self):
        script = self.script
        if script.key and self.headers.get("authorization") != f"Bearer {script.key}":
            return self.reply(401, "wrong key")
        if self.path == "/v1/models":
            entry = {"id": MODEL, "root": MODEL, "max_model_len": script.max_model_len}
            return self.reply(200, {"data": [entry]})
        if self.path == "/metrics" and script.counts_tokens:
            series = 'vllm:prompt_tokens_by_source_total{source="%s"} %d\n'
            text = "".join(series % count for count in script.tokens.items()).encode()
            return self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)
            )
        if self.path not in script.paths:
            return self.reply(404, "no such route")
        body = orjson.loads(self.body)
        prompt = body["prompt"] if "prompt" in body else " ".join(m["content"] for m in body["messages"])
        if body["model"] != MODEL:
            return self.reply(404, "no such model")
        if script.strict and ("ignore_eos" in body or not isinstance(prompt, str)):
            return self.reply(400, "unknown field")
        # A start token goes in front of a text, and a template around a chat.
        added = 1 if "prompt" in body else 7 * len(body["messages"])
        length = len(prompt.split()) + added if isinstance(prompt, str) else len(prompt)
        if length + (body.get("max_tokens") or 1) > script.max_model_len:
            return self.reply(400, "too long")
        self.last_token = last_token(f" answer{len(script.bodies)}", "messages" in body)
        fault = script.faults.get(len(script.bodies))
        script.bodies.append(body)
        if fault == "500":
            return self.reply(500, "it <b>broke</b>")
        cached = 0
        if script.counts_tokens and isinstance(prompt, str):
            cached = max((common_length(prompt.split(), old) for old in script.cache), default=0)
            cached -= cached % 8
            script.cache.append(prompt.split())
        script.tokens.update(local_cache_hit=cached, local_compute=length - cached)
        script.busy_until = (
            max(script.busy_until, self.arrived) + (length - cached) * script.prefill_per_token
        )
        script.streams += 1
        script.most_streams = max(script.most_streams, script.streams)
        self.transport.write(STREAM_HEAD)
        usage = {"prompt_tokens": length, "completion_tokens": body.get("max_tokens") or 1}
        self.at(script.busy_until + script.ttft, 1, usage, fault)

    def at(self, due, *state):
        """Times are absolute, so that one late token does not delay the next."""
        asyncio.get_running_loop().call_later(max(0, due - perf_counter()), self.token, due, *state)

    def token(self, due, number, usage, fault):
        if self.transport.is_closing() or (fault and number == 2):
            self.script.streams -= 1
            if fault == "cut":
                self.transport.close()
            elif fault == "error":
                self.transport.write(event({"error": {"message": "engine died"}}) + b"0\r\n\r\n")
        elif number < usage["completion_tokens"]:
            self.transport.write(TOKEN)
            self.at(due + self.script.gap, number + 1, usage, fault)
        else:
            self.script.streams -= 1
            end = event({"choices": [], "usage": usage}) + event(b"[DONE]")
            self.transport.write(self.last_token + end + b"0\r\n\r\n")


@contextmanager
def scripted(**settings):
    script, loop = Script(**settings), uvloop.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: Connection(script), "127.0.0.1", 0, backlog=4096)
    )
    script.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield script
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


if __name__ == "__main__":
    ttft, gap, per_token = (float(value) / 1000 for value in [*sys.argv[1:], 0][:3])
    with scripted(ttft=ttft, gap=gap, prefill_per_token=per_token) as running:
        print(running.url, flush=True)
        sys.stdin.read()
