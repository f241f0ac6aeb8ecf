"""The stand-in's API server."""

import argparse
import json
import os
import sys
import threading
import time
import uuid
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.standin import worker
from tests.standin.faults import fault

TOKEN_SECONDS = float(os.environ.get("STANDIN_TOKEN_SECONDS", 0.005))


class Core:
    def __init__(self, options):
        self.process, self.lock = worker.spawn("EngineCore", options), threading.Lock()
        self.counts, self.running = {}, set()
        self.call(None)

    def call(self, *request):
        with self.lock:
            reply = worker.call(self.process, json.dumps(request) + "\n")
        if not reply:
            raise ConnectionError("the engine is dead")
        result, self.counts = json.loads(reply)
        return result


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        core = self.server.core
        counts = {**core.counts, "vllm:num_requests_running": len(core.running)}
        self.reply("".join(f"{name} {value}\n" for name, value in counts.items()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            return self.reply(json.dumps({"prompt": text_of(body["tokens"])}))
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = [zlib.crc32(word.encode()) % 1000 for word in prompt.split()]
        if self.path == "/tokenize":
            return self.reply(json.dumps({"tokens": prompt}))
        if (sampler := fault("no-sampler")) and body.get("temperature"):
            return self.reply(json.dumps({"error": {"message": sampler.read_text(), "code": 500}}), 500)
        if fault("refuse") and "logprobs" not in body:
            return self.reply('{"error": {"message": "refused", "code": 500}}', 500)
        id, core = uuid.uuid4().hex, self.server.core
        core.running.add(id)
        try:
            handle = core.call("begin", id, prompt, body.get("kv_transfer_params") or {})
            tokens = (time.sleep(TOKEN_SECONDS) or core.call("step", id) for _ in range(body["max_tokens"]))
            self.stream(body, prompt, tokens) if body.get("stream") else self.answer(list(tokens), handle)
        except ConnectionError:
            self.close_connection = True
        finally:
            core.running.discard(id)

    def answer(self, tokens, handle):
        logprobs = {"tokens": list(map(str, tokens)), "top_logprobs": [{token: -0.1} for token in tokens]}
        choice = {"index": 0, "text": text_of(tokens), "logprobs": logprobs, "finish_reason": "length"}
        self.reply(json.dumps({"choices": [choice], "kv_transfer_params": handle}))

    def stream(self, body, prompt, tokens):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for count, token in enumerate(tokens, 1):
            choice = {"index": 0, "text": text_of([token]), "token_ids": [token]}
            choice["finish_reason"] = "length" if count == body["max_tokens"] else None
            choice["prompt_token_ids"] = prompt if count == 1 else None
            self.chunk(f"data: {json.dumps({'id': 'cmpl', 'choices': [choice]})}\n\n")
        self.chunk("data: [DONE]\n\n")
        self.chunk("")

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        with suppress(ConnectionError):
            raise


def text_of(tokens):
    return "".join(f" w{token}" for token in tokens)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    parser.add_argument("--kv-transfer-config", type=json.loads)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=0)
    parser.add_argument("--die", action="store_true")
    arguments, _ = parser.parse_known_args()
    config = arguments.kv_transfer_config
    roles = {"kv_producer": "prefill", "kv_consumer": "decode"}
    os.environ["STANDIN_ROLE"] = roles[config["kv_role"]] if config else "unified"
    print("non-default args: {}")
    sizes = {"ranks": arguments.tensor_parallel_size, "kv_bytes": arguments.kv_cache_memory_bytes}
    core = Core({"config": config, **sizes})
    print("Starting to load model")
    while fault("slow-start"):
        time.sleep(0.05)
    if crash := fault("crash"):
        sys.exit(crash.read_text())
    if arguments.die:
        sys.exit("ValueError: this flag is fatal")
    print("init engine took 0 s")
    server = Server(("127.0.0.1", arguments.port), Handler)
    server.core = core
    server.serve_forever()
