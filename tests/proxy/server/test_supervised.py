"""The proxy's real process, with the test as its supervisor."""

import asyncio
import itertools
import socket
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.proxy.mock_engine import MockEngine
from tests.proxy.rig import BODIES, COMPLETIONS, chunks_of, expected_text, text_of, until

pytestmark = pytest.mark.slow


class Supervisor:
    def __init__(self, stack, engine):
        self.stack, self.engine = stack, engine
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.paths = (Path(folder, f"proxy-{number}") for number in itertools.count())

    async def start(self):
        path = next(self.paths)
        descriptor = self.listener.fileno()
        argv = ["-m", "pdctl.proxy", "--listen-fd", str(descriptor), "--control", path]
        process = await asyncio.create_subprocess_exec(sys.executable, *argv, pass_fds=[descriptor])
        self.stack.callback(lambda: process.returncode is None and process.kill())
        await until(lambda: accepts(path))
        process.control = await self.stack.enter_async_context(
            aiohttp.ClientSession("http://proxy", connector=aiohttp.UnixConnector(str(path)))
        )
        return process

    async def introduce(self, process):
        table = {"engines": [{"name": "unified-0", "role": "unified", "url": self.engine.url}]}
        await process.control.put("/engines", json=table, raise_for_status=True)
        return process


def accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@asynccontextmanager
async def supervising():
    async with AsyncExitStack() as stack:
        engine = await MockEngine("unified-0", set()).start()
        stack.push_async_callback(engine.kill)
        supervisor = Supervisor(stack, engine)
        yield supervisor, await stack.enter_async_context(aiohttp.ClientSession(supervisor.url))


async def stream(client):
    async with client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}) as response:
        assert response.status == 200
        return chunks_of(await response.text())


async def test_clients_wait_for_a_proxy_that_has_engines():
    async with supervising() as (supervisor, client):
        early = asyncio.create_task(stream(client))
        unused, used = await asyncio.gather(supervisor.start(), supervisor.start())
        unused.terminate()
        assert await unused.wait() == 0
        assert not early.done()
        await supervisor.introduce(used)
        assert text_of(await early) == expected_text()


async def test_a_successor_takes_over_without_a_failed_request():
    async with supervising() as (supervisor, client):
        old, new = await asyncio.gather(supervisor.start(), supervisor.start())
        await supervisor.introduce(old)
        engine = supervisor.engine
        engine.go.clear()
        held = asyncio.create_task(stream(client))
        await until(lambda: engine.running)
        release, engine.go = engine.go, asyncio.Event()
        engine.go.set()

        async def keep_asking():
            while old.returncode is None:
                assert text_of(await stream(client)) == expected_text()
                await asyncio.sleep(0.05)

        busy_clients = asyncio.gather(*(keep_asking() for _ in range(3)))
        await until(lambda: len(engine.bodies) > 6)
        await supervisor.introduce(new)
        old.terminate()
        await asyncio.sleep(1.5)  # longer than idle clients are waited for
        assert old.returncode is None
        release.set()
        assert text_of(await held) == expected_text()
        await busy_clients
        assert old.returncode == 0


async def test_a_stop_after_a_drain_ends_the_remaining_streams_with_an_error():
    async with supervising() as (supervisor, client):
        process = await supervisor.introduce(await supervisor.start())
        supervisor.engine.fault, supervisor.engine.fault_after = "hang", 3
        async with client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}) as response:
            await process.control.post("/drain")
            process.terminate()
            assert "shutting down" in chunks_of(await response.text())[-1]["error"]["message"]
        assert await process.wait() == 0


async def test_a_replaced_proxy_stays_under_control_until_a_second_signal_ends_its_streams():
    async with supervising() as (supervisor, client):
        old = await supervisor.introduce(await supervisor.start())
        supervisor.engine.fault, supervisor.engine.fault_after = "hang", 3
        async with client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}) as response:
            reader, idle = await asyncio.open_connection(*supervisor.listener.getsockname())
            idle.write(b"GET /livez HTTP/1.1\r\n\r\n")
            await reader.readuntil(b"}")
            old.terminate()
            assert await reader.read() == b""  # an idle client is sent to the successor, stream or no stream
            idle.close()
            await supervisor.introduce(old)
            await old.control.post("/drain", raise_for_status=True)
            await asyncio.sleep(0.5)  # several of its checks on whether to leave
            assert (await (await old.control.get("/state")).json())["in_flight"] == 1
            old.terminate()
            assert "shutting down" in chunks_of(await response.text())[-1]["error"]["message"]
        assert await old.wait() == 0


async def counts(supervisor):
    async with aiohttp.request("GET", f"{supervisor.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        if family.type != "gauge"
        for sample in family.samples
    }


async def test_counts_go_on_across_a_replacement_with_what_ends_during_the_drain_and_across_a_crash():
    answered = ("pdctl_requests_total", "ok", COMPLETIONS)
    async with supervising() as (supervisor, client):
        old, new, last = await asyncio.gather(*(supervisor.start() for _ in range(3)))
        await supervisor.introduce(old)
        await stream(client)
        supervisor.engine.pause_after = 3
        held = asyncio.create_task(stream(client))
        await until(lambda: supervisor.engine.running)
        seen = [await counts(supervisor)]
        await supervisor.introduce(new)
        old.terminate()
        seen += [await counts(supervisor) for _ in range(5)]  # from either
        supervisor.engine.pause_after = None
        await held
        await old.wait()
        await stream(client)
        seen.append(await counts(supervisor))
        new.kill()
        await new.wait()
        await supervisor.introduce(last)
        seen.append(await counts(supervisor))
    assert (seen[0][answered], seen[-1][answered]) == (1, 3)
    assert seen[-1][("pdctl_first_token_seconds_count",)] == 3
    for before, after in itertools.pairwise(seen):
        assert all(after[series] >= value for series, value in before.items())


async def test_a_dismissed_proxy_refuses_a_revoked_key_on_a_connection_that_it_kept():
    async with supervising() as (supervisor, client):
        old = await supervisor.start()
        await old.control.put("/credentials", json={"keys": {"revoked": ""}}, raise_for_status=True)
        await supervisor.introduce(old)
        client.headers["x-api-key"] = "revoked"
        supervisor.engine.pause_after = 3
        held = asyncio.create_task(stream(client))
        await until(lambda: supervisor.engine.running)
        old.terminate()
        await old.control.put("/credentials", json={"keys": {"kept": ""}}, raise_for_status=True)
        supervisor.engine.pause_after = None
        assert text_of(await held) == expected_text()
        assert (await client.post(COMPLETIONS, json=BODIES[COMPLETIONS])).status == 401
