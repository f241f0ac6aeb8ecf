"""Old and new engines side by side, as in an upgrade."""

import asyncio

import pytest

from tests.proxy.rig import CHAT, chunks_of, expected_text, rig, text_of, until

OLD, NEW = {"fingerprint": "old"}, {"fingerprint": "new"}
DRAINING = OLD | {"draining": True}


async def put(proxy, changes, **fields):
    return await proxy.put_table(changes, changes, **fields)


def asked(proxy):
    counts = {name: len(engine.bodies) for name, engine in proxy.engines.items() if engine.bodies}
    for engine in proxy.engines.values():
        engine.bodies.clear()
    return counts


@pytest.mark.parametrize("fields", [{}, {"model": "mock"}])
@pytest.mark.parametrize("fallback", [True, False])
async def test_every_step_of_an_upgrade_serves_from_one_fingerprint(fallback, fields):
    steps = [
        ({"prefill-0": OLD, "decode-0": OLD}, ["prefill-0", "decode-0"]),
        ({"prefill-0": DRAINING, "decode-0": OLD}, ["decode-0"]),
        ({"decode-0": OLD}, ["decode-0"]),
        ({"prefill-1": NEW, "decode-0": OLD}, ["decode-0"]),
        ({"prefill-1": NEW, "decode-0": DRAINING}, ["prefill-1"]),
        ({"prefill-1": NEW}, ["prefill-1"]),
        ({"prefill-1": NEW, "decode-1": NEW}, ["prefill-1", "decode-1"]),
    ]
    async with rig(2, 2, fallback=fallback) as proxy:
        for table, engines in steps:
            await put(proxy, table, upgrading=True)
            for stream in (False, True):
                assert await proxy.answer(stream=stream, **fields) == expected_text()
            assert asked(proxy) == dict.fromkeys(engines, 2)
            assert (await proxy.get("/health"))[0] == 200


@pytest.mark.parametrize("renamed", [False, True])
async def test_queued_requests_outlive_the_drain_of_their_model(renamed):
    engines = {"prefill-0": {"models": ["new"]}} if renamed else {}
    async with rig(engines=engines, max_active=1, fallback=False) as proxy:
        await put(proxy, {"decode-0": OLD}, upgrading=True)
        proxy["decode-0"].go.clear()
        answers = asyncio.gather(*(proxy.answer(model="mock") for _ in range(3)))
        await until(lambda: proxy.context.admission.queued == 2 and proxy["decode-0"].running)
        report = await put(proxy, {"decode-0": DRAINING, "prefill-0": NEW}, upgrading=True)
        assert report["engines"][0]["in_flight"] == (3 if renamed else 1)
        proxy["decode-0"].go.set()
        assert await answers == [expected_text()] * 3
        await proxy.post(model="mock")
        assert asked(proxy) == ({"decode-0": 3} if renamed else {"decode-0": 1, "prefill-0": 3})


async def test_a_handle_never_reaches_another_fingerprint():
    async with rig(1, 2) as proxy:
        await put(proxy, {"prefill-0": OLD, "decode-0": OLD})
        proxy["prefill-0"].go.clear()
        answer = asyncio.create_task(proxy.answer())
        await until(lambda: proxy["prefill-0"].running)
        await put(proxy, {"prefill-0": DRAINING, "decode-1": NEW})
        proxy["prefill-0"].go.set()
        assert await answer == expected_text()
        assert ["kv_transfer_params" in body for body in proxy["decode-1"].bodies] == [False]


