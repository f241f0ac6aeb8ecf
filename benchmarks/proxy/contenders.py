"""Installing and starting the three proxies. The peers live outside the repository."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from uv import find_uv_bin

from pdctl.paths import cache_dir
from tests.deployment import free_port

PEERS = cache_dir() / "peers"
ROUTER = "vllm-router==0.1.17"
VLLM = "vllm==0.32.0"
TOY_PATH = "tests/v1/kv_connector/nixl_integration/toy_proxy_server.py"


@dataclass(frozen=True)
class Running:
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return float(times.user + times.system)

    def memory_mib(self) -> float:
        return float(self.process.memory_info().rss / 2**20)


def install_router(folder: Path) -> None:
    python = folder / "bin/python"
    if not (folder / "bin/vllm-router").exists():
        subprocess.run(
            [find_uv_bin(), "venv", "-q", "--allow-existing", "-p", sys.executable, folder], check=True
        )
        packages = [ROUTER, "fastapi", "httpx", "uvicorn[standard]", "pip"]
        subprocess.run([find_uv_bin(), "pip", "install", "-q", "-p", python, *packages], check=True)


def install_peers(folder: Path) -> None:
    install_router(folder)
    python = folder / "bin/python"
    if not (folder / "toy.py").exists():
        # Only the source release has the toy proxy. pip unpacks it, and then fails for want of build tools.
        with tempfile.TemporaryDirectory() as scratch:
            options = [
                "--no-deps",
                "--no-binary",
                "vllm",
                "--no-build-isolation",
                "--no-clean",
                "-d",
                scratch,
            ]
            argv = [str(python), "-m", "pip", "download", *options, VLLM]
            result = subprocess.run(
                argv, env={**os.environ, "TMPDIR": scratch}, capture_output=True, text=True
            )
            found = list(Path(scratch).glob(f"*/*/{TOY_PATH}"))
            if not found:
                sys.exit(f"cannot fetch the source of {VLLM}:\n{result.stderr}")
            (folder / "toy.py").write_bytes(found[0].read_bytes())


def command(name: str, peers: Path, port: int, prefills: Sequence[int], decodes: Sequence[int]) -> list[str]:
    engines = [
        argument
        for role, ports in (("prefill", prefills), ("decode", decodes))
        for number in ports
        for argument in (f"--{role}", f"http://127.0.0.1:{number}")
    ]
    listen = ["--host", "127.0.0.1", "--port", str(port)]
    if name == "pdctl":
        return [sys.executable, "-m", "pdctl", "proxy", *listen, *engines]
    if name == "vllm-router":
        return [
            *(str(peers / "bin/vllm-router"), *listen, *engines, "--vllm-pd-disaggregation"),
            *("--log-level", "error", "--worker-startup-check-interval", "1"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        ]
    return [
        *(str(peers / "bin/python"), str(peers / "toy.py"), *listen),
        *("--prefiller-hosts", *["127.0.0.1"] * len(prefills), "--prefiller-ports", *map(str, prefills)),
        *("--decoder-hosts", *["127.0.0.1"] * len(decodes), "--decoder-ports", *map(str, decodes)),
    ]


@contextmanager
def mock_engines(module: str) -> Iterator[list[int]]:
    with subprocess.Popen([sys.executable, "-m", module], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield [int(port) for port in process.stdout.readline().split()]
        finally:
            process.terminate()


@contextmanager
def started(argv: list[str], port: int, cpu: int) -> Iterator[Running]:
    """On one CPU, logging to a file as it would in production."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name != "PDCTL_API_KEY" and not name.lower().endswith("_proxy")
    }
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            argv, env=env, stdout=log, stderr=log, preexec_fn=lambda: os.sched_setaffinity(0, {cpu})
        )
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{argv[0]} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield Running(port, psutil.Process(process.pid))
        finally:
            process.kill()
            process.wait()


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
