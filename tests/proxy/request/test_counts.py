"""A request's tokens and times, as its log line and its Server-Timing give them."""

import json
import re

import pytest
from aiohttp import web

from pdctl.connector import tally
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.request.usage import counts_of, usage_in
from tests.proxy.mock_engine import event, prompt_ids
from tests.proxy.request.test_split_answers import MESSAGES, RESPONSES, reply_with, usage
from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, chunks_of, rig, until

DONE = b"data: [DONE]\n\n"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


async def logged(proxy):
    await until(lambda: any(line.startswith("id=") for line in proxy.log))
    (line,) = (line for line in proxy.log if line.startswith("id="))
    return dict(word.split("=") for word in line.split())


async def counts(proxy):
    fields = await logged(proxy)
    assert int(fields["computed"]) == int(fields["prompt"]) - int(fields["cached"])
    return tuple(int(fields[name]) for name in ("prompt", "cached", "answer"))


def choice(index=0, reason=None, **more):
    return event({"choices": [{"index": index, "delta": {"content": "a"}, "finish_reason": reason}], **more})


def stream_of(path, figures):
    """Two events for all the tokens, as with speculation or a tool's parser."""
    if path == CHAT:
        return choice() + choice(reason="stop") + event({"choices": [], "usage": figures}) + DONE
    if path == RESPONSES:
        delta = event({"type": "response.output_text.delta"}, "response.output_text.delta")
        return delta * 2 + event({"type": "response.completed", "response": {"usage": figures}})
    start = event({"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 0}}})
    end = event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": figures})
    delta = event({"type": "content_block_delta"}, "content_block_delta")
    return start + delta * 2 + end + event({"type": "message_stop"})


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("is_stream", [True, False])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_each_api_is_counted_by_its_usage_and_a_transfer_is_not_a_cache_hit(path, is_stream, is_split):
    figures = usage(path, 64, 24)
    async with rig() if is_split else rig(0, 0, 1) as proxy:
        *prefills, engine = proxy.engines.values()
        for prefill in prefills:
            reply_with(prefill, {"usage": usage(path, 64, 1), "kv_transfer_params": {"lease": "a"}})
            figures = json.loads(json.dumps(usage(path, 0, 24)).replace("32", "99").replace("68", "1"))
        reply_with(engine, {"usage": figures})
        if is_stream:
            engine.page = "text/event-stream", stream_of(path, figures)
        await proxy.post(path, stream=is_stream, **({"tools": TOOLS} if path == CHAT else {}))
        assert await counts(proxy) == (100, 32, 24)
        assert (await logged(proxy))["loaded"] == ("100" if is_split else "0")


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False, "continuous_usage_stats": True}])
async def test_a_client_that_asked_for_no_usage_gets_the_bytes_that_vllm_would_send(options):
    figures = {"prompt_tokens": 7, "completion_tokens": 9}
    start, ends = choice(0) + choice(1), [(0, "length"), (1, "length")]
    ending = event({"choices": [], "usage": figures, "system_fingerprint": "v"}) + DONE
    pieces = [start, *(choice(*end) for end in ends), ending]

    async def send_in_pieces(request, body, handle):
        assert body["stream_options"] == {"include_usage": True}
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await proxy.get("/livez")  # so that each arrives alone
        return response

    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"]._generate = send_in_pieces
        answer = await proxy.post(CHAT, stream=True, n=2, stream_options=options)
        stamped = b"".join(choice(*end, system_fingerprint="v") for end in ends)
        assert answer.content_text.encode() == start + stamped + DONE
        assert await counts(proxy) == (7, 0, 9)


async def test_an_answer_that_ends_before_the_others_has_its_fingerprint_and_waits_only_the_first_time():
    ending = event({"choices": [], "usage": {"prompt_tokens": 7}, "system_fingerprint": "v"}) + DONE
    first, last = (choice(index, "stop", system_fingerprint="v") for index in (0, 1))

    async def send_in_pieces(request, body, handle):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for piece in (choice(1), choice(0, "stop"), choice(1), choice(1, "stop"), ending):
            await response.write(piece)
            await proxy.get("/livez")
        return response

    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"]._generate = send_in_pieces
        for middle in (choice(1) + first, first + choice(1)):
            answer = await proxy.post(CHAT, stream=True, n=2)
            assert answer.content_text.encode() == choice(1) + middle + last + DONE


async def test_an_engine_that_gives_usage_to_everyone_still_does():
    each = {"prompt_tokens": 7, "completion_tokens": 1}
    page = choice(reason="stop", usage=each) + event({"choices": [], "usage": each}) + DONE
    async with rig(0, 0, 1) as proxy:
        proxy["unified-0"].page = "text/event-stream", page
        assert (await proxy.post(CHAT, stream=True, n=2)).content_text.encode() == page


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("fault_after", [0, 1, 9, 23, 24])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_retried_or_resumed_stream_counts_once(path, fault_after, is_split):
    async with rig(1, 2) if is_split else rig(0, 0, 2) as proxy:
        *_, first, second = proxy.engines.values()
        for engine in (first, second):
            engine.fault, engine.fault_after = "drop", fault_after

            async def fail_once(request, body, handle, engine=engine, generate=engine._generate):
                (second if engine is first else first).fault = None
                return await generate(request, body, handle)

            engine._generate = fail_once
        chunks = chunks_of((await proxy.post(path, stream=True)).content_text)
        assert not any("usage" in chunk or "error" in chunk for chunk in chunks)
        assert await counts(proxy) == (len(prompt_ids(BODIES[path])), 0, 24)
        assert (await logged(proxy))["retries"] == "1"


