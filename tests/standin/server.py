"""The stand-in's API server."""

import argparse
import json
import math
import os
import signal
import sys
import threading
import time
import uuid
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.standin import worker
from tests.standin.faults import fault

TOKEN_SECONDS = float(os.environ.get("STANDIN_TOKEN_SECONDS", 0.005))
POOLING_PATHS = ("/pooling", "/v1/embeddings")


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

    def refuse(self, status, message):
        self.reply(json.dumps({"error": {"message": message, "code": status}}), status)

    def do_GET(self):
        core, arguments = self.server.core, self.server.arguments
        if self.path == "/v1/models":
            base = arguments.served_model_name
            cards = [{"id": name, "max_model_len": arguments.max_model_len, "parent": None} for name in base]
            cards += [{"id": name, "parent": base[0]} for name in self.server.adapters]
            return self.reply(json.dumps({"object": "list", "data": cards}))
        counts = {**core.counts, 'vllm:num_requests_running{engine="0"}': len(core.running)}
        self.reply("".join(f"{name} {value}\n" for name, value in counts.items()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        base, adapters = self.server.arguments.served_model_name, self.server.adapters
        if self.path.endswith("_lora_adapter") and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1":
            return self.change_adapter(body["lora_name"], body.get("lora_path"))
        if body.get("model", base[0]) not in (*base, *adapters):
            return self.refuse(404, f"The model `{body['model']}` does not exist.")
        if self.path == "/detokenize":
            return self.reply(json.dumps({"prompt": text_of(body["tokens"])}))
        if self.path == "/tokenize":
            return self.reply(json.dumps({"tokens": tokens_of(body["prompt"])}))
        if self.path not in (POOLING_PATHS if self.server.is_pooling else ("/v1/completions",)):
            return self.refuse(404, "Not Found")
        if self.server.is_pooling:
            return self.pool(body["input"])
        prompt = tokens_of(body["prompt"])
        if (sampler := fault("no-sampler")) and body.get("temperature"):
            return self.refuse(500, sampler.read_text())
        if fault("refuse") and "logprobs" not in body:
            return self.refuse(500, "refused")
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
            if not core.running:
                with suppress(ConnectionError):
                    core.call("empty_step")

    def change_adapter(self, name, path):
        adapters = self.server.adapters
        if self.path == "/v1/unload_lora_adapter":
            if not adapters.pop(name, None):
                return self.refuse(404, f"The lora adapter '{name}' cannot be found.")
        elif name in adapters:
            return self.refuse(400, f"The lora adapter '{name}' has already been loaded.")
        elif not (self.server.arguments.enable_lora and is_adapter(path)) or fault("no-adapter"):
            return self.refuse(404, f"Loading lora {name} failed: No adapter found for {path}")
        else:
            adapters[name] = path
        return self.reply("Success")

    def pool(self, texts):
        core, data = self.server.core, []
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            id = uuid.uuid4().hex
            core.running.add(id)
            try:
                core.call("begin", id, tokens_of(text), {})
                vector = [math.nan if fault("nan") else core.call("step", id) / 1000 for _ in range(4)]
            finally:
                core.running.discard(id)
            data.append({"index": index, "data" if self.path == "/pooling" else "embedding": vector})
        self.reply(json.dumps({"object": "list", "data": data}))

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


def tokens_of(prompt):
    is_text = isinstance(prompt, str)
    return [zlib.crc32(word.encode()) % 1000 for word in prompt.split()] if is_text else prompt


def is_adapter(path):
    return Path(path, "adapter_config.json").exists()


def read_adapter(word):
    if "=" in word and "," not in word:
        return word.split("=", 1)
    return json.loads(word)["name"], json.loads(word)["path"]


def text_of(tokens):
    return "".join(f" w{token}" for token in tokens)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--model", default="")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument(
        "--max-model-len", type=lambda text: int(text) if text.isdecimal() else 2048, default=2048
    )
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--lora-modules", nargs="+", type=read_adapter, default=[])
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
    for name, path in arguments.lora_modules:
        if not is_adapter(path):
            sys.exit(f"ValueError: Loading lora {name} failed: No adapter found for {path}")
    print("init engine took 0 s")
    arguments.served_model_name = arguments.served_model_name or [arguments.model]
    server = Server((arguments.host, arguments.port), Handler)
    server.core, server.arguments, server.adapters = core, arguments, dict(arguments.lora_modules)
    model_config = Path(arguments.model, "config.json")
    server.is_pooling = model_config.exists() and '"BertModel"' in model_config.read_text()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # vLLM, too, drops what is in flight
    server.serve_forever()
