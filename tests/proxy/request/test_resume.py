import asyncio
from itertools import pairwise

import pytest
from aiohttp import web

from pdctl.proxy.request import attempts
from tests.proxy.mock_engine import CONTEXT
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, chunks_of, expected_text, rig, text_of, until

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_stream_broken_at_any_event_loses_and_repeats_nothing(path):
    async with rig() as proxy:
        whole = chunks_of((await proxy.post(path, **STREAM)).content_text)
        assert any(len(character.encode()) > 2 for character in text_of(whole))
        proxy["decode-0"].fault = "drop"
        for events in range(1, 26):
            proxy["decode-0"].fault_after = events
            await proxy.put_table(changes={"decode-0": {"epoch": events + 1}})
            text = (await proxy.post(path, **STREAM)).content_text
            chunks = chunks_of(text)
            assert text_of(chunks) == expected_text(path)
            assert chunks[-1] == whole[-1]
            assert len({(chunk["id"], chunk["object"], chunk["created"]) for chunk in chunks}) == 1
            assert text.count('"finish_reason":"length"') == text.count("[DONE]") == 1
            assert 'ids":[' not in text
        assert await proxy.metric("pdctl_resumes_total") == 23


@pytest.mark.parametrize("fault", ["dead", "error", "abort", "eof", "hang"])
async def test_every_kind_of_break_is_resumed_through_a_new_kv_transfer(fault):
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = fault, 7
        async with proxy.client.post(CHAT, json=BODIES[CHAT] | STREAM) as response:
            if fault == "hang":
                await until(lambda: proxy.pass_deadline("decode-0") or proxy.ejected())
            assert text_of(chunks_of(await response.text())) == expected_text(CHAT)
        assert proxy["decode-1"].bodies[0]["kv_transfer_params"]["do_remote_prefill"]
        await until(lambda: proxy.ejected() == {"decode-0"})


async def test_the_limits_go_on_from_where_they_were():
    async with rig() as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 9
        messages = [{"role": "user", "content": "x" * (CONTEXT - 70)}]
        fields = {"messages": messages, "max_tokens": None, "min_tokens": 20, "temperature": 0.5}
        usage = chunks_of((await proxy.post(CHAT, **fields, **STREAM)).content_text)[-1]["usage"]
        continued = proxy["prefill-0"].bodies[-1]
        assert usage["total_tokens"] == CONTEXT
        assert continued["min_tokens"] + len(continued["prompt"]) - usage["prompt_tokens"] == 20
        assert continued["temperature"] == 0.5


async def test_an_engine_that_the_supervisor_removes_has_its_streams_resumed():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.fault, decode.fault_after = "hang", 5
        request = asyncio.create_task(proxy.answer(CHAT, stream=True))
        await until(lambda: decode.sent_tokens == 5)
        await proxy.put_table(["prefill-0"])
        assert await request == expected_text(CHAT)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_stream_outlives_any_number_of_planned_removals(monkeypatch, path):
    monkeypatch.setattr(attempts, "MAX_FAILURES", 2)
    async with rig(1, 5) as proxy:
        prefill, *decodes = proxy.engines
        for name in decodes[:-1]:
            proxy[name].fault, proxy[name].fault_after = "hang", 5
        await proxy.put_table([prefill, decodes[0]])
        request = asyncio.create_task(proxy.post(path, **STREAM))
        for old, new in pairwise(decodes):
            await until(lambda old=old: proxy[old].sent_tokens == 5)
            await proxy.put_table([prefill, old, new], changes={old: {"draining": True}})
            await proxy.put_table([prefill, new])
            assert not proxy.context.quarantine.suspects
        chunks = chunks_of((await request).content_text)
        assert text_of(chunks) == expected_text(path)
        assert chunks[-1]["usage"]["completion_tokens"] == 24
        assert await proxy.metric("pdctl_ejections_total") == 0


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *[
            (COMPLETIONS, fields)
            for fields in ({"n": 2}, {"seed": 0}, {"stop": ["x"]}, {"logprobs": 0}, {"echo": True})
        ],
        *[
            (CHAT, fields)
            for fields in ({"tools": [{}]}, {"presence_penalty": 1}, {"messages": IMAGE}, {"novel": 1})
        ],
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"seed": 7, "temperature": 0.5}),
        ("/v1/messages", {}),
        ("/v1/responses", {}),
    ],
)
async def test_a_stream_with_state_ends_in_an_error_event(path, fields):
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 5
        chunks = chunks_of((await proxy.post(path, stream=True, **fields)).content_text)
        assert "cannot be resumed" in chunks[-1]["error"]["message"]
        assert proxy["decode-1"].bodies == []
        assert await proxy.metric("pdctl_requests_total", outcome="interrupted") == 1


@pytest.mark.parametrize(
    "off",
    [
        {"n": 1, "stop": [], "seed": None, "frequency_penalty": 0.0, "logprobs": False, "tools": []},
        {"stop": "", "functions": [], "function_call": "none", "modalities": ["text"], "vllm_xargs": {}},
        {"seed": 7, "temperature": 0.0},
    ],
)
async def test_settings_that_are_off_do_not_prevent_it(off):
    async with rig() as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 5
        assert await proxy.answer(CHAT, stream=True, **off) == expected_text(CHAT)


@pytest.mark.parametrize("second_fault", ["drop", 400])
async def test_a_continuation_that_fails_ends_in_an_error_event(second_fault):
    async with rig(1, 3) as proxy:
        for name, fault in (("decode-0", "drop"), ("decode-1", second_fault)):
            proxy[name].fault, proxy[name].fault_after = fault, 5
        chunks = chunks_of((await proxy.post(stream=True)).content_text)
        assert "error" in chunks[-1]
        assert expected_text().startswith(text_of(chunks))


async def test_stopping_the_proxy_ends_a_stream_in_an_error_event():
    async with rig() as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "hang", 5
        async with proxy.client.post(CHAT, json=BODIES[CHAT] | STREAM) as response:
            await proxy.server.close()
            assert "shutting down" in chunks_of(await response.text())[-1]["error"]["message"]


@pytest.mark.parametrize("repetition", [1.0, 1.3])
async def test_a_continuation_has_the_same_penalties(repetition):
    penalties = {"repetition_penalty": repetition, "frequency_penalty": 0, "presence_penalty": 0.0}
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 10
        assert await proxy.answer(CHAT, stream=True, **penalties) == expected_text(CHAT)
        assert penalties.items() <= proxy["decode-1"].bodies[0].items()


def set_default_limit(engine, default):
    """As a model's `max_new_tokens` does."""
    generate = engine._generate

    async def generate_within_default(request, body, handle):
        limit, least = body.get("max_tokens") or default, body.get("min_tokens", 0)
        if least > limit:
            message = f"min_tokens must be less than or equal to max_tokens={limit}, got {least}."
            return web.json_response({"error": {"message": message}}, status=400)
        return await generate(request, body | {"max_tokens": limit}, handle)

    engine._generate = generate_within_default


async def test_a_chat_without_a_limit_ends_at_the_models_default():
    async with rig(1, 2) as proxy:
        for engine in proxy.engines.values():
            set_default_limit(engine, 60)
        proxy["decode-0"].fault, proxy["decode-0"].fault_after = "drop", 10
        assert await proxy.answer(CHAT, stream=True, max_tokens=None) == expected_text(CHAT, max_tokens=60)
