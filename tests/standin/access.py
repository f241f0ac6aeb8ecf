"""Who may call the stand-in: vLLM's own check of its key, inside any `--middleware`."""

import importlib
import os
from contextlib import suppress

GUARDED_PREFIXES = ("/v1", "/v2", "/inference", "/cohere")


class Access:
    def __init__(self, keys, middleware):
        self._keys = [f"Bearer {key}".encode() for key in keys or [os.environ.get("VLLM_API_KEY")] if key]
        self._app = self._check_key
        for path in middleware:
            module, name = path.rsplit(".", 1)
            self._app = getattr(importlib.import_module(module), name)(self._app)

    def refusal(self, method, path, headers):
        """Its status, or None if the request gets through."""
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": method, "path": path.partition("?")[0], "headers": pairs}
        sent = []

        async def send(message):
            sent.append(message)

        with suppress(StopIteration):  # nothing here waits, so it needs no event loop
            self._app(scope, None, send).send(None)
        return sent[0]["status"] if sent else None

    async def _check_key(self, scope, _, send):
        given = next((value for name, value in scope["headers"] if name == b"authorization"), None)
        if self._keys and scope["path"].startswith(GUARDED_PREFIXES) and given not in self._keys:
            await send({"type": "http.response.start", "status": 401})
