"""Stands in for vLLM's server. Decode fetches prefill's "KV" the way that the manifest configures it."""

import argparse
import json
import os
import signal
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KV = b"blocks"
LOADS = ("tmpfs_bytes_transferred_total", "tmpfs_num_transfers_total")
counts = Counter()
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--served-model-name")
parser.add_argument("--kv-transfer-config", type=json.loads)
options, _ = parser.parse_known_args()
config = options.kv_transfer_config
folder = config["kv_connector_extra_config"].get("path")
side = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST"), int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 0))


def serve_side_channel():
    with socket.create_server(side) as server:
        while True:
            with server.accept()[0] as connection:
                connection.sendall(KV)


def load(handle):
    if folder:
        return Path(folder, "pool").read_bytes()
    with socket.create_connection((handle["remote_host"], handle["remote_port"])) as connection:
        return connection.recv(100)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path == "/metrics":
            names = ("num_requests_running", "request_success_total", *LOADS)
            self.reply("".join(f'vllm:{name}{{engine="0"}} {counts[name]}\n' for name in names))
        else:
            self.reply(json.dumps({"data": [{"id": options.served_model_name, "max_model_len": 512}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.reply(json.dumps({"tokens": [1] * len(request["prompt"].split())}))
            return
        handle = request.get("kv_transfer_params") or {}
        choice = {"index": 0, "text": os.environ.get("NOTE", ""), "finish_reason": "length"}
        answer = {"choices": [{**choice, "logprobs": {"tokens": ["a"], "top_logprobs": [{"a": 0}]}}]}
        if handle.get("do_remote_decode"):
            where = {"remote_host": side[0], "remote_port": side[1], "remote_block_ids": [[1]]}
            answer["kv_transfer_params"] = {"do_remote_prefill": True, "remote_engine_id": "p", **where}
        else:
            counts["num_requests_running"] += 1
            if handle:
                counts.update(dict(zip(LOADS, (len(load(handle)), 1), strict=True)))
            time.sleep(request["max_tokens"] / 10)  # ten tokens a second
            counts["num_requests_running"] -= 1
        self.reply(json.dumps(answer))
        counts["request_success_total"] += 1

    def log_message(self, *args):
        pass


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # vLLM, too, drops what is in flight
if folder:
    from pdctl_connector.folder import ensure_private

    ensure_private(Path(folder))
    if config["kv_role"] == "kv_producer":
        Path(folder, "pool").write_bytes(KV)
else:
    threading.Thread(target=serve_side_channel, daemon=True).start()
ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
