"""Routing by the model's name."""

import asyncio
import json

import pytest

from pdctl.proxy.upstreams import listing, table
from tests.proxy.rig import CHAT, cache_metrics, expected_text, rig, until

WITH_ADAPTER = {"models": ["mock", "sql"]}
EMBEDDER = {"models": ["org/embedder"], "is_pooling": True}
TWO_PAIRS = {"prefill-1": {"models": ["other"]}, "decode-1": {"models": ["other"]}}


@pytest.fixture
def no_listing_is_fresh(monkeypatch):
    monkeypatch.setattr(table, "LISTING_AGE_SECONDS", -1)


async def listed(proxy):
    return [card["id"] for card in json.loads((await proxy.get("/v1/models"))[1])["data"]]


def models_asked(engine):
    return {body.get("model") for body in engine.bodies}


@pytest.mark.parametrize("alone", [False, True])
async def test_an_adapter_on_one_of_two_decodes_is_always_served(alone):
    async with rig(1, 2, alone=alone, engines={"prefill-0": WITH_ADAPTER, "decode-1": WITH_ADAPTER}) as proxy:
        for model in ("sql", "sql", "mock", "mock") * 2:
            assert await proxy.answer(model=model) == expected_text()
        assert await listed(proxy) == ["mock", "sql"]
        assert await proxy.metric("pdctl_handovers_total") == 8
        assert (await proxy.post("/tokenize", model="sql", prompt="a")).status == 200
        assert models_asked(proxy["decode-0"]) == {"mock"}


async def test_an_adapter_that_one_role_lacks_is_served_unsplit():
    async with rig(engines={"decode-0": WITH_ADAPTER}) as proxy:
        assert await proxy.answer(model="sql") == expected_text()
        assert await proxy.metric("pdctl_routed_total", mode="fallback") == 1


