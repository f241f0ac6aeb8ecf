import asyncio
import json
import math
from time import monotonic

import pytest

from pdctl.proxy.request import lease
from pdctl.proxy.upstreams import health
from tests.proxy.rig import BODIES, chunks_of, expected_text, rig, until


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["killed", "drop", "dead", 500, 302])
@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_failed_engine_is_taken_out_and_the_request_retried(name, fault, stream):
    async with rig(2, 2) as proxy:
        if fault == "killed":
            await proxy[name].kill()
        proxy[name].fault = fault
        for _ in range(3):
            assert await proxy.answer(stream=stream) == expected_text()
        assert proxy.ejected() == {name}
        assert await proxy.metric("pdctl_retries_total") == 1
        assert await proxy.metric("pdctl_fallbacks_total") == 0
        await until(lambda: not proxy.leases)


@pytest.mark.parametrize(("name", "stream"), [("prefill-0", False), ("decode-0", False), ("decode-0", True)])
async def test_a_hung_engine_is_taken_out(name, stream):
    async with rig(2, 2) as proxy:
        proxy[name].fault = "hang"
        request = asyncio.create_task(proxy.answer(stream=stream))
        await until(lambda: proxy[name].running)
        proxy.pass_deadline(name)
        assert await request == expected_text()
        assert proxy.ejected() == {name}
        await until(lambda: not proxy[name].running)


@pytest.mark.slow
async def test_a_long_unstreamed_answer_may_outlast_the_deadline_while_the_engine_generates():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.counter_moves = True
        decode.go.clear()
        request = asyncio.create_task(proxy.answer())
        await until(lambda: decode.running)
        await proxy.context.upstreams.engines["decode-0"].monitor.refresh()
        (connection,) = proxy.context.upstreams.engines["decode-0"].pool.busy
        proxy.pass_deadline("decode-0")
        await until(lambda: monotonic() + 60 < connection.deadline < math.inf)
        decode.go.set()
        assert await request == expected_text()
        assert not proxy.ejected()


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_one_role_serves_alone_and_says_so(name):
    async with rig() as proxy:
        await proxy[name].kill()
        assert await proxy.answer(stream=True) == await proxy.answer() == expected_text()
        status, body = await proxy.get("/health")
        assert (status, json.loads(body)["status"]) == (200, "degraded")
        assert await proxy.metric("pdctl_fallbacks_total") == 2
        assert sum("mode=fallback" in line for line in proxy.log) == 2
        assert (await proxy.control("GET", "/state"))["fallbacks"] == 2


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_fallback_can_be_turned_off(name):
    async with rig(fallback=False) as proxy:
        await proxy[name].kill()
        assert (await proxy.post()).status == (await proxy.get("/health"))[0] == 503


async def test_with_every_engine_dead_requests_fail_at_once(monkeypatch):
    monkeypatch.setattr(health, "COMEBACK_SECONDS", 1000)
    async with rig() as proxy:
        for engine in proxy.engines.values():
            await engine.kill()
        response = await proxy.post()
        assert (response.status, response.headers["Retry-After"]) == (503, "5")
        assert "127.0.0.1" not in response.content_text
        assert [(await proxy.get(path))[0] for path in ("/health", "/livez")] == [503, 200]


async def test_a_request_waits_for_an_engine_that_may_be_back_in_a_moment(monkeypatch):
    monkeypatch.setattr(health, "COMEBACK_SECONDS", 1000)
    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"].fault = "drop"
        request = asyncio.create_task(proxy.answer())
        await until(proxy.ejected)
        proxy["unified-0"].fault = None
        await proxy.put_table(changes={"unified-0": {"epoch": 2}})
        assert await request == expected_text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["drop", "dead"])
async def test_a_request_that_saw_two_deaths_is_not_tried_again(fault, stream):
    async with rig(0, 0, 4) as proxy:
        for engine in proxy.engines.values():
            engine.fault = fault
        assert (await proxy.post(stream=stream)).status in (500, 502)
        assert [len(engine.bodies) for engine in proxy.engines.values()] == [1, 1, 0, 0]


