"""A proxy that runs alone, before engines that all call their model `mock`."""

import asyncio

import pytest

from pdctl.engine.metrics import EngineMetrics
from pdctl.errors import PdctlError
from pdctl.proxy.proof import canary, prover
from pdctl.proxy.upstreams.discovery import parse_target
from tests.proxy.mock_engine import MockEngine
from tests.proxy.rig import expected_text, rig, until

CACHED = "/home/%s/.cache/huggingface/hub/models--org--a/snapshots/%s"


def cache(dtype, block=16, blocks=1000):
    labels = f'block_size="{block}",cache_dtype="{dtype}",num_gpu_blocks="{blocks}"'
    return {"metrics": f"vllm:cache_config_info{{{labels}}} 1.0\n"}


def roots(*paths):
    return tuple({"root": path} for path in paths)


def adapters(*paths):
    return tuple({"models": ["mock", "sql"], "adapter_root": path} for path in paths)


OTHER_MODELS = [
    ({"aliases": ["pdctl-fingerprint-1f"]}, {"aliases": ["pdctl-fingerprint-2e"]}),
    ({"aliases": ["pdctl-fingerprint-1f@aa"]}, {"aliases": ["pdctl-fingerprint-1f@bb"]}),
    adapters("/lora/v1", "/lora/v2"),
    roots("org/a", "org/b"),
    roots("org/a", "other/a"),
    roots("/models/v1", "/models/v2"),
    roots("/data/a", "/mnt/b"),
    roots(CACHED % ("x", "1f"), CACHED % ("x", "2e")),
]
OTHER_CONTEXT = [({}, {"context": 8192})]
OTHER_KV = [({}, {"version": "0.36.0"}), (cache("auto"), cache("fp8"))]
SAME = [
    ({"aliases": ["pdctl-fingerprint-1f"]}, {"aliases": ["pdctl-fingerprint-1f"]}),
    ({"aliases": ["pdctl-fingerprint-1f@aa"]}, {"aliases": ["pdctl-fingerprint-1f"]}),
    adapters("/lora/sql", "/mnt/sql"),
    roots("/data/a", "/mnt/models/a/"),
    roots("org/a", "/mnt/A"),
    roots("org/a", CACHED % ("x", "1f")),
    roots(CACHED % ("x", "1f"), CACHED % ("y", "1f")),
    ({}, {"version": "0.32.0+cpu"}),
    ({}, {"context": None}),
    (cache("auto"), cache("bfloat16", block=128, blocks=50)),
]


@pytest.mark.parametrize("pair", OTHER_MODELS + OTHER_CONTEXT + OTHER_KV + SAME)
async def test_a_prefill_pairs_only_with_a_decode_of_its_model_and_kv(pair):
    async with rig(alone=True, engines=dict(zip(("prefill-0", "decode-0"), pair, strict=True))) as proxy:
        assert await proxy.answer(model="mock") == expected_text()
        assert await proxy.metric("pdctl_handovers_total") == (pair in SAME)
        assert "pdctl-fingerprint" not in (await proxy.get("/v1/models"))[1]
        assert any("engines with one model name differ" in line for line in proxy.log) == (pair not in SAME)


@pytest.mark.parametrize("pair", OTHER_MODELS + OTHER_CONTEXT + OTHER_KV + SAME)
async def test_whole_requests_take_turns_and_resume_only_within_one_model(pair):
    engines = dict(zip(("unified-0", "unified-1"), pair, strict=True))
    async with rig(0, 0, 2, alone=True, engines=engines) as proxy:
        for _ in range(4):
            await proxy.answer(model="mock")
        assert len(proxy["unified-0"].bodies) == (4 if pair in OTHER_MODELS else 2)
        proxy["unified-0"].fault, proxy["unified-0"].fault_after = "error", 5
        text = (await proxy.post(stream=True)).content_text
        assert ('"error"' in text) == (pair in OTHER_MODELS + OTHER_CONTEXT)


async def test_a_request_that_may_exceed_one_context_goes_to_the_longer():
    engines = {"unified-0": {"context": 512}, "unified-1": {"context": 8192}}
    async with rig(0, 0, 2, alone=True, engines=engines) as proxy:
        for _ in range(2):
            await proxy.post(prompt=[65] * 600, max_tokens=4)
            await proxy.post(prompt=[1, 2], max_tokens=600)
        assert [len(proxy[name].bodies) for name in engines] == [0, 4]


async def test_engines_that_demand_a_key_on_every_route_still_tell_their_release(monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "key")
    keyed = {"api_key": "key", "has_guard": True}
    async with rig(
        alone=True, engines={"prefill-0": keyed, "decode-0": keyed | {"version": "0.36.0"}}
    ) as proxy:
        assert await proxy.answer(model="mock") == expected_text()
        assert not await proxy.metric("pdctl_handovers_total")


