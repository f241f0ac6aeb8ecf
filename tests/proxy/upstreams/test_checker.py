import asyncio
import sys

import pytest

from pdctl.errors import BadInputError
from pdctl.proxy.server import service
from pdctl.proxy.upstreams import checker
from pdctl.proxy.upstreams.discovery import DiscoveryTarget, parse_target, resolve
from tests.proxy.mock_engine import MockEngine
from tests.proxy.rig import expected_text, rig, until

pytestmark = pytest.mark.usefixtures("quick_checks")


async def test_health_follows_the_engines_without_any_request():
    async with rig(alone=True) as proxy:
        assert (await proxy.get("/health"))[0] == 200
        proxy["prefill-0"].health = 503
        await proxy["decode-0"].kill()
        await until(lambda: len(proxy.ejected()) == 2)
        assert (await proxy.get("/health"))[0] == 503
        proxy["prefill-0"].health = 200
        await proxy["decode-0"].start(port=proxy["decode-0"].port)
        await until(lambda: not proxy.ejected())
        assert await proxy.answer() == expected_text()
        assert "127.0.0.1" not in (await proxy.get("/metrics"))[1]


def test_a_silent_engine_is_noticed_within_five_seconds(monkeypatch):
    monkeypatch.undo()
    assert checker.INTERVAL_SECONDS + checker.HEALTH_SECONDS + 2 * service.SWEEP_SECONDS < 5


async def test_a_good_health_check_is_not_enough_after_failing_at_real_work():
    async with rig(1, 2, alone=True) as proxy:
        broken = proxy["decode-0"]
        broken.fault = 500
        await proxy.answer()
        await until(lambda: len(broken.bodies) > 4)
        assert proxy.ejected() == {"decode-0"}
        broken.fault = None
        await until(lambda: not proxy.ejected())


async def test_a_trial_carries_the_key_that_the_engine_wants():
    """Without it, a frozen engine's 401 would pass for a sign of life."""
    async with rig(1, 2, alone=True) as proxy:
        broken = proxy["decode-0"]
        broken.fault = 500
        await proxy.answer(headers={"Authorization": "Bearer key"})
        await until(lambda: len(broken.headers) > 2)
        assert {headers.get("Authorization") for headers in broken.headers} == {"Bearer key"}


@pytest.mark.slow
async def test_requests_leave_a_stopped_engine_before_their_deadline(monkeypatch):
    monkeypatch.setattr(checker, "HEALTH_SECONDS", 0.4)
    async with rig(2, 1, alone=True) as proxy:
        proxy["prefill-0"].fault = proxy["prefill-0"].health = "hang"
        assert await proxy.answer() == expected_text()
        assert "prefill-0" in proxy.ejected()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
async def test_a_hundred_engines_share_the_load_as_they_come_and_go(monkeypatch):
    monkeypatch.setattr(checker, "INTERVAL_SECONDS", 1)
    monkeypatch.setattr(checker, "HEALTH_SECONDS", 60)  # the engines share a loop that may be starved
    leases, port, engines = set(), 0, {"prefill": [], "decode": []}
    for net, role in enumerate(engines, 1):
        for index in range(50):
            engines[role].append(
                await MockEngine(f"{role}-{index}", leases).start(f"127.7.{net}.{index + 1}", port)
            )
            port = engines[role][-1].port
    listed = {role: members[:10] for role, members in engines.items()}
    everyone = engines["prefill"] + engines["decode"]

    async def resolver(name):
        return [engine.host for engine in listed[name]]

    targets = [parse_target(role, f"dns+http://{role}:{port}") for role in engines]
    async with rig(0, 0, targets=targets, resolver=resolver) as proxy:
        upstreams = proxy.context.upstreams

        async def load_until(condition):
            async def client():
                while not condition():
                    assert await proxy.answer(stream=True, max_tokens=3) == expected_text(max_tokens=3)

            await asyncio.gather(*(client() for _ in range(16)))

        listed = dict(engines)
        await load_until(lambda: len(upstreams.groups.everyone.usable) == 100)
        for engine in everyone:
            engine.bodies.clear()
        await load_until(lambda: sum(len(engine.bodies) for engine in engines["decode"]) >= 500)
        counts = [len(engine.bodies) for engine in everyone]
        assert 8 <= min(counts) <= max(counts) <= 12

        listed = {role: members[:5] for role, members in engines.items()}
        await asyncio.gather(engines["decode"][0].kill(), load_until(lambda: len(upstreams.engines) == 10))
        assert await proxy.metric("pdctl_fallbacks_total") == 0
    await asyncio.gather(*(engine.kill() for engine in everyone))


async def test_an_engine_that_leaves_dns_finishes_and_a_dns_outage_removes_none():
    engine = await MockEngine("unified-0", set()).start()
    answers = [[engine.host]]

    async def resolver(name):
        if answers[-1] is None:
            raise OSError("no server")
        return answers[-1]

    targets = [parse_target("unified", f"dns+http://pods:{engine.port}")]
    async with rig(0, 0, targets=targets, resolver=resolver) as proxy:
        answers.append(None)
        await until(lambda: any("cannot look up pods" in line for line in proxy.log))
        engine.go.clear()
        request = asyncio.create_task(proxy.answer())
        await until(lambda: engine.running)
        answers.append([])
        await until(lambda: not proxy.context.upstreams.can_serve)
        engine.go.set()
        assert await request == expected_text()
        await until(lambda: not proxy.context.upstreams.engines)
    await engine.kill()


async def test_the_real_resolver_gives_one_address_for_a_dual_stack_name():
    assert await resolve("localhost") == ["127.0.0.1"]


def test_urls():
    assert parse_target("decode", "dns+http://a.svc.:81") == DiscoveryTarget(
        "decode", "http", "a.svc.", 81, True
    )
    assert parse_target("decode", "localhost:81/v1/") == DiscoveryTarget(
        "decode", "http", "localhost", 81, False
    )
    assert parse_target("decode", "https://[::1]").url("::1") == "https://[::1]:443"


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ftp://a",
        "http://",
        "http://a:b",
        "http://a:0",
        "http://a:99999",
        "http://a/b",
        "http://a b",
        "http://[",
        "u:p@a",
    ],
)
def test_bad_urls(url):
    with pytest.raises(BadInputError, match="decode URL"):
        parse_target("decode", url)
