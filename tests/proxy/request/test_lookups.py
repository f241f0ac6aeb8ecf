import json

import pytest

from tests.proxy.rig import rig

RESPONSES = "/v1/responses"


def storing(*names):
    return {name: {"stored": {}} for name in names}


async def test_the_version_and_one_model_are_shown():
    async with rig(0, 0, 1, engines={"unified-0": {"models": ["org/base", "é"]}}) as proxy:
        assert json.loads((await proxy.get("/version"))[1]) == {"version": "0.32.0"}
        for path, name in (("org/base", "org/base"), ("org%2Fbase", "org/base"), ("é", "é")):
            assert json.loads((await proxy.get(f"/v1/models/{path}"))[1])["id"] == name
        assert (await proxy.get("/v1/models/absent"))[0] == 404
        assert await proxy.metric("pdctl_requests_total", route="/v1/models/ID") == 4


async def test_a_conversation_follows_its_stored_response():
    async with rig(1, 3, engines=storing("prefill-0", "decode-0", "decode-1", "decode-2")) as proxy:
        await proxy.answer(RESPONSES, input="so that the next lands on another engine")
        earlier = {}
        for _ in range(4):
            reply = await proxy.post(RESPONSES, **earlier)
            assert reply.status == 200, reply.content_text
            earlier = {"previous_response_id": json.loads(reply.content_text)["id"]}
        assert [len(engine.stored) for engine in proxy.engines.values()] == [0, 1, 4, 0]
        path = f"{RESPONSES}/{earlier['previous_response_id']}"
        assert (await proxy.post(f"{path}/cancel")).status == 200
        assert json.loads((await proxy.get(path))[1])["status"] == "cancelled"
        assert (await proxy.get(f"{path}?stream=true"))[0] == 400


async def test_a_response_that_no_engine_holds_says_what_storing_needs():
    async with rig(1, 2) as proxy:
        reply = await proxy.post(RESPONSES, previous_response_id="resp_1")
        assert reply.status == 404 and "VLLM_ENABLE_RESPONSES_API_STORE=1" in reply.content_text
        await proxy["decode-1"].kill()
        assert (await proxy.get(f"{RESPONSES}/resp_1"))[0] == 503


@pytest.mark.parametrize("name", ["..", "a/../../health", "a b", "a\r\nb: c", "a?b", "a" * 201, 5])
async def test_a_response_id_stays_an_id(name):
    async with rig() as proxy:
        assert (await proxy.post(RESPONSES, previous_response_id=name)).status == 400


async def test_a_response_is_unavailable_while_its_engine_is_out():
    async with rig(0, 0, 2, engines=storing("unified-0", "unified-1")) as proxy:
        name = json.loads((await proxy.post(RESPONSES)).content_text)["id"]
        await proxy["unified-0"].kill()
        while not proxy.ejected():
            await proxy.answer()
        assert (await proxy.get(f"{RESPONSES}/{name}"))[0] == 503
        assert (await proxy.post(RESPONSES, previous_response_id=name)).status == 503


async def test_a_response_can_be_read_while_its_engine_drains():
    async with rig(0, 0, 2, engines=storing("unified-0", "unified-1")) as proxy:
        name = json.loads((await proxy.post(RESPONSES)).content_text)["id"]
        await proxy.put_table(changes={"unified-0": {"draining": True}})
        assert (await proxy.get(f"{RESPONSES}/{name}"))[0] == 200
