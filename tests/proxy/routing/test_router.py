import asyncio
import json
from random import Random
from time import monotonic

import pytest

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.routing.router import least_loaded
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.backlog import PromptJob
from pdctl.proxy.upstreams.table import Upstream
from tests.proxy.rig import CHAT, MemoryLog, cache_metrics, expected_text, rig, until
from tests.proxy.routing.test_fair import ticket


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


def body(count, start=0):
    return RequestBody(COMPLETIONS, json.dumps({"prompt": list(range(start, start + count))}).encode())


class Fleet:
    """Engines with blocks of 128, which compute 500 tokens a second, and 40 in a token gap."""

    def __init__(self, *names, **settings):
        self.context = ProxyContext(Settings(**settings), MemoryLog())
        self.engines = self.context.upstreams.engines
        for name in names:
            self.engines[name] = engine = Upstream(
                name, name.split("-")[0], "http://127.0.0.1:1", self.context.settings.connector
            )
            engine.cache.resize(128, 50_000, is_enabled=True)
            engine.backlog.token_seconds = 0.002
        self.context.upstreams.refresh()
        self.context.router.set_threshold(settings.get("min_split_tokens", 40))

    def queue(self, name, tokens):
        self.engines[name].usage.hold("request")
        self.engines[name].backlog.start(PromptJob(body(tokens, 90_000).prompt, tokens, ticket()), 0)

    def converse(self, name, streams=1):
        self.engines[name].cache.add(body(1000).prompt, (1000, 150))
        self.engines[name].usage.requests = streams

    def route(self, tokens):
        mode, engine, uncached = self.context.router.choose(body(tokens), (), 0, 0)
        return mode, engine.name, uncached


@pytest.mark.parametrize("connector", ["nixl", "tmpfs", "mooncake"])
def test_a_small_follow_up_goes_straight_to_the_decode_that_holds_it(connector):
    fleet = Fleet("prefill-0", "decode-0", "decode-1", connector=connector)
    fleet.converse("decode-1", streams=5)
    assert fleet.route(1160) == ("short", "decode-1", 136)


@pytest.mark.parametrize(("connector", "tokens"), [("nixl", 1600), ("tmpfs", 576)])
def test_a_large_follow_up_is_split_and_returns_to_its_decode(connector, tokens):
    fleet = Fleet("prefill-0", "decode-0", "decode-1", connector=connector)
    fleet.converse("decode-1")
    assert fleet.route(1600) == ("split", "prefill-0", tokens)
    assert (
        fleet.context.router.pick_decode(body(1600), fleet.engines["prefill-0"], (), 0, has_handle=True).name
        == "decode-1"
    )


@pytest.mark.parametrize(("connector", "mode"), [("nixl", "split"), ("tmpfs", "short")])
def test_over_tmpfs_decode_loads_what_prefill_holds(connector, mode):
    fleet = Fleet("prefill-0", "decode-0", connector=connector)
    fleet.engines["prefill-0"].cache.add(body(2048).prompt)
    fleet.engines["decode-0"].usage.requests = 1
    assert fleet.route(2060)[::2] == (mode, 12)


@pytest.mark.parametrize("settings", [{"routing": "always"}, {"min_split_tokens": 1000}])
def test_explicit_settings_go_by_length_alone(settings):
    fleet = Fleet("prefill-0", "decode-0", **settings)
    fleet.converse("decode-0")
    assert fleet.route(1160)[0] == "split"


def test_an_idle_decode_takes_a_modest_prompt_only_from_a_busy_prefill():
    fleet = Fleet("prefill-0", "decode-0")
    assert fleet.route(200)[0] == "split"
    fleet.queue("prefill-0", 3000)
    assert [fleet.route(tokens)[0] for tokens in (200, 3000)] == ["short", "split"]
    fleet.engines["decode-0"].usage.requests = 1
    assert fleet.route(200)[0] == "split"


