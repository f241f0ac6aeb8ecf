import asyncio
import json
import socket
from random import Random

import pytest

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.routing import admission
from pdctl.proxy.settings import Settings
from pdctl.proxy.wire.errors import HttpError
from tests.proxy.rig import MemoryLog, cache_metrics, expected_text, rig, until
from tests.proxy.routing.test_fair import share, ticket
from tests.proxy.routing.test_router import body


async def fill(proxy, count):
    proxy["decode-0"].go.clear()
    requests = []
    for _ in range(count):
        requests.append(asyncio.create_task(proxy.answer()))
        await until(lambda: proxy.context.in_flight == len(requests))
    await until(lambda: proxy["decode-0"].running == proxy.context.admission.active)
    return requests


async def test_requests_queue_before_prefill_and_then_get_429():
    async with rig(max_active=2, max_queue=3) as proxy:
        requests = await fill(proxy, 5)
        refused = await proxy.post()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert len(proxy["prefill-0"].bodies) == 2
        assert await proxy.metric("pdctl_queue_depth") == 3
        requests.pop().cancel()
        await until(lambda: proxy.context.admission.queued == 2)
        proxy["decode-0"].go.set()
        assert await asyncio.gather(*requests) == [expected_text()] * 4


async def test_the_queue_is_bounded_in_bytes_too():
    async with rig(max_active=1, max_body=1000) as proxy:
        requests = await fill(proxy, 1)
        requests += [asyncio.create_task(proxy.post(prompt="x" * 950)) for _ in range(8)]
        await until(lambda: proxy.context.admission.queued == 8)
        assert (await proxy.post(prompt="x" * 950)).status == 429
        proxy["decode-0"].go.set()
        await asyncio.gather(*requests)


async def test_a_queue_for_a_dead_decode_is_served_by_prefill():
    async with rig(max_active=2, max_queue=3) as proxy:
        requests = await fill(proxy, 5)
        await proxy["decode-0"].kill()
        assert await asyncio.gather(*requests) == [expected_text()] * 5


async def test_a_new_decode_engine_shortens_the_queue():
    async with rig(1, 2, max_active=1) as proxy:
        await proxy.put_table(["prefill-0", "decode-0"])
        first, second = await fill(proxy, 2)
        await proxy.put_table()
        assert await second == expected_text()
        proxy["decode-0"].go.set()
        await first


@pytest.mark.slow
@pytest.mark.parametrize("reads_in_the_end", [True, False])
async def test_a_slow_reader_holds_the_engine_back(reads_in_the_end):
    async with rig(token_gap_timeout=1) as proxy:
        decode = proxy["decode-0"]
        decode.padding = "x" * 100_000
        proxy.server.idle_timeout = 60 if reads_in_the_end else 2
        client = socket.create_connection(("127.0.0.1", proxy.port))
        data = json.dumps({"prompt": "a", "max_tokens": 600, "stream": True}).encode()
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        await until(lambda: any(connection.is_congested for connection in proxy.server.connections))
        (connection,) = proxy.server.connections
        await asyncio.sleep(1.5)  # longer than the gap deadline, which must not blame the engine
        assert decode.sent_tokens < 600
        assert connection.transport.get_write_buffer_size() < 2**20
        if reads_in_the_end:
            with client.makefile("rb") as file:
                text = await asyncio.to_thread(file.read)
            assert text.count(b"data: ") == 601
        await until(lambda: not decode.running)
        assert not proxy.ejected()
        client.close()


async def send_long(proxy, count, tokens=5000):
    requests, before = [], proxy.context.in_flight
    for index in range(count):
        requests.append(asyncio.create_task(proxy.post(prompt=[before + index] * tokens, max_tokens=1)))
        await until(lambda: proxy.context.in_flight == before + len(requests))
    return requests


async def statuses(requests):
    return {response.status for response in await asyncio.gather(*requests)}


async def test_thirty_long_prompts_wait_in_the_proxy_and_leave_their_places_to_a_short_one():
    async with rig(2, 1, max_active=4) as proxy:
        for name in ("prefill-0", "prefill-1"):
            proxy[name].go.clear()
        requests = await send_long(proxy, 30)
        assert await proxy.metric("pdctl_queue_depth") == 28
        requests.pop().cancel()
        requests.append(asyncio.create_task(proxy.post()))
        await until(lambda: proxy["prefill-0"].running + proxy["prefill-1"].running == 3)
        for name in ("prefill-0", "prefill-1"):
            proxy[name].go.set()
        assert await statuses(requests) == {200}
        assert not proxy.ejected()


@pytest.mark.parametrize("event", ["death", "newcomer"])
async def test_held_prompts_move_to_another_prefill(event):
    async with rig(2, 1) as proxy:
        await proxy.put_table(["prefill-0", "decode-0"])
        proxy["prefill-0"].go.clear()
        first, *held = await send_long(proxy, 3)
        if event == "death":
            await proxy["prefill-0"].kill()
        else:
            await proxy.put_table()
        assert await statuses(held) == {200}
        proxy["prefill-0"].go.set()
        assert await statuses([first]) == {200}


