import json

import pytest

from pdctl.proxy.credentials import Credentials
from pdctl.proxy.upstreams.discovery import parse_target
from pdctl.topology.load import load_topology
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, expected_text, rig

RESPONSES = "/v1/responses"
KEYS = Credentials({"ka": "alice", "kb": "bob", "kc": "carol"})
ALICE, BOB, CAROL = ({"authorization": f"Bearer {key}"} for key in KEYS.keys)


async def salt_of(proxy, headers, path=COMPLETIONS, **fields):
    """The one salt that every engine got."""
    assert (await proxy.post(path, headers, **fields)).status == 200
    (salt,) = {engine.bodies[-1].get("cache_salt") for engine in proxy.engines.values()}
    return salt


def store_as_vllm_does(engine):
    generate, engine.stored = engine._generate, {}

    async def generate_and_store(request, body, handle):
        reply = await generate(request, body, handle)
        answer = engine.stored.popitem()[1] | {"id": body["request_id"]}
        engine.stored[answer["id"]], reply.text = answer, json.dumps(answer)
        return reply

    engine._generate = generate_and_store


async def test_each_key_has_one_salt_on_every_route_and_in_every_proxy():
    salts = {"alice": set(), "bob": set()}
    for keys in (KEYS, Credentials({"kb": "", "ka": "renamed"})):
        async with rig() as proxy:
            assert await salt_of(proxy, ALICE) is None
            proxy.context.use(keys)
            for path in BODIES:
                salts["alice"].add(await salt_of(proxy, ALICE, path))
                salts["bob"].add(await salt_of(proxy, {"x-api-key": "kb"}, path, stream=True))
    async with rig(0, 0, 1, engines={"unified-0": {"is_pooling": True}}) as proxy:
        proxy.context.use(KEYS)
        salts["alice"].add(await salt_of(proxy, ALICE, "/v1/embeddings", input="text"))
    assert len(salts["alice"]) == len(salts["bob"]) == 1
    assert len(salts["alice"] | salts["bob"]) == 2


async def test_a_clients_own_salts_part_its_cache_and_reach_no_other():
    async with rig() as proxy:
        proxy.context.use(KEYS)
        salts = [await salt_of(proxy, ALICE, cache_salt=salt) for salt in (None, "x", "y")]
        salts += [await salt_of(proxy, BOB, cache_salt=salt) for salt in ("x", *salts)]
        assert len(set(salts)) == 7
        assert await salt_of(proxy, ALICE, cache_salt="x") == salts[1]
        assert (await proxy.post(headers=ALICE, cache_salt=5)).status == 400


async def test_named_keys_share_a_cache():
    async with rig(shared_cache=("alice", "bob")) as proxy:
        proxy.context.use(KEYS)
        assert await salt_of(proxy, ALICE) == await salt_of(proxy, BOB) != await salt_of(proxy, CAROL)
        assert await salt_of(proxy, ALICE, cache_salt="x") != await salt_of(proxy, BOB)
        await proxy.control("PUT", "/settings", {"routing": "always", "shared_cache": ["bob", "carol"]})
        assert await salt_of(proxy, ALICE) != await salt_of(proxy, BOB) == await salt_of(proxy, CAROL)


@pytest.mark.parametrize(("text", "names"), [("[alice, 7]", ("alice", "7")), ("alice", ("alice",))])
def test_a_topology_names_the_keys_that_share(tmp_path, text, names):
    (tmp_path / "t.yaml").write_text(f"model: org/model\nproxy: {{shared_cache: {text}}}")
    assert load_topology(tmp_path / "t.yaml", None, ()).proxy.shared_cache == names


async def test_a_resumed_stream_keeps_its_salt():
    async with rig(1, 2) as proxy:
        proxy.context.use(KEYS)
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 5
        assert await proxy.answer(CHAT, headers=ALICE, stream=True) == expected_text(CHAT)
        salts = [body["cache_salt"] for engine in proxy.engines.values() for body in engine.bodies]
        assert salts == salts[:1] * 4


async def test_routing_expects_no_hit_on_another_keys_prompt():
    async with rig(routing="auto") as proxy:
        proxy.context.use(KEYS)
        for headers in (ALICE, ALICE, BOB):
            await proxy.post(headers=headers, prompt="word " * 600)
        assert [line.split()[4] for line in proxy.log] == ["mode=split", "mode=short", "mode=split"]


async def test_two_keys_never_name_the_same_cached_image():
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": None, "uuid": "cat"}]}]
    async with rig(0, 0, 1) as proxy:
        proxy.context.use(KEYS)
        for headers in (ALICE, BOB, ALICE):
            await proxy.post(CHAT, headers, messages=messages)
        first, other, again = (
            body["messages"][0]["content"][0]["uuid"] for body in proxy["unified-0"].bodies
        )
        assert first == again != other


@pytest.mark.parametrize("inner_keys", [KEYS, Credentials()])
async def test_a_stored_response_belongs_to_its_key_through_any_outer_proxy(inner_keys):
    async with rig(0, 0, 1, shared_cache=("alice", "bob")) as inner:
        inner.context.use(inner_keys)
        store_as_vllm_does(engine := inner["unified-0"])
        targets = [parse_target("unified", f"http://127.0.0.1:{inner.port}")]
        async with rig(0, 0, targets=targets) as outer:
            outer.context.use(KEYS)
            name = json.loads((await outer.post(RESPONSES, ALICE)).content_text)["id"]
            await outer.post(RESPONSES, BOB, request_id=name, input="in its place")
            assert engine.stored[name]["usage"]["prompt_tokens"] == len(BODIES[RESPONSES]["input"])
            assert engine.bodies[0]["cache_salt"] != engine.bodies[1]["cache_salt"]
        async with rig(0, 0, targets=targets) as restarted:
            restarted.context.use(KEYS)
            for headers, status in ((CAROL, 404), (ALICE, 200)):
                replies = (
                    await restarted.client.get(f"{RESPONSES}/{name}", headers=headers),
                    await restarted.post(RESPONSES, headers, previous_response_id=name),
                    await restarted.post(f"{RESPONSES}/{name}/cancel", headers),
                )
                assert [reply.status for reply in replies] == [status] * 3


async def test_a_response_is_found_by_the_id_that_its_client_chose():
    async with rig(0, 0, 1, shared_cache=("alice", "bob")) as proxy:
        proxy.context.use(KEYS)
        store_as_vllm_does(proxy["unified-0"])
        await proxy.post(RESPONSES, ALICE, request_id="mine")
        for headers, status in ((BOB, 404), (ALICE, 200)):
            assert (await proxy.post(f"{RESPONSES}/mine/cancel", headers)).status == status


async def test_a_name_that_may_be_a_key_stays_out_of_the_log():
    async with rig() as proxy:
        proxy.context.use(Credentials({"ka": "kb", "kb": "was 9f2c41d07be3a8556c10"}))
        for headers in (ALICE, BOB):
            await proxy.post(headers=headers)
        assert [line.partition(" client=")[2] for line in proxy.log] == ["#1", "#2"]