async def test_a_cancelled_stream_counts_the_tokens_that_it_was_sent():
    async with rig(engines={"decode-0": {"pause_after": 5}}) as proxy:
        async with proxy.client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}):
            await until(lambda: [each.answer_tokens for each in proxy.context.under_way] == [5])
            assert [each.stage for each in proxy.context.under_way] == ["decode"]
        assert await counts(proxy) == (16, 0, 5)
        assert (await logged(proxy))["outcome"] == "cancelled"


@pytest.mark.parametrize("is_stream", [True, False])
async def test_a_cancelled_request_counts_by_the_engines_tally(is_stream):
    async with rig(0, 0, 1) as proxy:
        proxy.context.use(Credentials(engine_key="inner"))
        engine = proxy["unified-0"]
        engine.go.clear()
        engine.tally = b"100 16 32 7 5"
        task = proxy.context.spawn(proxy.post(MESSAGES, stream=is_stream))
        await until(lambda: engine.running)
        task.cancel()
        assert await counts(proxy) == (100, 48, 7)


async def test_a_stream_that_fails_counts_by_the_engines_tally():
    async with rig(0, 0, 1) as proxy:
        proxy.context.use(Credentials(engine_key="inner"))
        proxy["unified-0"].page = "text/event-stream", choice() * 2
        proxy["unified-0"].tally = b"100 16 0 7 5"
        assert "error" in (await proxy.post(CHAT, stream=True, tools=TOOLS)).content_text
        assert await counts(proxy) == (100, 16, 7)


async def test_a_streams_tally_is_read_and_not_passed_on():
    page = stream_of(MESSAGES, usage(MESSAGES, 0, 24))
    async with rig() as proxy:
        reply_with(proxy["prefill-0"], {"usage": usage(MESSAGES, 0, 1), "kv_transfer_params": {"lease": "a"}})
        proxy["decode-0"].page = "text/event-stream", b": tally 100 64 35 1 3\n\n" + page
        assert (await proxy.post(MESSAGES, stream=True)).content_text.encode() == page
        assert await counts(proxy) == (100, 32, 24)
        assert (await logged(proxy))["loaded"] == "35"


async def test_embeddings_count_their_input_and_what_the_tally_says_was_cached():
    async def embed(request, body, handle):
        answer = {"data": [], "usage": {"prompt_tokens": 300, "total_tokens": 300, "completion_tokens": 0}}
        return web.json_response(answer, headers={tally.HEADER.decode(): "300 128 0 0 0"})

    async with rig(0, 0, 1, engines={"unified-0": {"is_pooling": True, "_generate": embed}}) as proxy:
        assert tally.HEADER.decode() not in (await proxy.post("/v1/embeddings", input="a")).headers
        assert await counts(proxy) == (300, 128, 0)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b'{"tools":[{"usage":{"input_tokens":1}}],"usage":{"input_tokens":9},"user":"usage"}', (9, 0, 0)),
        (b'{"usage":{"prompt_tokens":9},"prompt_text":"\\"usage\\":{\\"prompt_tokens\\":1}"}', (9, 0, 0)),
        (b'metadata: {"usage": {"total_tokens": 4}}\r\n', (4, 0, 0)),
        (b'{"usage":{"prompt_tokens":"9","completion_tokens":-1,"prompt_tokens_details":3}}', (0, 0, 0)),
        (b'{"usage":null}', (0, 0, 0)),
        (b'{"usage":\xff', (0, 0, 0)),
    ],
)
def test_only_the_engines_own_usage_counts(answer, expected):
    assert counts_of(usage_in(answer)) == expected


@pytest.mark.parametrize(
    ("is_stream", "names"),
    [
        (True, ["queue", "prefill", "transfer", "first_token"]),
        (False, ["queue", "prefill", "decode", "total"]),
    ],
)
async def test_server_timing_and_the_log_give_the_stages(is_stream, names):
    async with rig() as proxy:
        header = (await proxy.post(stream=is_stream)).headers["server-timing"]
        times = {name: int(value) for name, value in re.findall(r"(\w+);dur=(\d+)(?:, |$)", header)}
        fields = await logged(proxy)
        assert list(times) == names and sum(times[name] for name in names[:-1]) <= times[names[-1]]
        assert (fields["prefill_ms"], fields["peer"]) == (str(times["prefill"]), "127.0.0.1")
        assert int(fields["longest_gap_ms"]) + int(fields["first_token_ms"]) <= int(fields["ms"])
