"""A split request answers as an unsplit one does."""

import json

import pytest
from aiohttp import web

from tests.proxy.mock_engine import event
from tests.proxy.rig import CHAT, chunks_of, rig

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


def usage(path, written, generated):
    """As vLLM gives it for 100 prompt tokens, of which 32 were cached."""
    if path == CHAT:
        details = {"cached_tokens": 32, "created_cache_tokens": written}
        return {"prompt_tokens": 100, "completion_tokens": generated, "prompt_tokens_details": details}
    if path == RESPONSES:
        details = {"cached_tokens": 32, "cache_write_tokens": written}
        return {"input_tokens": 100, "output_tokens": generated, "input_tokens_details": details}
    counts = {"cache_read_input_tokens": 32, "cache_creation_input_tokens": written}
    return {"input_tokens": 68 - written, "output_tokens": generated, **counts}


def reply_with(engine, document):
    engine.page = "application/json", json.dumps(document).encode()


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_the_tokens_that_prefill_wrote_are_reported(path):
    answer = {"usage": usage(path, 0, 24)}
    endings = {
        CHAT: event({"choices": [], **answer}) + b"data: [DONE]\n\n",
        RESPONSES: event({"type": "response.completed", "response": answer}),
        MESSAGES: event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, **answer})
        + event({"type": "message_stop"}),
    }
    async with rig() as proxy:
        reply_with(proxy["prefill-0"], {"usage": usage(path, 64, 1), "kv_transfer_params": {"lease": "a"}})
        reply_with(proxy["decode-0"], answer)
        assert json.loads((await proxy.post(path)).content_text)["usage"] == usage(path, 64, 24)
        proxy["decode-0"].page = "text/event-stream", endings[path]
        chunk = chunks_of((await proxy.post(path, stream=True)).content_text)[0]
        assert chunk.get("response", chunk)["usage"] == usage(path, 64, 24)


async def test_a_resumed_stream_reports_the_cache_as_its_first_prefill_found_it():
    async with rig(1, 2) as proxy:
        prefill, first, second = proxy.engines.values()
        generate = prefill._generate

        async def generate_with_usage(request, body, handle):
            answer = json.loads((await generate(request, body, handle)).text)
            return web.json_response(answer | {"usage": usage(CHAT, 64 if "messages" in body else 5, 1)})

        prefill._generate, first.fault, first.fault_after = generate_with_usage, "drop", 9
        ending = event({"choices": [], "usage": usage(CHAT, 0, 15)}) + b"data: [DONE]\n\n"
        second.page = "text/event-stream", ending
        last = chunks_of((await proxy.post(CHAT, stream=True)).content_text)[-1]
        assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 32, "created_cache_tokens": 64}


@pytest.mark.parametrize(
    ("path", "fields", "is_split"),
    [
        (MESSAGES, {"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}}, False),
        (MESSAGES, {"tools": [{"name": "f"}], "tool_choice": {"type": "any"}}, False),
        (MESSAGES, {"tools": [{"name": "f"}], "tool_choice": {"type": "auto"}}, True),
        (RESPONSES, {"tools": [{"type": "function"}, {"type": "code_interpreter"}]}, False),
        (RESPONSES, {"tools": [{"type": "mcp"}]}, False),
        (RESPONSES, {"tools": [{"type": "function"}]}, True),
    ],
)
async def test_forced_and_built_in_tools_stay_on_one_engine(path, fields, is_split):
    async with rig() as proxy:
        assert (await proxy.post(path, **fields)).status == 200
        assert bool(proxy["prefill-0"].bodies) == is_split


async def test_a_request_with_tools_that_only_prefill_refuses_is_served_unsplit():
    async with rig() as proxy:
        proxy["prefill-0"].fault = 400
        assert (await proxy.post(CHAT, tools=[{"type": "function"}])).status == 200
        assert "kv_transfer_params" not in proxy["decode-0"].bodies[0]


@pytest.mark.parametrize(("kind", "reaches_prefill"), [("enabled", False), ("disabled", True)])
async def test_prefill_gets_no_thinking_budget_that_its_one_token_could_not_hold(kind, reaches_prefill):
    thinking = {"type": kind, "budget_tokens": 1024}
    async with rig() as proxy:
        await proxy.post("/v1/messages", thinking=thinking, max_tokens=1025)
        assert ("thinking" in proxy["prefill-0"].bodies[0]) == reaches_prefill
        assert proxy["decode-0"].bodies[0]["thinking"] == thinking
