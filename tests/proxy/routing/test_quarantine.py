import asyncio
import json
from itertools import count
from time import monotonic

import openai
import pytest

from pdctl.proxy.credentials import Credentials
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.routing import quarantine
from pdctl.proxy.routing.quarantine import EngineDeath, Quarantine
from pdctl.proxy.upstreams import health
from pdctl.proxy.wire.errors import QuarantinedError
from tests.proxy.rig import MemoryLog, expected_text, rig, until

KILLER = "crash"
_epochs = count(2)


@pytest.fixture(autouse=True)
def no_wait_for_a_comeback(monkeypatch):
    monkeypatch.setattr(health, "COMEBACK_SECONDS", 0)


def make_fragile(engine, fault):
    """From the killer's arrival until it is healed, the engine fails everything with this fault."""
    generate = engine._generate
    engine.deaths = 0

    async def generate_or_die(request, body, handle):
        if body.get("prompt") == KILLER and not engine.fault:
            engine.fault, engine.health, engine.deaths = fault, 503, engine.deaths + 1
        await asyncio.sleep(0)  # so that requests which were let go together all meet the fault
        if engine.fault == "drop":  # a dead server takes no second connection either
            await engine._break_down(request)
        return await generate(request, body, handle)

    engine._generate = generate_or_die


async def heal(proxy, *, alone=False):
    await until(lambda: not proxy.context.background_tasks)
    for engine in proxy.engines.values():
        engine.fault, engine.health = None, 200
    if not alone:
        await proxy.put_table(changes={name: {"epoch": next(_epochs)} for name in proxy.engines})
    await until(lambda: not proxy.ejected())


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["drop", "dead", "error", 500])
async def test_a_request_that_killed_the_only_engine_twice_is_refused(quick_checks, fault, stream, alone):
    async with rig(0, 0, 1, alone=alone) as proxy:
        engine = proxy["unified-0"]
        make_fragile(engine, fault)
        for serial in range(4):
            incidental = dict.fromkeys(("user", "cache_salt", "request_id"), str(serial))
            response = await proxy.post(prompt=KILLER, stream=stream, seed=serial, **incidental)
            await heal(proxy, alone=alone)
        assert (response.status, engine.deaths) == (422, 2)
        assert "Engines died" in json.loads(response.content_text)["error"]["message"]
        assert await proxy.answer() == expected_text()
        assert await proxy.metric("pdctl_quarantines_total") == 1
        assert await proxy.metric("pdctl_requests_total", outcome="quarantined") >= 2
        assert sum("is quarantined" in line for line in proxy.log) == 1


async def test_a_lease_on_the_prefill_is_no_company_for_its_killer():
    async with rig(1, 1, fallback=False) as proxy:
        prefill, decode = proxy.engines.values()
        make_fragile(prefill, "dead")
        decode.go.clear()
        waiting = asyncio.create_task(proxy.answer())
        await until(lambda: decode.running)
        statuses = []
        for _ in range(2):
            assert proxy.context.upstreams.engines["prefill-0"].usage.leases == 1
            statuses.append((await proxy.post(prompt=KILLER)).status)
            await heal(proxy)
        assert statuses == [503, 422]
        decode.go.set()
        assert await waiting == expected_text()


async def test_the_official_client_gives_up_at_the_refusal_and_engines_are_left():
    async with rig(2, 2) as proxy:
        for engine in proxy.engines.values():
            make_fragile(engine, "dead")
        client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{proxy.port}/v1", api_key="-", max_retries=9)
        async with client:
            with pytest.raises(openai.UnprocessableEntityError):
                await client.post("/completions", cast_to=object, body={"prompt": KILLER})
        assert await proxy.metric("pdctl_requests_total") == 2
        assert await proxy.answer() == expected_text()


@pytest.mark.parametrize("fault", ["dead", 500])
@pytest.mark.parametrize("position", range(3))
async def test_bystanders_that_are_sent_again_beside_the_killer_are_not_refused(position, fault):
    prompts = ["one", "two"]
    prompts.insert(position, KILLER)
    async with rig(0, 0, 1) as proxy:
        engine = proxy["unified-0"]
        make_fragile(engine, fault)
        for _ in range(4):
            engine.go.clear()
            requests = []
            for prompt in prompts:
                requests.append(asyncio.create_task(proxy.post(prompt=prompt)))
                await until(lambda sent=requests: proxy.context.in_flight == sum(not r.done() for r in sent))
            await until(lambda: engine.running)
            engine.go.set()
            statuses = {p: r.status for p, r in zip(prompts, await asyncio.gather(*requests), strict=True)}
            assert 422 not in (statuses["one"], statuses["two"])
            await heal(proxy)
        assert statuses == {"one": 200, "two": 200, KILLER: 422}
        assert engine.deaths <= 3


