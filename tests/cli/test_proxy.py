import asyncio
import re
import signal
import socket
import sys
from pathlib import Path

import aiohttp
import pytest

from pdctl.cli.main import build_app
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.server import service, standalone
from pdctl.proxy.settings import Settings
from tests.proxy.mock_engine import MockEngine
from tests.proxy.rig import BODIES, COMPLETIONS, MemoryLog, expected_text, until

UNIFIED = ("--unified", "http://127.0.0.1:1")


def test_each_kind_of_flag_reaches_its_setting(monkeypatch):
    started = []
    monkeypatch.setattr(standalone, "run", lambda settings, urls: started.append(settings))
    flags = "--port 0 --routing always --no-fallback --max-body 1MiB --drain-timeout 0.5 --connector mooncake"
    for arguments in ([], flags.split()):
        build_app(["proxy"])(["proxy", *UNIFIED, *arguments], standalone_mode=False)
    assert started == [
        Settings(),
        Settings(
            port=0, routing="always", fallback=False, max_body=2**20, drain_timeout=0.5, connector="mooncake"
        ),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("--prefill", "http://127.0.0.1:1"), "both roles"),
        (("--unified", "ftp://127.0.0.1"), "no HTTP server"),
        ((*UNIFIED, "--max-body", "lots"), "--max-body"),
        ((*UNIFIED, "--token-gap-timeout", "nan"), "token_gap_timeout"),
        ((*UNIFIED, "--port", "70000"), "no port"),
        ((*UNIFIED, "--allowed-origins", "example.com"), "not an origin"),
        ((*UNIFIED, "--tls-key-file", "tls.key"), "needs its certificate"),
    ],
)
def test_bad_input(pdctl, arguments, complaint):
    result = pdctl("proxy", *arguments)
    assert result.returncode == 2
    assert complaint in result.stderr and "fix:" in result.stderr


@pytest.mark.slow
def test_a_taken_port(pdctl):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = pdctl("proxy", *UNIFIED, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "already in use" in result.stderr


@pytest.mark.parametrize(("keys", "warnings"), [({}, 1), ({"key": ""}, 0)])
def test_listening_beyond_loopback_without_a_key_warns(keys, warnings):
    class SeeminglyPublic(socket.socket):
        def getsockname(self):
            return ("0.0.0.0", 8000)

    async def serve():
        listener = SeeminglyPublic()
        listener.bind(("127.0.0.1", 0))
        context = ProxyContext(Settings(), log)
        context.use(Credentials(keys))
        async with service.serving(context, listener):
            pass

    log = MemoryLog()
    asyncio.run(serve())
    assert sum("without an API key" in line for line in log) == warnings


@pytest.mark.slow
def test_it_serves_dns_engines_and_drains_on_sigterm(monkeypatch):
    monkeypatch.delenv("PDCTL_API_KEY", raising=False)

    async def read_until(process, pattern):
        while not (match := re.search(pattern, line := (await process.stderr.readline()).decode())):
            assert line, "the proxy exited"
        return match

    async def scenario():
        prefill, decode = [await MockEngine(name, set()).start() for name in ("prefill-0", "decode-0")]
        argv = ["proxy", "--prefill", f"dns+http://localhost:{prefill.port}", "--decode", decode.url]
        argv += ["--port", "0", "--routing", "always"]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "pdctl", *argv, stderr=asyncio.subprocess.PIPE
        )
        try:
            async with aiohttp.ClientSession((await read_until(process, r"listening on (\S+)"))[1]) as client:
                assert "pydantic" not in Path(f"/proc/{process.pid}/maps").read_text()
                decode.go.clear()
                request = asyncio.ensure_future(client.post(COMPLETIONS, json=BODIES[COMPLETIONS]))
                await until(lambda: decode.running)
                process.send_signal(signal.SIGTERM)
                await read_until(process, "draining: 1")
                assert [(await client.get(path)).status for path in ("/health", "/livez")] == [503, 200]
                decode.go.set()
                assert (await (await request).json())["choices"][0]["text"] == expected_text()
            await read_until(process, "outcome=ok mode=split")
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
            await asyncio.gather(prefill.kill(), decode.kill())

    asyncio.run(asyncio.wait_for(scenario(), 120))
