import json

import pytest

from tests.proxy.rig import BODIES, CHAT, COMPLETIONS, chunks_of, expected_text, rig, until


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_decode_gets_the_original_request_and_the_handle(path, stream):
    async with rig() as proxy:
        response = await proxy.post(path, stream=stream, headers={"X-Request-Id": "abc"})
        (first,), (second,) = proxy["prefill-0"].bodies, proxy["decode-0"].bodies
        assert response.status == 200
        assert response.content_type == ("text/event-stream" if stream else "application/json")
        assert (first["stream"], first.get("max_tokens") or first["max_output_tokens"]) == (False, 1)
        assert first["kv_transfer_params"] == {"do_remote_decode": True}
        assert second.pop("kv_transfer_params")["lease"] == "prefill-0/1"
        second.pop("return_token_ids", None)
        assert second == BODIES[path] | {"stream": stream}
        assert "remote_host" not in response.content_text
        for headers in (response.headers, proxy["prefill-0"].headers[0], proxy["decode-0"].headers[0]):
            assert headers["X-Request-Id"] == "abc"
        assert await proxy.metric("pdctl_requests_total", route=path, outcome="ok") == 1
        assert await proxy.metric("pdctl_releases_total") == 0
        for name in ("queue", "prefill", "first_token"):
            assert await proxy.metric(f"pdctl_{name}_seconds_count") == 1


async def test_a_stream_is_counted_once_its_client_has_it_whole():
    async with rig() as proxy:
        proxy["decode-0"].lingers = True
        await proxy.answer(stream=True)
        assert await proxy.metric("pdctl_routed_total", mode="split") == 1
        proxy["decode-0"].lingers = False
        await until(lambda: not proxy.context.in_flight)
        assert await proxy.metric("pdctl_first_token_seconds_count") == 1


async def test_durations_fall_into_cumulative_buckets():
    async with rig() as proxy:
        for seconds in (0.25, 1, 1000):
            proxy.context.metrics.prefill_seconds.observe(seconds)
        bounds = ("0.1", "0.25", "1.0", "640.0", "+Inf")
        assert [await proxy.metric("pdctl_prefill_seconds_bucket", le=le) for le in bounds] == [0, 1, 2, 2, 3]
        assert await proxy.metric("pdctl_prefill_seconds_sum") == 1001.25


@pytest.mark.parametrize("fields", [{}, {"return_token_ids": True}, {"seed": 1}])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_stream_equals_a_lone_engines_byte_for_byte(path, fields):
    fields = {**fields, "stream": True, "stream_options": {"include_usage": True}}
    async with rig() as proxy:
        relayed = (await proxy.post(path, **fields)).content_text
        async with proxy.client.post(proxy["decode-0"].url + path, json=BODIES[path] | fields) as direct:
            assert relayed == await direct.text()


