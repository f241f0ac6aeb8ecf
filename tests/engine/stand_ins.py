"""Tiny stand-ins for vLLM's wheels and environment, and a web server on loopback."""

import threading
import venv
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

# This torch "loads" an extension by running it as Python, so a test can make that fail in any way.
TORCH = """
from pathlib import Path
from types import SimpleNamespace

ops = SimpleNamespace(_C=SimpleNamespace())
ops.load_library = lambda path: exec(Path(path).read_text(), {"_C": ops._C})
cpu = SimpleNamespace(_is_avx512_supported=lambda: False)
empty = ones = lambda *shape: shape
"""
WORKING_EXTENSION = "_C.rms_norm = _C.rotary_embedding = _C.silu_and_mul = lambda *tensors: None\n"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_environment(folder, files):
    """The Python of a new environment with `files` in its site-packages."""
    venv.create(folder, symlinks=True)
    write_files(next(folder.glob("lib/*/site-packages")), files)
    return str(folder / "bin/python")


def make_wheel(folder, name, version, files=None, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires), ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in files)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(file, content)
    return path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append((path, self.headers))
        status, headers, body = self.server.answer(path)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def serve(answer):
    """`answer(path)` gives status, headers and body. The server has `url` and `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
