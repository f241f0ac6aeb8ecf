"""The liveness probe, against an API server whose /health stays 200 when its engine core freezes."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pdctl.export.in_image import pdctl_hooks
from tests.export.manifests import LAYOUTS, export


class Handler(BaseHTTPRequestHandler):
    """A rank is idle, frozen, or so busy with a long prompt that only its use of blocks moves."""

    def do_GET(self):
        self.server.reads += 1
        lines = (
            f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {self.server.reads * (state == "busy")}\n'
            for rank, state in enumerate(self.server.ranks)
        )
        self.answer(self.server.health if self.path == "/health" else 200, "".join(lines))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer key":
            self.answer(401)
        elif self.path != self.server.route:
            self.answer(404)
        elif self.server.ranks[int(self.headers["X-data-parallel-rank"])] == "idle":
            self.answer(200)
        else:
            self.rfile.read()  # until the probe leaves

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "route", "health", "is_alive"),
    [
        (["idle", "busy"], "/v1/completions", 200, True),
        (["frozen"], "/v1/completions", 200, False),
        (["busy", "frozen"], "/v1/completions", 200, False),
        (["idle"], "/pooling", 200, True),
        (["frozen"], "/pooling", 200, False),
        (["idle"], "/v1/completions", 503, False),
    ],
)
def test_a_frozen_rank_is_told_from_an_idle_or_a_slow_one(monkeypatch, ranks, route, health, is_alive):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ranks, server.route, server.health, server.reads = ranks, route, health, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert pdctl_hooks.makes_progress(server.server_port, 60 if is_alive else 1) == is_alive
        finally:
            server.shutdown()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kubelet_gives_each_engine_the_freeze_timeout(layout):
    for name, container in export("one-socket", layout, "supervisor.freeze_timeout=900").containers.items():
        if name != "proxy":
            probe = container["livenessProbe"]
            action, port, seconds = probe["exec"]["command"][-3:]
            assert (action, seconds) == ("progress", "900") and probe["timeoutSeconds"] > 900
            assert port == container["args"][container["args"].index("--port") + 1]