@pytest.mark.parametrize("has_peer", [False, True])
async def test_a_broken_stream_goes_on_only_in_its_fingerprint_even_on_a_draining_engine(has_peer):
    engines = {"decode-0": {"pause_after": 5}, "decode-2": {"context": 64}}
    async with rig(0, 3, engines=engines) as proxy:
        await put(proxy, {"decode-0": OLD})
        body = {"messages": [{"role": "user", "content": "Tell a story"}], "stream": True}
        async with proxy.client.post(CHAT, json=body) as response:
            peers = {"decode-1": DRAINING} if has_peer else {}
            await put(proxy, {"decode-0": DRAINING, "decode-2": NEW, **peers})
            await proxy["decode-0"].kill()
            chunks = chunks_of(await response.text())
        assert not proxy["decode-2"].bodies
        assert ("error" in chunks[-1]) != has_peer
        assert text_of(chunks).startswith(expected_text(CHAT, max_tokens=200)) == has_peer


async def test_a_draining_engine_that_only_gives_errors_is_not_asked_for_ever():
    async with rig(0, 1, engines={"decode-0": {"fault": 500}}) as proxy:
        proxy["decode-0"].go.clear()
        request = asyncio.create_task(proxy.post())
        await until(lambda: proxy["decode-0"].running)
        await put(proxy, {"decode-0": {"draining": True}})
        proxy["decode-0"].go.set()
        assert (await request).status == 500
        assert asked(proxy) == {"decode-0": 1}


async def test_each_prefill_is_asked_in_its_own_connectors_protocol():
    async with rig(connector="tmpfs") as proxy:
        await put(proxy, dict.fromkeys(proxy.engines, NEW | {"connector": "mooncake"}))
        await proxy.answer()
        assert "remote_engine_id" in proxy["prefill-0"].bodies[0]["kv_transfer_params"]


async def test_another_fingerprints_cache_does_not_count_as_shared():
    async with rig(2, 2, connector="tmpfs", routing="auto") as proxy:
        await put(proxy, {"prefill-0": OLD, "decode-0": OLD})
        await proxy.answer(prompt="long " * 600)
        await put(proxy, {"prefill-0": OLD, "prefill-1": NEW, "decode-1": NEW})
        await proxy.answer(prompt="long " * 600)
        assert await proxy.metric("pdctl_routed_total", mode="split") == 2


async def test_requests_wait_out_a_planned_change_that_leaves_no_engine():
    change = {"upgrading": True, "restart_seconds": 600}
    async with rig(0, 0, 2, max_active=1, max_queue=1) as proxy:
        await put(proxy, {"unified-0": DRAINING}, **change)
        vars(proxy.context.settings).update(first_token_timeout=0.01)
        answers = asyncio.gather(proxy.answer(), proxy.answer(stream=True))
        await until(lambda: proxy.context.in_flight == 2)
        assert (await proxy.post()).status == 429
        report = await put(proxy, {"unified-0": DRAINING}, **change)
        assert report["engines"][0]["in_flight"] == 0  # or the drain would never end
        await put(proxy, {}, **change)
        await asyncio.sleep(0.05)
        vars(proxy.context.settings).update(first_token_timeout=600)
        await put(proxy, {"unified-1": NEW})
        assert await answers == [expected_text()] * 2 and asked(proxy) == {"unified-1": 2}


async def test_a_request_waits_for_a_draining_engine_whose_successor_has_died():
    async with rig() as proxy:
        await put(proxy, {"prefill-0": NEW, "decode-0": DRAINING}, upgrading=True)
        await proxy["prefill-0"].kill()
        answer = asyncio.create_task(proxy.answer())
        await until(lambda: proxy.ejected() and (proxy.context.in_flight or answer.done()))
        await put(proxy, {"decode-0": OLD}, upgrading=True)
        assert await answer == expected_text()


async def test_the_wait_ends_with_the_change_or_at_its_limit():
    async with rig(0, 0, 1) as proxy:
        await put(proxy, {}, upgrading=True)
        waiting = asyncio.create_task(proxy.post())
        await until(lambda: proxy.context.in_flight)
        await put(proxy, {})
        assert (await waiting).status == 503
        vars(proxy.context.settings).update(first_token_timeout=0.01)
        await put(proxy, {}, upgrading=True, restart_seconds=0.01)
        assert (await proxy.post()).status == 503
