import asyncio
import json

from tests.proxy.rig import expected_text, rig, until


async def test_only_a_new_epoch_lets_an_engine_back_in():
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault = "drop"
        await proxy.answer()
        proxy["decode-0"].fault = None
        entry = (await proxy.put_table())["engines"][1]
        assert entry == {
            "name": "decode-0",
            "epoch": 1,
            "ejected": True,
            "reason": "it closed the connection",
            "in_flight": 0,
            "leases": 0,
        }
        await proxy.put_table(changes={"decode-0": {"epoch": 2}})
        assert not proxy.ejected()


async def test_a_draining_engine_finishes_and_gets_nothing_new():
    async with rig(1, 2) as proxy:
        proxy["decode-0"].go.clear()
        request = asyncio.create_task(proxy.answer())
        await until(lambda: proxy["decode-0"].running)
        state = await proxy.put_table(changes={"decode-0": {"draining": True}})
        assert [engine["in_flight"] for engine in state["engines"]] == [1, 1, 0]
        assert [engine["leases"] for engine in state["engines"]] == [1, 0, 0]
        proxy["decode-0"].go.set()
        await request
        await asyncio.gather(*(proxy.answer() for _ in range(4)))
        assert len(proxy["decode-0"].bodies) == 1


async def test_a_prefill_is_free_once_decode_has_read_its_handle():
    async with rig() as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "hang", 3
        async with proxy.client.post("/v1/completions", json={"prompt": "a", "stream": True}):
            state = await proxy.control("GET", "/state")
            assert [engine["in_flight"] for engine in state["engines"]] == [0, 1]


async def test_drain_refuses_new_requests_and_finishes_the_rest():
    async with rig() as proxy:
        proxy["prefill-0"].go.clear()
        request = asyncio.create_task(proxy.answer())
        await until(lambda: proxy["prefill-0"].running)
        assert (await proxy.control("POST", "/drain"))["in_flight"] == 1
        assert (await proxy.post()).status == (await proxy.get("/health"))[0] == 503
        proxy["prefill-0"].go.set()
        assert await request == expected_text()


async def test_the_supervisors_degraded_flag_is_shown():
    async with rig() as proxy:
        await proxy.put_table(degraded=True)
        assert json.loads((await proxy.get("/health"))[1])["status"] == "degraded"


async def test_a_malformed_table_changes_nothing():
    async with rig() as proxy:
        for table in ([], {"engines": [{"name": "x"}]}, {"engines": [], "min_split_tokens": "many"}):
            assert (await proxy.control("PUT", "/engines", table))["error"]["code"] == 400
        assert await proxy.answer() == expected_text()


async def test_settings_change_in_the_running_proxy_and_its_counts_stay():
    async with rig(max_active=1) as proxy:
        await proxy.answer()
        proxy["decode-0"].go.clear()
        answers = asyncio.gather(proxy.answer(), proxy.answer())
        await until(lambda: proxy.context.admission.queued and proxy["decode-0"].running)
        settings = {"max_active": 2, "max_body": 500, "allowed_origins": ["https://chat.example"]}
        await proxy.control("PUT", "/settings", settings)
        await until(lambda: proxy["decode-0"].running == 2)
        proxy["decode-0"].go.set()
        await answers
        assert (await proxy.post(prompt="a" * 500)).status == 413
        reply = await proxy.post(headers={"origin": "https://chat.example"})
        assert reply.headers["access-control-allow-origin"] == "https://chat.example"
        assert await proxy.metric("pdctl_requests_total", outcome="ok") == 4
        assert await proxy.metric("pdctl_routed_total", mode="short") == 2  # `routing` is `auto` again


async def test_bad_settings_or_credentials_change_nothing():
    async with rig(api_key="key") as proxy:
        for path, body in (
            ("/settings", {"max_body": 1, "max_active": 0}),
            ("/settings", []),
            ("/credentials", {"keys": {}, "certificate": "not one"}),
            ("/credentials", {"unknown": 1}),
        ):
            assert (await proxy.control("PUT", path, body))["error"]["code"] == 400
        assert (await proxy.post()).status == 401
        assert await proxy.answer(headers={"x-api-key": "key"}) == expected_text()


async def test_a_prefill_hands_over_only_to_its_partners():
    async with rig(2, 2) as proxy:
        await proxy.put_table(
            changes={"prefill-0": {"partners": ["decode-1"]}, "prefill-1": {"partners": []}}
        )
        for _ in range(4):
            await proxy.answer()
        assert [len(each.bodies) for each in proxy.engines.values()] == [4, 0, 0, 4]