async def test_an_engine_that_names_no_model_joins_neither_of_two():
    engines = {"decode-0": {"root": "org/a"}, "decode-1": {"root": "org/b"}, "prefill-0": {"api_key": "key"}}
    async with rig(1, 2, alone=True, engines=engines) as proxy:
        assert await proxy.answer(model="mock") == await proxy.answer() == expected_text()
        assert not proxy["prefill-0"].headers


async def test_an_engine_that_returns_with_another_model_loses_its_pair(quick_checks):
    async with rig(alone=True) as proxy:
        proxy["prefill-0"].health = 503
        await until(proxy.ejected)
        proxy["prefill-0"].root, proxy["prefill-0"].health = "org/new", 200
        await until(lambda: not proxy.ejected())
        assert await proxy.answer() == expected_text()
        assert not proxy["prefill-0"].bodies


@pytest.mark.parametrize("order", [("prefill", "decode"), ("decode", "prefill")])
async def test_a_rolling_update_of_pods_fails_no_request_and_mixes_no_kv(quick_checks, order):
    pods, leases = {}, set()
    for role in order:
        old = pods[role, "old"] = await MockEngine(f"{role}-old", leases).start()
        pods[role, "new"] = await MockEngine(f"{role}-new", leases).start("127.0.0.2", old.port)
        pods[role, "new"].root = "org/new"
    addresses = {role: ["127.0.0.1"] for role in order}
    targets = [parse_target(role, f"dns+http://{role}:{pods[role, 'old'].port}") for role in order]

    async def resolve(name):
        return addresses[name]

    async def ask_until(engines):
        while len(proxy.context.upstreams.engines) != engines:
            await asyncio.gather(*(proxy.answer(model="mock", stream=True) for _ in range(3)))
        assert await proxy.answer(model="mock") == expected_text()

    async with rig(0, 0, targets=targets, resolver=resolve, fallback=False) as proxy:
        for role in order:
            addresses[role] = ["127.0.0.1", "127.0.0.2"]
            await ask_until(3)
            addresses[role] = ["127.0.0.2"]
            await ask_until(2)
            await pods[role, "old"].kill()
    for age in ("old", "new"):
        handles = [body.get("kv_transfer_params") for body in pods["decode", age].bodies]
        assert {each["lease"].partition("/")[0] for each in handles if each} == {f"prefill-{age}"}
    for pod in pods.values():
        await pod.kill()


@pytest.mark.parametrize("fingerprint", ["same", "other"])
@pytest.mark.parametrize(
    ("root", "shares"),
    [(CACHED % ("y", "1f"), True), ("/mnt/a", True), (CACHED % ("x", "2e"), False), ("org/b", False)],
)
async def test_an_outer_proxy_shares_requests_among_deployments_of_one_model(fingerprint, root, shares):
    async with (
        rig(0, 0, 1, engines={"unified-0": {"root": CACHED % ("x", "1f")}}) as one,
        rig(0, 0, 1, engines={"unified-0": {"root": root}}) as two,
    ):
        await one.put_table(changes={"unified-0": {"fingerprint": "same"}})
        await two.put_table(changes={"unified-0": {"fingerprint": fingerprint}})
        targets = [parse_target("unified", f"http://127.0.0.1:{inner.port}") for inner in (one, two)]
        async with rig(0, 0, targets=targets) as outer:
            for _ in range(4):
                await outer.answer(model="mock")
            upstreams = outer.context.upstreams
            assert len(upstreams.groups.deployments[""].generators) == 1 + shares  # which sizes admission
            resumers = upstreams.groups.of_engine(upstreams.engines["unified-0"], "mock").engines
            assert len(resumers) == 1 + (shares and fingerprint == "same")
            assert any("differ" in line for line in outer.log) != shares
        assert len(two["unified-0"].bodies) == 2 * shares


@pytest.mark.parametrize("passes", [True, False])
async def test_a_canary_decides_whether_two_hosts_folders_hold_one_model(monkeypatch, passes):
    async def prove_pair(*_):
        if not passes:
            raise PdctlError("the answers differ")
        return EngineMetrics()

    monkeypatch.setattr(canary, "prove_pair", prove_pair)
    # A fine-tune beside the first folder might pass, so it gets no canary.
    names, paths = ("prefill-0", "decode-0", "prefill-1"), roots("/data/a", "/model", "/data/a-tuned")
    async with (
        rig(2, 1, alone=True, prove=True, engines=dict(zip(names, paths, strict=True))) as proxy,
        prover.proving(proxy.context, is_split=True),
    ):
        await until(lambda: proxy.context.metrics.totals["canaries"])
        for _ in range(4):
            assert await proxy.answer() == expected_text()
        assert await proxy.metric("pdctl_handovers_total") == len(proxy["prefill-0"].bodies) == 4 * passes
        assert not proxy["prefill-1"].bodies