def test_a_follow_up_is_not_a_fallback_when_prefill_is_gone():
    fleet = Fleet("decode-0", fallback=False)
    fleet.converse("decode-0")
    assert fleet.route(1160)[0] == "short"
    assert fleet.context.router.choose(body(3000), (), 0, 0) is None


@pytest.mark.parametrize("trouble", ["queue", "crowd", "full"])
def test_a_conversation_leaves_its_replica_only_for_a_good_reason(trouble):
    fleet = Fleet("unified-0", "unified-1")
    fleet.converse("unified-1", streams=6)
    assert fleet.route(1160)[1] == "unified-1"
    if trouble == "queue":
        fleet.queue("unified-1", 3000)
    elif trouble == "crowd":
        fleet.engines["unified-1"].usage.requests = 40
    else:
        fleet.engines["unified-1"].usage.kv_tokens = 50_000
    assert fleet.route(1160)[1] == "unified-0"


async def test_a_slow_prefill_gets_work_only_when_the_fast_one_is_far_behind():
    fleet = Fleet("prefill-0", "prefill-1", "decode-0", routing="always")
    fleet.engines["prefill-0"].backlog.token_seconds = 0.008
    for engine in fleet.engines.values():
        engine.backlog.measured_at = monotonic()
    fleet.context.upstreams.compare_speeds(monotonic())
    fleet.queue("prefill-1", 2000)
    assert fleet.route(1000)[1] == "prefill-1"
    fleet.queue("prefill-1", 8000)
    assert fleet.route(1000)[1] == "prefill-0"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("restart", ["epoch", "counters"])
async def test_a_chat_stays_on_its_decode_until_that_restarts(stream, restart):
    async with rig(1, 2, routing="auto") as proxy:
        await proxy.put_table(min_split_tokens=100)
        proxy["decode-0"].metrics = cache_metrics(128, 100) + "vllm:iteration_tokens_total_count 9\n"
        await proxy.read_metrics()
        messages = [{"role": "user", "content": "word " * 300}]

        async def turn():
            answer = await proxy.answer(CHAT, messages=messages, max_tokens=300, stream=stream)
            messages.extend([{"role": "assistant", "content": answer}, {"role": "user", "content": "More."}])

        for _ in range(3):
            await turn()
        assert (served(proxy, "prefill"), served(proxy, "decode")) == ([1], [3, 0])
        if restart == "epoch":
            await proxy.put_table(changes={"decode-0": {"epoch": 2}}, min_split_tokens=100)
        else:
            proxy["decode-0"].metrics = ""
            await proxy.read_metrics()
        await turn()
        assert served(proxy, "prefill") == [2]


@pytest.mark.parametrize("connector", ["nixl", "tmpfs"])
def test_not_weighing_the_decodes_changes_no_route(connector):
    def route(seed, always_weighs):
        rng, fleet = Random(seed), Fleet("prefill-0", "decode-0", "decode-1", connector=connector)
        if always_weighs:
            fleet.context.router._may_skip_prefill = lambda *_: True
        for name, engine in fleet.engines.items():
            engine.backlog.token_seconds = rng.choice([0, 1e-5, 0.002])
            if rng.random() < 0.3:
                fleet.converse(name, streams=rng.randrange(2))
            if rng.random() < 0.4:
                fleet.queue(name, rng.choice([100, 3000]))
        return fleet.route(rng.choice([39, 200, 1010, 1160, 3000]))

    assert [route(seed, False) for seed in range(200)] == [route(seed, True) for seed in range(200)]


def test_a_lease_is_not_load():
    fleet = Fleet("prefill-0", "prefill-1")
    leased, working = fleet.engines.values()
    for _ in range(2):
        leased.usage.hold("lease")
    working.usage.hold("request")
    assert least_loaded([working, leased]) is leased
    assert fleet.context.router.choose(body(100), (), 0, 0)[:2] == ("fallback", leased)