@pytest.mark.parametrize("engines", [(0, 0, 1), (1, 1, 0), (0, 0, 3)])
@pytest.mark.parametrize("copies", [1, 3])
async def test_a_prompt_that_is_answered_between_an_operators_kills_is_never_refused(engines, copies):
    async with rig(*engines) as proxy:
        for kill in range(4):
            for engine in proxy.engines.values():
                engine.fault = "dead"
                engine.go.clear()
            requests = asyncio.gather(*(proxy.post(cache_salt=f"{kill} {copy}") for copy in range(copies)))
            await until(lambda: sum(engine.running for engine in proxy.engines.values()) == copies)
            for engine in proxy.engines.values():
                engine.go.set()
            assert min(response.status for response in await requests) >= 500
            await heal(proxy)
            assert await proxy.answer() == expected_text()
            assert not proxy.context.quarantine.suspects


async def test_no_request_is_fingerprinted_while_no_engine_has_died(monkeypatch):
    monkeypatch.delattr(RequestBody, "fingerprint")
    async with rig() as proxy:
        assert await proxy.answer() == await proxy.answer(stream=True) == expected_text()


def body(prompt, **fields):
    return RequestBody(COMPLETIONS, json.dumps({**fields, "prompt": prompt}).encode())


def strike(book, request):
    book.strike(request, EngineDeath("unified-0", "id", quarantine.monotonic() + 1, True, False))


def test_a_refusal_ends_and_one_more_death_renews_it(monkeypatch):
    book, now = Quarantine(MemoryLog()), monotonic()
    monkeypatch.setattr(quarantine, "monotonic", lambda: now)
    strike(book, body(KILLER, n=2))
    for _ in range(2):
        strike(book, body(KILLER, n=2))
        with pytest.raises(QuarantinedError):
            book.check(body(KILLER, stop=None, n=2))
        assert book.check(body(KILLER, n=1)) == 0
        now += quarantine.REFUSAL_SECONDS + 1
        assert book.check(body(KILLER, n=2)) >= 2
    now += quarantine.MEMORY_SECONDS
    assert (book.check(body(KILLER, n=2)), len(book.suspects)) == (0, 0)


def test_a_crowd_of_bystanders_fills_neither_memory_nor_the_killers_place(monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_SUSPECTS", 8)
    book = Quarantine(MemoryLog())
    for prompt in (KILLER, KILLER, *map(str, range(50))):
        strike(book, body(prompt))
    assert len(book.suspects) == 8
    with pytest.raises(QuarantinedError):
        book.check(body(KILLER))


async def test_a_refusal_holds_for_one_key_and_the_seed_that_killed():
    alice, bob = {"x-api-key": "ka"}, {"x-api-key": "kb"}
    async with rig(0, 0, 1) as proxy:
        proxy.context.use(Credentials({"ka": "", "kb": ""}))
        for _ in range(2):
            proxy["unified-0"].fault = "dead"
            await proxy.post(headers=alice, seed=13)
            await heal(proxy)
        proxy.context.use(Credentials({"kb": "", "ka": "renamed"}))
        asked = ((bob, 13), (alice, None), (alice, 14), (alice, 13))
        statuses = [(await proxy.post(headers=headers, seed=seed)).status for headers, seed in asked]
        assert statuses == [200, 200, 200, 422]


async def test_streams_that_saw_two_deaths_run_side_by_side_after_their_first_tokens():
    async with rig(0, 0, 1) as proxy:
        engine = proxy["unified-0"]

        def send():
            return asyncio.gather(*(proxy.post(prompt=str(number), stream=True) for number in range(8)))

        for _ in range(2):
            engine.fault = "dead"
            engine.go.clear()
            streams = send()
            await until(lambda: engine.running == 8)
            engine.go.set()
            await streams
            await heal(proxy)
        assert [suspect.strikes for suspect in proxy.context.quarantine.suspects.values()] == [2] * 8
        engine.pause_after = 3
        streams = send()
        await until(lambda: engine.running == 8, seconds=10)
        engine.pause_after = None
        assert [reply.status for reply in await streams] == [200] * 8


@pytest.mark.parametrize(("had_begun", "deaths"), [(False, 3), (True, 4)])
def test_a_stream_that_once_began_is_refused_only_after_a_whole_turn(had_begun, deaths):
    book = Quarantine(MemoryLog())
    for number in range(deaths):
        assert book.check(body(KILLER)) == number
        book.strike(
            body(KILLER), EngineDeath("unified-0", "id", monotonic() + 1, False, number >= 2, had_begun)
        )
    with pytest.raises(QuarantinedError):
        book.check(body(KILLER))
