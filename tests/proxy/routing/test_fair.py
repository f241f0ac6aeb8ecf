import asyncio
from collections import Counter
from random import Random

import pytest

from pdctl.proxy.credentials import Credentials
from pdctl.proxy.limits import Limits
from pdctl.proxy.routing.clients import Client
from pdctl.proxy.routing.fair import FairQueue, Heap, Share, Ticket, VirtualClock
from tests.proxy.rig import cache_metrics, rig, until

KEYS = Credentials({"a": "alice", "b": "bob"})


def share(clock=None, weight=1):
    client = Client("")
    client.limits = Limits(weight)
    return Share(client, clock or VirtualClock())


def ticket(own=None, arrived=0.0, is_shared=False, prompt=0):
    return Ticket(own or share(), arrived, prompt, 0, is_shared)


def fill(queue, own, count, prompt=100):
    for _ in range(count):
        own.catch_up()
        queue.add(ticket(own, prompt=prompt), own, 0)


def serve(queue, count, uncached=None):
    served = Counter()
    for _ in range(count):
        queue.serve(first := queue.first())
        first.charge((uncached or {}).get(first.share, first.prompt))
        served[first.share] += 1
    return served


def test_clients_share_by_work_and_weight_and_cached_tokens_are_cheap():
    queue, clock = FairQueue(), VirtualClock()
    plain, weighty, long, cached = share(clock), share(clock, 3), share(clock), share(clock)
    for own, prompt in ((plain, 100), (weighty, 100), (long, 500), (cached, 100)):
        fill(queue, own, 200, prompt)
    served = serve(queue, 142, {cached: 0})
    assert served == pytest.approx({plain: 10, weighty: 30, long: 2, cached: 100}, abs=1)


def test_idleness_earns_no_credit_and_an_idle_machine_leaves_no_debt():
    queue, clock = FairQueue(), VirtualClock()
    early, late = share(clock), share(clock)
    for _ in range(1000):
        early.catch_up()
        ticket(early, prompt=100).charge(100)
    fill(queue, early, 50)
    fill(queue, late, 50)
    assert serve(queue, 20) == {early: 10, late: 10}


def test_a_refund_moves_a_waiting_client_forward():
    queue, clock = FairQueue(), VirtualClock()
    first, second = share(clock), share(clock)
    fill(queue, first, 2, 10**6)
    fill(queue, second, 2)
    queue.serve(refused := queue.first())
    refused.charge(10**6)
    serve(queue, 1)
    refused.refund()
    assert queue.first().share is first


def test_the_heap_follows_changes_and_stays_small():
    rng, heap, priorities = Random(0), Heap(), {}
    for _ in range(3000):
        if (item := rng.randrange(30)) in priorities and rng.random() < 0.3:
            heap.remove(item)
            del priorities[item]
        else:
            priorities[item] = rng.random()
            heap.set(item, priorities[item])
        assert not priorities or heap.lowest() == min(priorities, key=priorities.get)
        assert len(heap._heap) < 100


async def send(proxy, key, count, tokens=10, **fields):
    """Each prompt is unlike the others, and ends in its key."""
    requests, before = [], proxy.context.in_flight
    for index in range(before, before + count):
        prompt = [index] * (tokens - 1) + [ord(key)]
        post = proxy.post(headers={"x-api-key": key}, prompt=prompt, max_tokens=1, **fields)
        requests.append(request := asyncio.create_task(post))
        await until(lambda: request.done() or proxy.context.in_flight > index)  # noqa: B023
    return requests


async def with_keys(proxy, engine):
    proxy.context.use(KEYS)
    for caller in proxy.context.keys.values():
        caller.secret = b"spares the slow hash"
    proxy[engine].go.clear()
    return proxy[engine]


def senders(engine):
    return "".join(chr(body["prompt"][-1]) for body in engine.bodies)


async def finish(engine, requests):
    engine.go.set()
    return [response.status for response in await asyncio.gather(*requests)]


@pytest.mark.parametrize("tokens", [200, 2000])
@pytest.mark.parametrize(
    ("layout", "name", "stream"),
    [((1, 1), "prefill-0", False), ((0, 0, 1), "unified-0", True), ((0, 0, 1), "unified-0", False)],
)
async def test_a_flood_waits_in_the_proxy_and_a_light_key_passes_it(layout, name, stream, tokens):
    async with rig(*layout, engines={name: {"metrics": cache_metrics(16, 10**5)}}) as proxy:
        await proxy.read_metrics()
        engine = await with_keys(proxy, name)
        requests = await send(proxy, "a", 12, tokens, stream=stream)
        requests += await send(proxy, "b", 1, tokens, stream=stream)
        await until(lambda: "b" in senders(engine))
        assert senders(engine) == {200: "aaaaab", 2000: "ab"}[tokens]
        assert set(await finish(engine, requests)) == {200}


async def test_a_lone_key_is_not_held_back():
    async with rig(0, 0, 1, api_key="a") as proxy:
        engine = proxy["unified-0"]
        engine.go.clear()
        post = {"headers": {"x-api-key": "a"}, "stream": True, "max_tokens": 1}
        requests = [asyncio.create_task(proxy.post(prompt=[n] * 2000, **post)) for n in range(8)]
        await until(lambda: engine.running == 8)
        assert set(await finish(engine, requests)) == {200}


@pytest.mark.parametrize(("tokens", "settings"), [(10, {"max_active": 1}), (2000, {})])
async def test_busy_keys_take_turns_by_weight_in_both_waits(tokens, settings):
    async with rig(clients={"bob": {"weight": 3}}, **settings) as proxy:
        engine = await with_keys(proxy, "prefill-0")
        requests = await send(proxy, "a", 12, tokens) + await send(proxy, "b", 12, tokens)
        assert set(await finish(engine, requests)) == {200}
        assert 8 <= senders(engine)[:13].count("b") <= 10


@pytest.mark.parametrize(("tokens", "settings"), [(10, {"max_active": 1}), (2000, {})])
async def test_a_full_queue_refuses_the_heaviest_keys_newest_request(tokens, settings):
    async with rig(max_queue=4, **settings) as proxy:
        engine = await with_keys(proxy, "prefill-0")
        heavy = await send(proxy, "a", 5, tokens)
        light = await send(proxy, "b", 1, tokens)  # which need not wait
        post = proxy.post(headers={"x-api-key": "b"}, prompt=[98] * tokens, max_tokens=1)
        light.append(asyncio.create_task(post))
        assert (await heavy.pop()).status == 429
        assert set(await finish(engine, heavy + light)) == {200}


@pytest.mark.parametrize(("places", "floods"), [(4, 4), (40, 39)])
async def test_long_answers_leave_a_place_for_a_newcomer(places, floods):
    async with rig(max_active=places) as proxy:
        engine = await with_keys(proxy, "decode-0")
        requests = await send(proxy, "a", places + 2)
        await until(lambda: engine.running == floods)
        requests += await send(proxy, "b", 1)
        await until(lambda: engine.running == floods + 1)
        assert senders(engine)[-1] == "b"
        assert set(await finish(engine, requests)) == {200}