async def test_what_cannot_get_its_first_token_in_time_is_refused_at_once():
    async with rig(first_token_timeout=1200) as proxy:
        proxy.context.upstreams.engines["prefill-0"].backlog.token_seconds = 0.1
        proxy["prefill-0"].go.clear()
        requests = await send_long(proxy, 2)
        refused = await proxy.post(prompt=[9] * 5000)
        assert refused.status == 429
        assert 240 < int(refused.headers["Retry-After"]) <= 300  # 1,500 s of work, less what has passed
        requests += await send_long(proxy, 1, tokens=100)
        proxy["prefill-0"].go.set()
        assert await statuses(requests) == {200}


async def test_a_request_waits_for_kv_space_unless_it_is_small_or_shares_a_prefix():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.metrics = cache_metrics(16, 250)
        await proxy.read_metrics()
        decode.go.clear()
        requests = await send_long(proxy, 2, tokens=3000)
        assert proxy.context.admission.queued == 1
        requests += [asyncio.create_task(proxy.post(prompt=[0] * size)) for size in (3001, 20)]
        await until(lambda: decode.running == 3)
        assert len(proxy["prefill-0"].bodies) == 3
        decode.go.set()
        assert await statuses(requests) == {200}


async def test_a_queue_whose_pace_is_known_refuses_what_it_cannot_reach(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(admission, "monotonic", lambda: now[0])
    queue = ProxyContext(Settings(max_active=1), MemoryLog()).admission[""]
    own = share()
    tickets = [ticket(own) for _ in range(40)]
    assert queue.try_enter(tickets[0], body(10))
    waits = [asyncio.create_task(queue.wait(each, body(10))) for each in tickets[1:]]
    await until(lambda: queue.queued == 39)
    for each in tickets[:16]:
        now[0] += 30
        queue.leave(each)
    with pytest.raises(HttpError) as refusal:
        await queue.wait(ticket(own, now[0]), body(10))
    assert refusal.value.headers == b"retry-after: 120\r\n"  # 24 turns of 30 s, against 600 s
    for wait in waits:
        wait.cancel()


async def test_a_prompt_that_fits_no_engine_does_not_wait_for_kv_space():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.metrics = cache_metrics(16, 250)
        await proxy.read_metrics()
        (running,) = await fill(proxy, 1)
        proxy["prefill-0"].fault = 400
        oversized = asyncio.create_task(proxy.post(prompt=[1] * 5000))
        await until(lambda: oversized.done() or proxy.context.admission.queued)
        assert not proxy.context.admission.queued
        assert (await oversized).status == 400
        decode.go.set()
        await running


async def test_a_prompt_that_lent_its_place_goes_before_later_arrivals():
    async with rig(max_active=2) as proxy:
        prefill, queue = proxy["prefill-0"], proxy.context.admission
        prefill.go.clear()
        proxy["decode-0"].go.clear()
        requests = await send_long(proxy, 2) + await send_long(proxy, 3, tokens=10)
        await until(lambda: (queue.active, queue.queued) == (2, 3))
        prefill.go.set()
        await until(lambda: proxy["decode-0"].running == 2)
        requests.pop(0).cancel()
        await until(lambda: len(prefill.bodies) == 3)
        assert [each["prompt"][0] for each in prefill.bodies] == [0, 2, 1]
        proxy["decode-0"].go.set()
        assert await statuses(requests) == {200}


@pytest.mark.parametrize(("seed", "keys"), [(0, ""), (1, ""), (2, "ab"), (3, "abc")])
async def test_nothing_hangs_or_leaks_when_clients_leave_and_engines_are_replaced(seed, keys):
    rng, requests = Random(seed), []
    async with rig(2, 2, routing="auto", max_active=2) as proxy:
        proxy.context.use(Credentials({key: key for key in keys}))
        for engine in proxy.engines.values():
            engine.metrics = cache_metrics(16, 1000)
        await proxy.read_metrics()
        for _ in range(80):
            prompt = [rng.randrange(65, 70)] * rng.choice([10, 600, 5000, 9000])
            headers = {"x-api-key": rng.choice(keys)} if keys else None
            post = proxy.post(headers=headers, prompt=prompt, max_tokens=2, stream=rng.random() < 0.5)
            requests.append(asyncio.create_task(post))
            name, event = rng.choice(list(proxy.engines)), rng.random()
            if event < 0.3:
                rng.choice(requests[-10:]).cancel()
            elif event < 0.5:
                proxy[name].go.clear()
            elif event < 0.7:
                proxy[name].go.set()
            elif event < 0.8:
                await proxy.put_table(changes={name: {"draining": True}})
                await proxy.put_table(set(proxy.engines) - {name})
                await proxy.put_table()
            await asyncio.sleep(0.002)
        for engine in proxy.engines.values():
            engine.go.set()
        await asyncio.wait(requests)
        assert await statuses([request for request in requests if not request.cancelled()]) == {200}
        await until(lambda: not proxy.context.in_flight)
        assert not proxy.ejected()


async def test_a_prompt_beyond_the_context_waits_for_no_kv_space():
    async with rig(0, 0, 1, engines={"unified-0": {"metrics": cache_metrics(16, 1024)}}) as proxy:
        await proxy.read_metrics()
        engine = proxy["unified-0"]
        engine.go.clear()
        requests = []
        for token, length in ((97, 3000), (98, 3000), (99, 15_000)):
            requests.append(asyncio.create_task(proxy.post(prompt=[token] * length)))
            await until(lambda: engine.running + proxy.context.admission.queued == len(requests))
        assert proxy.context.admission.queued == 0
        engine.go.set()
        await asyncio.gather(*requests)
