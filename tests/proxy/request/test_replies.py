import pytest

from pdctl.proxy.request.replies import cut_prompt_ids
from tests.proxy.rig import BODIES, COMPLETIONS, expected_text, rig

JSON = "application/json"
NO_ANSWERS = [
    (JSON, b'{"choices":[{"text":"","finish_reason":"error"}]}'),
    (JSON, b'{"choices": [{"text": "", "finish_reason": "abort"}]}\n'),
    (JSON, b'{"error":{"message":"out of memory"}}'),
    (JSON, b'{"choices":[{"text":"cut'),
    (JSON, b""),
    ("text/html", b"<html>Sign in</html>"),
]


@pytest.mark.parametrize("page", NO_ANSWERS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_200_without_an_answer_is_retried(page, stream):
    async with rig(1, 2, engines={"decode-0": {"page": page}}) as proxy:
        assert await proxy.answer(stream=stream) == expected_text()
        assert proxy.ejected() == {"decode-0"}


@pytest.mark.parametrize("page", NO_ANSWERS)
async def test_a_200_without_an_answer_is_never_counted_as_ok(page):
    async with rig(0, 0, 1, engines={"unified-0": {"page": page}}) as proxy:
        assert (await proxy.post()).status == 502
        assert await proxy.metric("pdctl_requests_total", outcome="ok") == 0


async def test_an_answer_may_quote_an_error():
    page = (JSON, b'{"id":"resp_1","metadata":{"finish_reason":"error"},"error":null}')
    async with rig(0, 0, 1, engines={"unified-0": {"page": page}}) as proxy:
        assert (await proxy.post("/v1/responses")).content_text == page[1].decode()


@pytest.mark.parametrize("number", [2**64 - 1, 2**64, -(2**63) - 1, 10**40 + 1, 1e30])
async def test_a_number_of_any_size_reaches_both_engines_as_it_was(number):
    async with rig() as proxy:
        await proxy.answer(schema={"enum": [number, 1], "maximum": number}, kv_transfer_params={"mine": 1})
        for engine in proxy.engines.values():
            assert repr(engine.bodies[0]["schema"]) == repr({"enum": [number, 1], "maximum": number})
            assert "mine" not in engine.bodies[0]["kv_transfer_params"]


async def test_a_number_beyond_any_float_is_refused():
    async with rig() as proxy:
        assert (await proxy.client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"n": 10**400})).status == 400


@pytest.mark.parametrize("handle", [b"null", b'{"do_remote_prefill":true}'])
async def test_a_prefill_that_reports_an_error_with_200_is_not_trusted(handle):
    page = ("application/json", b'{"choices":[{"finish_reason":"error"}],"kv_transfer_params":%b}' % handle)
    async with rig(2, 1, engines={"prefill-0": {"page": page}}) as proxy:
        assert await proxy.answer() == expected_text()
        assert [body["kv_transfer_params"]["lease"] for body in proxy["decode-0"].bodies] == ["prefill-1/1"]
        assert proxy.ejected() == {"prefill-0"}
        assert await proxy.metric("pdctl_missing_handles_total") == 0


@pytest.mark.parametrize(
    "data",
    [b'{"text":"\\"prompt_token_ids\\":[1]"}', b'{"prompt_token_ids":[]}', b'{"prompt_token_ids":[1,2'],
)
def test_only_a_whole_list_of_a_prompts_ids_is_cut_out(data):
    assert cut_prompt_ids(data) == (data, b"")
