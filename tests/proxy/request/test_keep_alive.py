import asyncio
from contextlib import asynccontextmanager

import openai
import pytest

from pdctl.proxy.upstreams.discovery import parse_target
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, chunks_of, expected_text, rig, text_of, until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
COMMENT, CODEX = b": keep-alive\n\n", {"originator": "codex_exec"}
SOON = {"stream_keep_alive": 0.01}


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("pdctl.proxy.server.service.SWEEP_SECONDS", 0.005)


@asynccontextmanager
async def kept_waiting(proxy, path, headers=None, engine="prefill-0"):
    """A stream's response, once its first keep-alive has come. Leaving lets the engine go on."""
    proxy[engine].go.clear()
    body = BODIES[path] | {"stream": True}
    response = await proxy.client.post(path, json=body, headers=headers)
    response.first = await response.content.readuntil(b"\n\n")
    yield response
    proxy[engine].go.set()
    response.rest = (await response.read()).replace(response.first, b"").decode()


@pytest.mark.parametrize(
    ("path", "headers", "form", "ending"),
    [
        (COMPLETIONS, None, COMMENT, "[DONE]"),
        (CHAT, None, COMMENT, "[DONE]"),
        (MESSAGES, None, b'event: ping\ndata: {"type":"ping"}\n\n', "message_stop"),
        (RESPONSES, None, COMMENT, "response.completed"),
        (RESPONSES, CODEX, b'event: keepalive\ndata: {"type":"keepalive"}\n\n', "response.completed"),
    ],
)
async def test_a_long_prefill_is_bridged_in_the_clients_own_form(path, headers, form, ending):
    async with rig(**SOON) as proxy:
        async with kept_waiting(proxy, path, headers) as response:
            assert response.first == await response.content.readuntil(b"\n\n") == form
        assert ending in response.rest.split("\n\n")[-2]
        assert await proxy.metric("pdctl_handovers_total") == 1


async def test_a_stream_in_the_queue_is_kept_alive():
    async with rig(0, 0, 1, max_active=1, **SOON) as proxy:
        proxy["unified-0"].go.clear()
        ahead = asyncio.create_task(proxy.post())
        await until(lambda: proxy["unified-0"].running)
        async with kept_waiting(proxy, CHAT, engine="unified-0") as response:
            assert proxy.context.admission.queued == 1
        assert text_of(chunks_of(response.rest)) == expected_text(CHAT)
        assert (await ahead).status == 200


async def test_a_pause_in_the_answer_is_bridged_and_the_connection_is_clean_afterwards():
    async with rig(**SOON) as proxy:
        proxy["decode-0"].pause_after, proxy["decode-0"].lingers = 3, True
        response = await proxy.client.post(CHAT, json=BODIES[CHAT] | {"stream": True})
        start = await response.content.readuntil(b"data:") + await response.content.readuntil(COMMENT)
        proxy["decode-0"].pause_after = None
        assert text_of(chunks_of((start + await response.read()).decode())) == expected_text(CHAT)
        await asyncio.sleep(0.05)  # the engine has not ended its reply, so the stream is still watched
        assert (await proxy.get("/livez"))[0] == 200
        proxy["decode-0"].lingers = False
        await until(lambda: not proxy.context.in_flight)


@pytest.mark.parametrize("path", BODIES)
async def test_after_a_keep_alive_another_engine_can_still_start_afresh(path):
    async with rig(prefill=1, decode=2, **SOON) as proxy:
        async with kept_waiting(proxy, path) as response:
            await proxy["decode-0"].kill()
            await proxy["prefill-0"].kill()
        assert '"error"' not in response.rest
        assert len(chunks_of(response.rest)) >= 24


@pytest.mark.parametrize("path", BODIES)
async def test_a_quick_error_keeps_its_status(path):
    async with rig(0, 0, 1, engines={"unified-0": {"fault": 400}}) as proxy:
        assert (await proxy.post(path, stream=True)).status == 400


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        (MESSAGES, None, {"type": "error", "error": {"type": "invalid_request_error", "message": "refused"}}),
        (
            RESPONSES,
            CODEX,
            {
                "type": "response.failed",
                "response": {"status": "failed", "error": {"code": "invalid_prompt", "message": "refused"}},
            },
        ),
    ],
)
async def test_a_late_error_is_the_apis_error_event(path, headers, expected):
    async with rig(**SOON) as proxy:
        async with kept_waiting(proxy, path, headers) as response:
            proxy["prefill-0"].fault = 400
        assert response.rest.startswith(f"event: {expected['type']}\n")
        assert chunks_of(response.rest) == [expected]
        assert "status=400 outcome=client_error" in proxy.log[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES])
async def test_the_official_client_skips_keep_alives_and_raises_a_late_error(path):
    async with (
        rig(**SOON) as proxy,
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{proxy.port}/v1", api_key="x") as client,
    ):
        api = {COMPLETIONS: client.completions, CHAT: client.chat.completions, RESPONSES: client.responses}
        proxy["prefill-0"].go.clear()
        stream = await api[path].create(model="mock", stream=True, **BODIES[path])
        proxy["prefill-0"].fault = 400
        proxy["prefill-0"].go.set()
        with pytest.raises(openai.APIError, match="refused"):
            await anext(stream)


async def test_only_the_outermost_proxy_sends_keep_alives():
    async with rig(**SOON) as inner:
        target = parse_target("unified", f"http://127.0.0.1:{inner.port}")
        async with rig(0, 0, targets=[target], stream_keep_alive=0) as outer:
            await until(lambda: outer.context.upstreams.can_serve)
            inner["prefill-0"].go.clear()
            asking = asyncio.create_task(outer.post(MESSAGES, stream=True))
            await until(lambda: inner["prefill-0"].running)
            await asyncio.sleep(0.05)
            inner["prefill-0"].fault = 400
            inner["prefill-0"].go.set()
            assert (await asking).status == 400
            assert not outer.ejected()