@pytest.mark.parametrize("dropped_by", ["prefill-0", "decode-0"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_adapter_that_an_engine_has_just_dropped_is_found_on_another(dropped_by, stream):
    names = ("prefill-0", "prefill-1", "decode-0", "decode-1")
    async with rig(2, 2, engines=dict.fromkeys(names, WITH_ADAPTER)) as proxy:
        proxy[dropped_by].models = ["mock"]
        assert await proxy.answer(model="sql", stream=stream) == expected_text()
        assert not proxy.leases and not proxy.ejected()
        for name in names:
            proxy[name].models = ["mock"]
        assert (await proxy.post(model="sql")).status == 404


async def test_a_new_adapter_is_found_when_it_is_first_asked_for(no_listing_is_fresh):
    async with rig(0, 0, 3) as proxy:
        proxy["unified-2"].models = ["mock", "sql"]
        assert await proxy.answer(model="sql") == expected_text()


async def test_an_adapter_spreads_to_an_engine_that_loads_it_later(monkeypatch):
    monkeypatch.setattr(listing, "INTERVAL_SECONDS", 0)
    async with rig(0, 0, 2, engines={"unified-0": WITH_ADAPTER}) as proxy:
        proxy["unified-1"].models = ["mock", "sql"]
        await until(lambda: len(proxy.context.upstreams.groups.of_model("sql").usable) == 2)


async def test_an_adapter_that_the_supervisor_announces_is_listed_when_it_gets_its_reply():
    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"].models = ["mock", "sql"]
        await proxy.put_table(changes={"unified-0": {"adapters": ["sql"]}})
        assert list(proxy.context.upstreams.cards) == ["mock", "sql"]


async def test_two_deployments_never_share_a_request():
    async with rig(2, 2, alone=True, engines=TWO_PAIRS) as proxy:
        for model in ("mock", "other", "other", "mock", "other"):
            assert await proxy.answer(CHAT, model=model) == expected_text(CHAT)
        assert [len(engine.bodies) for engine in proxy.engines.values()] == [2, 3, 2, 3]
        unknown = await proxy.post(model="typo")
        assert unknown.status == 404 and "Served here: mock, other." in unknown.content_text


@pytest.mark.parametrize("fields", [{}, {"model": None}, {"model": ""}])
async def test_a_request_with_no_model_goes_to_the_first_deployment_that_is_up(fields):
    async with rig(2, 2, engines=TWO_PAIRS) as proxy:
        for stream in (False, True):
            assert await proxy.answer(stream=stream, **fields) == expected_text()
        assert (await proxy.post("/tokenize", prompt="a", **fields)).status == 200
        assert [len(engine.bodies) for engine in proxy.engines.values()] == [2, 0, 3, 0]
        await proxy["prefill-0"].kill()
        await proxy["decode-0"].kill()
        assert await proxy.answer(**fields) == expected_text()
        assert proxy["prefill-1"].bodies and proxy["decode-1"].bodies


@pytest.mark.parametrize("embedder", ["unified-0", "unified-1"])
async def test_a_request_with_no_model_finds_the_kind_of_model_that_has_its_route(embedder):
    async with rig(0, 0, 2, engines={embedder: EMBEDDER}) as proxy:
        assert await proxy.answer(CHAT, stream=True) == expected_text(CHAT)
        assert (await proxy.post("/v1/embeddings", input="a")).status == 200
        proxy[embedder].is_pooling = False
        assert (await proxy.post("/v1/embeddings", input="a")).status == 404


async def test_a_handle_never_reaches_another_deployment():
    async with rig(2, 2, engines=TWO_PAIRS) as proxy:
        proxy["prefill-0"].go.clear()
        answer = asyncio.create_task(proxy.answer())
        await until(lambda: proxy["prefill-0"].running)
        await proxy.put_table(changes={"decode-0": {"draining": True}})
        proxy["prefill-0"].go.set()
        assert await answer == expected_text()
        assert [body["kv_transfer_params"]["lease"] for body in proxy["decode-1"].bodies] == ["prefill-1/1"]


async def test_a_broken_stream_is_never_continued_by_another_model():
    engines = {"unified-0": {"fault": "error", "fault_after": 5}, "unified-1": {"models": ["other"]}}
    async with rig(0, 0, 2, engines=engines) as proxy:
        assert '"error"' in (await proxy.post(stream=True)).content_text
        assert not proxy["unified-1"].bodies


@pytest.mark.parametrize("decode_aliases", [[], ["new"]])
async def test_a_model_that_is_being_renamed_stays_one_deployment(decode_aliases):
    engines = {
        "prefill-0": {"models": ["new"], "aliases": ["mock"], "root": "org/weights"},
        "decode-0": {"aliases": decode_aliases, "root": "org/weights"},
    }
    async with rig(engines=engines, fallback=False) as proxy:
        assert await proxy.answer(model="mock") == await proxy.answer() == expected_text()
        assert await proxy.metric("pdctl_handovers_total") == 2
        assert json.loads((await proxy.get("/health"))[1])["status"] == "ok"


async def test_an_alias_of_two_models_is_served_while_either_is_up():
    engines = {"unified-0": {"aliases": ["any"]}, "unified-1": {"models": ["other"], "aliases": ["any"]}}
    async with rig(0, 0, 2, engines=engines) as proxy:
        assert await proxy.answer(model="any") == await proxy.answer(model="any")
        assert not proxy["unified-1"].bodies
        await proxy["unified-0"].kill()
        assert await proxy.answer(model="any") == expected_text()


async def test_a_name_that_two_base_models_have_means_one_of_them():
    engines = {"prefill-0": WITH_ADAPTER, "decode-1": {"models": ["other", "sql"]}}
    async with rig(2, 2, alone=True, engines=TWO_PAIRS | engines) as proxy:
        await proxy.answer(model="sql")
        assert not proxy["decode-1"].bodies
        assert any("several base models have the name 'sql'" in line for line in proxy.log)


async def test_a_model_whose_engines_are_down_is_unavailable_and_the_other_serves():
    async with rig(0, 0, 2, engines={"unified-1": EMBEDDER}) as proxy:
        await proxy["unified-0"].kill()
        assert (await proxy.post(model="mock")).status == 503
        assert (await proxy.post("/v1/embeddings", model="org/embedder", input="a")).status == 200
        status, text = await proxy.get("/health")
        assert (status, json.loads(text)["status"]) == (200, "degraded")
        assert await listed(proxy) == ["org/embedder"]


async def test_a_busy_model_keeps_no_other_waiting():
    async with rig(0, 0, 2, engines={"unified-1": EMBEDDER}, max_active=1) as proxy:
        proxy["unified-0"].go.clear()
        chats = asyncio.gather(*(proxy.answer(model="mock") for _ in range(3)))
        await until(lambda: proxy.context.admission.queued == 2)
        assert (await proxy.post("/v1/embeddings", model="org/embedder", input="a")).status == 200
        proxy["unified-0"].go.set()
        await chats


async def test_engines_that_want_a_key_which_only_clients_have_still_serve():
    async with rig(0, 0, 1, engines={"unified-0": {"api_key": "theirs"}}) as proxy:
        headers = {"authorization": "Bearer theirs"}
        assert (await proxy.post(model="mock", headers=headers)).status == 200
        assert (await proxy.get("/v1/models"))[0] == 401
        assert (await proxy.client.get("/v1/models/mock", headers=headers)).status == 200


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/score", "/classify", "/pooling"])
async def test_pooling_requests_reach_their_model_unchanged(path):
    async with rig(1, 1, 1, engines={"unified-0": EMBEDDER}) as proxy:
        fields = {"model": "org/embedder", "input": ["a", "b"], "stream": True}
        assert json.loads((await proxy.post(path, **fields)).content_text)["model"] == "org/embedder"
        assert proxy["unified-0"].bodies == [fields]
        wrong = await proxy.post(path, model="mock", input="a")
        assert wrong.status == 404 and "kind of model" in wrong.content_text


async def test_embeddings_as_bytes_keep_their_description():
    async with rig(0, 0, 1, engines={"unified-0": EMBEDDER}) as proxy:
        reply = await proxy.client.post("/v1/embeddings", json={"input": "a", "encoding_format": "bytes"})
        assert (await reply.read(), reply.headers["metadata"]) == (b"\0\0\x80?", '{"shape": [1]}')


async def test_embeddings_do_not_wait_for_kv_space():
    async with rig(0, 0, 1, engines={"unified-0": EMBEDDER | {"metrics": cache_metrics(16, 1)}}) as proxy:
        await proxy.read_metrics()
        proxy["unified-0"].go.clear()
        requests = asyncio.gather(*(proxy.post("/v1/embeddings", input="a") for _ in range(4)))
        await until(lambda: proxy["unified-0"].running == 4)
        proxy["unified-0"].go.set()
        await requests


async def test_an_embedding_engine_that_computes_nothing_fails_its_trial():
    async with rig(0, 0, 1, engines={"unified-0": EMBEDDER | {"fault": 500}}) as proxy:
        assert (await proxy.post("/v1/embeddings", input="a")).status == 500
        await until(proxy.ejected)
