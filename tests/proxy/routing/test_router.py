import asyncio

from pdctl.proxy.routing import affinity
from pdctl.proxy.upstreams.table import Upstream
from tests.proxy.rig import expected_text, rig, until


def served(proxy, role):
    return [len(engine.bodies) for engine in proxy.engines.values() if engine.role == role]


async def test_auto_sends_short_prompts_straight_to_decode():
    async with rig(routing="auto", min_split_tokens=100) as proxy:
        await proxy.answer(prompt="word " * 20)
        await proxy.answer(prompt=[65] * 99)
        assert served(proxy, "prefill") == [0]
        await proxy.answer(prompt="word " * 100)
        await proxy.answer(prompt=[65] * 100)
        assert served(proxy, "prefill") == [2]
        await proxy.put_table(min_split_tokens=1000)
        await proxy.answer(prompt="word " * 100)
        assert await proxy.metric("pdctl_routed_total", mode="short") == 3


async def test_idle_engines_take_turns():
    async with rig(3, 2) as proxy:
        for index in range(12):
            await proxy.answer(prompt=f"{index} " * 300)
        assert (served(proxy, "prefill"), served(proxy, "decode")) == ([4, 4, 4], [6, 6])


async def test_a_prefix_returns_to_its_prefill_unless_the_salt_differs():
    async with rig(3, 1) as proxy:
        for turn in range(4):
            await proxy.answer(prompt="shared " * 200 + "more " * turn)
        assert served(proxy, "prefill") == [4, 0, 0]
        await proxy.answer(prompt="shared " * 200, cache_salt="other")
        assert served(proxy, "prefill") == [4, 1, 0]


async def test_queued_prompt_size_outweighs_count_and_affinity():
    async with rig(2, 1) as proxy:
        for name in ("prefill-0", "prefill-1"):
            proxy[name].go.clear()
        requests = []
        for prompt in ("x" * 40_000, "x" * 600, "y" * 600, "z" * 600):
            requests.append(asyncio.create_task(proxy.answer(prompt=prompt, max_tokens=1)))
            await until(lambda: sum(served(proxy, "prefill")) == len(requests))
        assert served(proxy, "prefill") == [1, 3]
        for engine in proxy.engines.values():
            engine.go.set()
        await asyncio.gather(*requests)


async def test_a_busy_decode_is_passed_over():
    async with rig(1, 2) as proxy:
        proxy["decode-0"].go.clear()
        stuck = asyncio.create_task(proxy.answer())
        await until(lambda: proxy["decode-0"].running)
        for _ in range(4):
            await proxy.answer()
        assert served(proxy, "decode") == [1, 4]
        proxy["decode-0"].go.set()
        await stuck


async def test_unified_engines_share_whole_requests_and_are_not_degraded():
    async with rig(0, 0, 2, fallback=False) as proxy:
        for _ in range(4):
            assert await proxy.answer() == expected_text()
        assert served(proxy, "unified") == [2, 2]
        assert await proxy.metric("pdctl_routed_total", mode="unified") == 4
        assert await proxy.metric("pdctl_degraded") == 0


def test_the_prefix_index_forgets_only_what_goes_unused(monkeypatch):
    monkeypatch.setattr(affinity, "GENERATION_SIZE", 8)
    index, engine = affinity.PrefixIndex(), Upstream("prefill-0", "prefill", "http://127.0.0.1:1")
    prompts = [affinity.hash_prefixes(bytes([number]) * 300, "") for number in range(50)]
    for prefixes in prompts:
        index.record(prefixes, engine)
        index.record(prompts[0], engine)
    assert index.match(prompts[0]) == index.match(prompts[-1]) == {engine: 256}
    assert index.match(prompts[1]) == {}
