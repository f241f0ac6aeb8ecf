"""The proxy's part in starting a stream with prefill's token."""

import pytest

from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, expected_text, rig, until


@pytest.mark.parametrize(
    ("connector", "fields", "is_offered"),
    [
        ("tmpfs", {"stream": True}, True),
        ("tmpfs", {"stream": True, "stop": ["z"]}, False),
        ("tmpfs", {}, False),
        ("nixl", {"stream": True}, False),
    ],
)
async def test_only_a_stream_that_can_be_resumed_gets_it(connector, fields, is_offered):
    async with rig(alone=True, connector=connector) as proxy:
        assert await proxy.answer(CHAT, min_tokens=5, **fields) == expected_text(CHAT)
        assert ("first_token" in proxy["decode-0"].bodies[-1]["kv_transfer_params"]) == is_offered
        assert proxy["prefill-0"].bodies[-1].get("min_tokens", 0) == is_offered
        assert await proxy.metric("pdctl_first_token_seconds_count") == 1


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_the_client_has_it_while_the_lease_is_still_held(path):
    async with rig(alone=True, connector="tmpfs") as proxy:
        decode, usage = proxy["decode-0"], next(iter(proxy.context.upstreams.engines.values())).usage
        decode.pause_after = 1
        async with proxy.client.post(path, json=BODIES[path] | {"stream": True}) as response:
            await response.content.readuntil(b'"logprobs"')
            assert usage.leases == 1
            decode.pause_after = 2
            await until(lambda: not usage.leases)
            decode.pause_after = None
            assert (await response.text()).endswith("[DONE]\n\n")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_decode_that_dies_before_it_reads_the_kv_costs_no_text_and_no_blocks(path):
    engines = {"decode-0": {"fault": "drop", "fault_after": 1}}
    async with rig(1, 2, alone=True, connector="tmpfs", engines=engines) as proxy:
        assert await proxy.answer(path, stream=True) == expected_text(path)
        assert await proxy.metric("pdctl_resumes_total") == await proxy.metric("pdctl_releases_total") == 1


@pytest.mark.parametrize(("tokens", "has_begun"), [(1, False), (2, True)])
async def test_it_does_not_show_that_a_request_is_harmless(tokens, has_begun):
    engines = {"decode-0": {"fault": "drop", "fault_after": tokens}}
    async with rig(1, 1, alone=True, connector="tmpfs", fallback=False, engines=engines) as proxy:
        suspects = proxy.context.quarantine.suspects
        async with proxy.client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}):
            await until(lambda: suspects)
        assert [each.has_begun for each in suspects.values()] == [has_begun]


async def test_only_decode_gets_the_seed():
    async with rig(alone=True) as proxy:
        await proxy.answer(CHAT, seed=7)
        assert [proxy[name].bodies[-1].get("seed") for name in ("prefill-0", "decode-0")] == [None, 7]


async def test_decodes_refusal_keeps_its_status():
    async with rig(alone=True, connector="tmpfs") as proxy:
        assert (await proxy.post(CHAT, stream=True, min_tokens=99)).status == 400