async def test_engines_that_were_dead_beforehand_are_not_held_against_a_request():
    async with rig(0, 0, 4) as proxy:
        for index in range(3):
            await proxy[f"unified-{index}"].kill()
        assert await proxy.answer() == expected_text()


async def test_a_request_that_every_engine_fails_takes_none_out():
    async with rig(2, 2) as proxy:
        response = await proxy.post(prompt=[999])  # no byte: the mock raises
        await until(lambda: not proxy.context.background_tasks)
        assert response.status == 500
        assert not proxy.ejected()


async def test_engines_that_fail_everything_are_taken_out():
    async with rig() as proxy:
        for engine in proxy.engines.values():
            engine.fault = 500
        assert (await proxy.post()).status == 500
        await until(lambda: len(proxy.ejected()) == 2)


async def test_a_stale_connection_is_not_held_against_the_engine():
    async with rig(0, 0, 1) as proxy:
        engine = proxy["unified-0"]
        await proxy.answer()
        generate = engine._generate

        async def close_once(request, *arguments):
            engine._generate = generate
            request.transport.abort()
            await asyncio.Event().wait()

        engine._generate = close_once
        assert await proxy.answer() == expected_text()
        assert await proxy.metric("pdctl_ejections_total") == 0


async def test_idle_connections_are_closed_before_vllm_closes_them():
    async with rig(0, 0, 1) as proxy:
        await proxy.answer()
        pool = proxy.context.upstreams.engines["unified-0"].pool
        pool.sweep(pool.heard + 4)  # vLLM waits 5 s
        assert not pool.idle


@pytest.mark.parametrize("path", BODIES)
async def test_opening_events_do_not_prevent_a_retry(path):
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault = "drop"
        retried = chunks_of((await proxy.post(path, stream=True, seed=1)).content_text)
        assert retried == chunks_of((await proxy.post(path, stream=True, seed=1)).content_text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_client_that_leaves_cancels_the_work_and_frees_the_blocks(name, stream):
    async with rig() as proxy:
        proxy[name].go.clear()
        request = asyncio.create_task(proxy.post(stream=stream))
        await until(lambda: proxy[name].running)
        assert len(proxy.leases) == (name == "decode-0")
        request.cancel()
        await until(lambda: not proxy[name].running and not proxy.leases)
        assert await proxy.metric("pdctl_requests_total", outcome="cancelled") == 1
        assert not proxy.ejected()


async def test_a_release_does_not_overtake_the_abandoned_request(monkeypatch):
    monkeypatch.setattr(lease, "HEAD_START", 600)
    async with rig() as proxy:
        proxy["decode-0"].go.clear()
        request = asyncio.create_task(proxy.post())
        await until(lambda: proxy["decode-0"].running)
        request.cancel()
        await until(lambda: not proxy["decode-0"].running)
        await asyncio.sleep(0.05)
        assert len(proxy.leases) == 1
        (release,) = proxy.context.background_tasks
        release.cancel()


async def test_a_handle_that_arrives_just_as_the_client_leaves_is_given_back():
    async with rig() as proxy:
        proxy["prefill-0"].go.clear()
        proxy["decode-0"].go.clear()
        request = asyncio.create_task(proxy.post())
        await until(lambda: proxy["prefill-0"].running)
        (client,), (upstream,) = (
            proxy.server.connections,
            proxy.context.upstreams.engines["prefill-0"].pool.busy,
        )
        complete = upstream._complete

        def complete_and_leave():
            complete()
            client.connection_lost(None)

        upstream._complete = complete_and_leave
        proxy["prefill-0"].go.set()
        await until(lambda: not proxy.context.in_flight and not proxy.leases)
        assert await proxy.metric("pdctl_requests_total", outcome="cancelled") == 1
        request.cancel()


async def test_a_client_that_leaves_mid_stream_stops_decode():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.fault, decode.fault_after = "hang", 3
        async with proxy.client.post("/v1/completions", json={"prompt": "a", "stream": True}) as response:
            await response.content.readline()
        await until(lambda: not decode.running)
        assert await proxy.metric("pdctl_releases_total") == 0