async def test_only_the_prefill_copy_has_its_limits_changed():
    limits = {
        "min_tokens": 5,
        "max_completion_tokens": 9,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with rig() as proxy:
        chunks = chunks_of((await proxy.post(CHAT, **limits)).content_text)
        first = proxy["prefill-0"].bodies[0]
        assert first["max_tokens"] == first["max_completion_tokens"] == 1
        assert not {"min_tokens", "stream_options"} & first.keys()
        assert limits.items() <= proxy["decode-0"].bodies[0].items()
        assert chunks[-1]["usage"]["completion_tokens"] == 9


async def test_an_absent_limit_stays_absent():
    async with rig() as proxy:
        async with proxy.client.post(COMPLETIONS, json={"prompt": "a"}) as response:
            assert (await response.json())["choices"][0]["text"] == expected_text(prompt="a", max_tokens=16)
        assert proxy["decode-0"].bodies[0].keys() == {"prompt", "kv_transfer_params"}


async def test_a_request_that_decode_rejects_strands_no_blocks():
    async with rig() as proxy:
        assert (await proxy.post(min_tokens=25)).status == 400
        assert len(proxy["prefill-0"].bodies) == 1
        await until(lambda: not proxy.leases)


async def test_a_handle_is_never_given_to_a_second_decode():
    """The first may have read the blocks, after which prefill uses them for other prompts."""
    async with rig(1, 2) as proxy:
        proxy["decode-0"].fault = "drop"
        await proxy.answer()
        leases = [proxy[name].bodies[0]["kv_transfer_params"]["lease"] for name in ("decode-0", "decode-1")]
        assert leases == ["prefill-0/1", "prefill-0/2"]


async def test_mooncakes_prefill_form():
    async with rig(connector="mooncake") as proxy:
        await proxy.answer(min_tokens=5)
        first = proxy["prefill-0"].bodies[0]
        assert first["min_tokens"] == 1
        assert first["kv_transfer_params"] == {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
        }


async def test_chat_is_tokenized_once_for_lengths_that_decode_has_accepted():
    async with rig() as proxy:
        for limit in (24, 20, 30):
            assert await proxy.answer(CHAT, max_tokens=limit) == expected_text(CHAT, max_tokens=limit)
        reused = ["prompt_token_ids" in body["kv_transfer_params"] for body in proxy["decode-0"].bodies]
        assert reused == [False, True, False]


async def test_what_one_handle_cannot_serve_goes_to_one_engine():
    cases = [
        *({"n": 2}, {"prompt": ["a", "b"]}, {"prompt": [[1], [2]]}, {"echo": True, "logprobs": 0}),
        *(
            {"prompt_logprobs": 0},
            {"max_tokens": 0},
            {"use_beam_search": True},
            {"truncate_prompt_tokens": -1},
        ),
    ]
    async with rig() as proxy:
        for fields in cases:
            await proxy.answer(**fields)
        assert proxy["prefill-0"].bodies == []
        assert proxy["decode-0"].bodies == [BODIES[COMPLETIONS] | fields for fields in cases]
        for fields in ({"n": 1}, {"prompt": ["a"]}, {"prompt": [1, 2]}, {"echo": True}, {"logprobs": 2}):
            await proxy.answer(**fields)
        assert await proxy.metric("pdctl_routed_total", mode="split") == 5


async def test_a_missing_handle_is_counted():
    async with rig() as proxy:
        proxy["prefill-0"].gives_handles = False
        assert await proxy.answer() == expected_text()
        state = await proxy.control("GET", "/state")
        assert (state["missing_handles"], await proxy.metric("pdctl_handovers_total")) == (1, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_4xx_reaches_the_client_without_the_engines_address(name, stream):
    async with rig() as proxy:
        proxy[name].fault, proxy[name].error_body = 422, {"detail": f"see {proxy[name].url}/docs"}
        response = await proxy.post(stream=stream)
        assert (response.status, json.loads(response.content_text)) == (
            422,
            {"detail": "see http://engine/docs"},
        )
        assert not proxy.ejected()


async def test_a_rejection_that_quotes_the_handle_is_asked_for_again_without_it():
    async with rig() as proxy:
        decode = proxy["decode-0"]
        decode.fault, decode.error_body = 400, {"error": "1 validation error"}
        assert (await proxy.post()).status == 400
        assert ["kv_transfer_params" in body for body in decode.bodies] == [True, False]
        await until(lambda: not proxy.leases)


@pytest.mark.parametrize("path", [*BODIES, "/tokenize"])
async def test_a_clients_transfer_fields_reach_no_engine(path):
    own = {"kv_transfer_params": {"remote_host": "intruder"}, "ec_transfer_params": {"host": "intruder"}}
    body = json.dumps({"prompt": "a", **BODIES.get(path, {}), **own, "vllm_xargs": {**own, "kept": 1}})
    disguised = body[:-1] + r', "kv_transfer\u005fparams": {"remote_host": "intruder"}}'
    async with rig() as proxy:
        async with proxy.client.post(path, data=disguised) as response:
            assert response.status == 200
        seen = [body for engine in proxy.engines.values() for body in engine.bodies]
        assert "intruder" not in str(seen)
        assert seen[-1]["vllm_xargs"] == {"kept": 1}


async def test_only_listed_routes_pass():
    async with rig() as proxy:
        assert json.loads((await proxy.get("/v1/models"))[1])["data"][0]["id"] == "mock"
        assert (await proxy.post("/tokenize", prompt="A")).content_text == '{"tokens": [65]}'
        assert (await proxy.post("/detokenize", tokens=[65])).content_text == '{"prompt": "A"}'
        for path in ("/sleep", "/v1/load_lora_adapter", "/v1/completions/x", "/engines", "/drain"):
            assert (await proxy.post(path)).status == 404
        assert (await proxy.get(COMPLETIONS))[0] == 405


async def test_the_api_key_guards_all_but_probes():
    async with rig(api_key="sesame") as proxy:
        for headers, status in (
            (None, 401),
            ({"Authorization": "Bearer sesam"}, 401),
            ({"Authorization": "bearer sesame"}, 200),
            ({"X-Api-Key": "sesame"}, 200),
        ):
            assert (await proxy.post(headers=headers)).status == status
        statuses = [(await proxy.get(path))[0] for path in ("/v1/models", "/health", "/livez", "/metrics")]
        assert statuses == [401, 200, 200, 200]
        assert "sesam" not in str(proxy.log)


async def test_one_log_line_a_request_without_its_prompt():
    async with rig() as proxy:
        response = await proxy.post(prompt="my secret", headers={"X-Request-Id": "a b=c"})
        (line,) = proxy.log
        assert line.startswith(f"id={response.headers['X-Request-Id']} route={COMPLETIONS} status=200")
        assert "secret" not in line and "b=c" not in line
