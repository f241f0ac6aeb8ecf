"""The stand-in's API server."""

import argparse
import importlib.util
import json
import math
import os
import signal
import sys
import threading
import time
import uuid
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.standin import worker
from tests.standin.access import Access
from tests.standin.faults import fault

TOKEN_SECONDS = float(os.environ.get("STANDIN_TOKEN_SECONDS", 0.005))
LOGPROB = -0.1
POOLING_PATHS = ("/pooling", "/v1/embeddings")


class Core:
    """One data-parallel rank."""

    def __init__(self, rank, ranks, options):
        suffix = f"_DP{rank}" if ranks > 1 else ""
        env = {**os.environ, "STANDIN_RANK": suffix.lower()}
        self.process = worker.spawn(
            f"EngineCore{suffix}", {**options, "data_rank": rank, "suffix": suffix}, env
        )
        self.lock, self.counts, self.requests = threading.Lock(), {}, set()
        self.running, self.finished, self.used_at = 0, 0, 0
        self.lengths = Counter()  # vLLM's histograms of finished requests

    def call(self, *request):
        with self.lock:
            reply = worker.call(self.process, json.dumps(request) + "\n")
            if not reply:
                raise ConnectionError("the engine is dead")
            result, self.counts = json.loads(reply)
            # As in vLLM, the gauge changes only when a step ends. It is 0 all through an idle engine's first.
            if request[0] in ("step", "empty_step"):
                self.running = len(self.requests)
        return result

    @contextmanager
    def request(self, prompt_tokens=0, answer_tokens=0):
        self.requests.add(id := uuid.uuid4().hex)
        self.used_at = time.monotonic()
        try:
            yield id
        finally:
            self.requests.discard(id)
            self.running, self.finished = min(self.running, len(self.requests)), self.finished + 1
            self.lengths["vllm:request_prompt_tokens_count"] += 1
            self.lengths["vllm:request_prompt_tokens_sum"] += prompt_tokens
            self.lengths["vllm:request_generation_tokens_sum"] += answer_tokens
            if not self.requests:
                with suppress(ConnectionError):
                    self.call("empty_step")

    def metrics(self):
        own = {"vllm:num_requests_running": self.running, "vllm:request_success_total": self.finished}
        return {**self.counts, **self.lengths, **own}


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

    def is_refused(self):
        if status := self.server.access.refusal(self.command, self.path, self.headers):
            self.reply('{"error":"Unauthorized"}', status)
        return status

    def do_GET(self):
        if self.is_refused():
            return None
        arguments = self.server.arguments
        if self.path == "/v1/models":
            base = arguments.served_model_name
            cards = [{"id": name, "max_model_len": arguments.max_model_len, "parent": None} for name in base]
            cards += [{"id": name, "parent": base[0]} for name in self.server.adapters]
            return self.reply(json.dumps({"object": "list", "data": cards}))
        for_each_rank = (
            f'{name}{{engine="{rank}"}} {value}\n'
            for rank, core in enumerate(self.server.cores)
            for name, value in core.metrics().items()
        )
        return self.reply("".join(for_each_rank))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_refused():
            return None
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
        cores, rank = self.server.cores, self.headers.get("X-data-parallel-rank", "")
        if rank.isdecimal() and int(rank) >= len(cores):
            return self.refuse(400, f"data_parallel_rank {rank} is out of range [0, {len(cores)}).")
        core = (
            cores[int(rank)] if rank.isdecimal() else min(cores, key=lambda c: (len(c.requests), c.used_at))
        )
        if self.server.is_pooling:
            return self.pool(core, body["input"])
        prompt = tokens_of(body["prompt"])
        if (sampler := fault("no-sampler")) and body.get("temperature"):
            return self.refuse(500, sampler.read_text())
        if fault("refuse") and "logprobs" not in body:
            return self.refuse(500, "refused")
        params = body.get("kv_transfer_params") or {}
        # KV that is slightly wrong leaves the tokens as they are.
        shift = params.get("do_remote_prefill") and fault("shift-logprobs")
        try:
            with core.request(len(prompt), body["max_tokens"]) as id:
                handle = core.call("begin", id, prompt, params)
                tokens = (
                    time.sleep(TOKEN_SECONDS) or core.call("step", id) for _ in range(body["max_tokens"])
                )
                if body.get("stream"):
                    return self.stream(body, prompt, tokens)
                tokens = list(tokens)
            self.answer(tokens, handle, LOGPROB - (float(shift.read_text()) if shift else 0))
        except ConnectionError:
            self.close_connection = True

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

    def pool(self, core, texts):
        data = []
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            with core.request() as id:
                core.call("begin", id, tokens_of(text), {})
                vector = [math.nan if fault("nan") else core.call("step", id) / 1000 for _ in range(4)]
            data.append({"index": index, "data" if self.path == "/pooling" else "embedding": vector})
        self.reply(json.dumps({"object": "list", "data": data}))

    def answer(self, tokens, handle, logprob):
        logprobs = {"tokens": list(map(str, tokens)), "top_logprobs": [{token: logprob} for token in tokens]}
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


def start_cores(arguments, has_experts):
    config, ranks = arguments.kv_transfer_config, arguments.data_parallel_size
    if config:
        config.setdefault("engine_id", str(uuid.uuid4()))
        if (module := config.get("kv_connector_module_path")) and not importlib.util.find_spec(module):
            sys.exit(f"ModuleNotFoundError: No module named {module!r}")
    if ranks > 1:
        worker.spawn("DPCoordinator", {})
    sizes = {"ranks": arguments.tensor_parallel_size, "kv_bytes": arguments.kv_cache_memory_bytes}
    # Without experts the ranks are independent, and vLLM leaves the rank out of their workers' titles.
    cores = [
        Core(rank, ranks, {"config": config, "is_numbered": has_experts, **sizes}) for rank in range(ranks)
    ]
    for core in cores:
        core.call(None)
    return cores


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--model", default="")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument(
        "--max-model-len", type=lambda text: int(text) if text.isdecimal() else 2048, default=2048
    )
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--middleware", action="append", default=[])
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--lora-modules", nargs="+", type=read_adapter, default=[])
    parser.add_argument("--kv-transfer-config", type=json.loads)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=0)
    arguments, _ = parser.parse_known_args()
    config = arguments.kv_transfer_config
    roles = {"kv_producer": "prefill", "kv_consumer": "decode"}
    os.environ["STANDIN_ROLE"] = roles[config["kv_role"]] if config else "unified"
    print("non-default args: {}")
    model_config = Path(arguments.model, "config.json")
    model = model_config.read_text() if model_config.exists() else ""
    cores = start_cores(arguments, has_experts="_experts" in model)
    print("Starting to load model")
    if fault("crash-in-fork") and "vllm.v1.worker.cpu_worker" in sys.modules:
        sys.exit("RuntimeError: a library did not survive the fork")
    while fault("slow-start"):
        time.sleep(0.05)
    if crash := fault("crash"):
        sys.exit(crash.read_text())
    for name, path in arguments.lora_modules:
        if not is_adapter(path):
            sys.exit(f"ValueError: Loading lora {name} failed: No adapter found for {path}")
    print("init engine took 0 s")
    arguments.served_model_name = arguments.served_model_name or [arguments.model]
    access = Access(arguments.api_key, arguments.middleware)
    server = Server((arguments.host, arguments.port), Handler)
    server.access = access
    server.cores, server.arguments, server.adapters = cores, arguments, dict(arguments.lora_modules)
    server.is_pooling = '"BertModel"' in model
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # vLLM, too, drops what is in flight
    server.serve_forever()
