"""What many clients at once can take from the proxy."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import psutil
import pytest

from pdctl.units import KIB, MIB
from tests.proxy.mock_engine import MockEngine
from tests.proxy.process import make_certificate, proxy_process
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, expected_text, rig, until

OPEN_FILES = 128


def large(size):
    return {"user": "x" * size}


async def test_large_bodies_over_the_budget_get_503_and_small_ones_pass():
    async with rig(0, 0, 1, body_budget=MIB) as proxy:
        engine = proxy["unified-0"]
        engine.go.clear()
        held = asyncio.gather(
            proxy.answer(**large(400 * KIB)), proxy.answer(**large(400 * KIB)), proxy.answer()
        )
        await until(lambda: engine.running == 3)

        async def in_chunks():
            yield json.dumps(BODIES[COMPLETIONS] | large(400 * KIB)).encode()

        for refused in (
            await proxy.post(**large(400 * KIB)),
            await proxy.client.post(COMPLETIONS, data=in_chunks()),
            await proxy.post(metadata=[[]] * 30_000),  # short, but large once it is parsed
        ):
            assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        engine.go.set()
        await held
        assert proxy.server.body_cost == 0
        assert await proxy.answer(**large(2 * MIB)) == expected_text()  # alone, it may exceed the budget


async def test_a_client_that_leaves_gives_its_share_back():
    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"].go.clear()
        waiting = asyncio.create_task(proxy.post(**large(200 * KIB)))
        writer = (await asyncio.open_connection("127.0.0.1", proxy.port))[1]
        writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 30000000\r\n\r\n" + b" " * 200 * KIB)
        await until(lambda: proxy["unified-0"].running and proxy.server.body_cost >= 400 * KIB)
        assert proxy.server.body_cost < 500 * KIB  # not what was only announced
        writer.close()
        waiting.cancel()
        await until(lambda: not proxy.server.connections and not proxy.context.in_flight)
        assert proxy.server.body_cost == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": "x" * 2 * MIB},
        {"instructions": "🙂" + "x" * 2 * MIB},  # then Python keeps four bytes for every character
        {"instructions": [{"a": 0.5}] * 50_000},
    ],
    ids=["text", "wide", "values"],
)
async def test_a_crowd_of_large_bodies_stays_within_the_stated_memory(fields):
    engine, body = (
        await MockEngine("unified-0", set()).start(),
        json.dumps(BODIES[CHAT] | fields).encode(),
    )
    engine.go.clear()
    async with (
        proxy_process("--unified", engine.url, "--body-budget", "16MiB") as proxy,
        aiohttp.ClientSession(proxy.url) as client,
    ):
        status = f"/proc/{proxy.pid}/status"
        before = psutil.Process(proxy.pid).memory_info().rss
        requests = [asyncio.ensure_future(client.post(CHAT, data=body)) for _ in range(40)]
        await until(lambda: sum(request.done() for request in requests) + engine.running == 40)
        engine.go.set()
        assert {reply.status for reply in await asyncio.gather(*requests)} == {200, 503}
        peak = int(Path(status).read_text().partition("VmHWM:")[2].split()[0]) * KIB
        assert peak - before < 10 * 16 * MIB
    await engine.kill()


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [False, True])
async def test_connections_cannot_use_up_the_descriptors(tmp_path, has_tls):
    certificate, key = make_certificate(tmp_path)
    flags = ["--tls-cert-file", certificate, "--tls-key-file", key] * has_tls
    trust = ssl.create_default_context(cafile=certificate)
    engine = await MockEngine("unified-0", set()).start()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.kill)
        proxy = await stack.enter_async_context(
            proxy_process("--unified", engine.url, "--upload-timeout", 600, *flags, open_files=OPEN_FILES)
        )
        connector = aiohttp.TCPConnector(ssl=trust, force_close=True, limit=0)
        client = await stack.enter_async_context(aiohttp.ClientSession(proxy.url, connector=connector))

        def ask():
            return asyncio.ensure_future(client.post(COMPLETIONS, json=BODIES[COMPLETIONS]))

        engine.go.clear()
        requests = [ask()]
        await until(lambda: engine.running)
        for index in range(2 * OPEN_FILES):  # silent ones, and ones that never finish their request
            tls = trust if has_tls and index % 2 else None
            writer = (await asyncio.open_connection("127.0.0.1", proxy.port, ssl=tls))[1]
            writer.write(b"POST /v1/completions HTTP/1.1\r\n" * (index % 2))
            stack.callback(writer.transport.abort)
        assert (await client.get("/livez")).status == 200

        for _ in range(OPEN_FILES):  # nor can requests that wait
            requests.append(ask())
            await until(lambda: sum(request.done() for request in requests) + engine.running == len(requests))
        assert (await client.get("/livez")).status == 200
        engine.go.set()
        replies = await asyncio.gather(*requests)
        assert [reply.status for reply in (*replies[:2], replies[-1])] == [200, 200, 503]
