"""A stream that starts with prefill's token is the one that a single engine gives."""

import json
import re
import secrets

import pytest

from tests.deployment import wait_for
from tests.real.pairs import ANSWER_TOKENS, assert_blocks_are_free, prompt_of

pytestmark = pytest.mark.engine

CHAT = {"messages": [{"role": "user", "content": "Name three rivers in Europe."}]}
STORY = {"prompt": "Once upon a time, in a small town by the sea, there lived"}
# name: whether it starts early, and its fields
CASES = {
    "chat": (True, CHAT),
    "completion": (True, STORY),
    "two tokens": (True, CHAT | {"max_tokens": 2}),
    "repetition penalty": (True, CHAT | {"repetition_penalty": 1.5}),
    "one token": (False, CHAT | {"max_tokens": 1}),
    "presence penalty": (False, CHAT | {"presence_penalty": 1}),
    "seed": (False, CHAT | {"seed": 7, "temperature": 1}),
}


def early_tokens(pair):
    text = pair.http.get(pair.engine_url("decode-0") + "/metrics").text
    return float(re.search(r"^vllm:tmpfs_first_tokens_total\S* (\S+)", text, re.MULTILINE)[1])


def streamed(pair, url, fields):
    """Its pieces are joined, since an engine may send several tokens in one."""
    body = {"model": pair.model, "max_tokens": 8, "temperature": 0, "cache_salt": secrets.token_hex(8)}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, **fields}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    lines = pair.http.post(url + path, json=body).raise_for_status().text.splitlines()
    chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return {
        "text": "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices),
        "ids": [token for each in choices for token in each.get("token_ids") or ()],
        "prompt": chunks[0].get("prompt_token_ids") or choices[0]["prompt_token_ids"],
        "roles": [each["delta"]["role"] for each in choices if "role" in each.get("delta", {})],
        "end": (choices[-1]["finish_reason"], choices[-1].get("stop_reason")),
        "usage": chunks[-1]["usage"],
    }


def split(pair, fields, *, is_early=True, transfers=1):
    """Checks that decode took that path, loaded the KV and counted each token once."""
    before, early = pair.metrics("decode-0"), early_tokens(pair)
    answer = streamed(pair, pair.url, fields)
    wanted = early + is_early, before.transfers + transfers, before.generated_tokens + len(answer["ids"])

    def counted():
        after = pair.metrics("decode-0")
        return early_tokens(pair), after.transfers, after.generated_tokens

    wait_for(lambda: counted() == wanted, 10, f"decode's counts to be {wanted}")
    assert pair.metrics("decode-0").failed_loads == before.failed_loads
    return answer


def assert_same(pair, fields, **expected):
    answer = split(pair, fields, **expected)
    assert answer == streamed(pair, pair.engine_url("prefill-0"), fields)
    return answer


def token_of(pair, text):
    return pair.http.post(pair.url + "/tokenize", json={"prompt": text}).json()["tokens"][0]


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_one_engines(tmpfs_pair, name):
    is_early, fields = CASES[name]
    assert_same(tmpfs_pair, fields, is_early=is_early)


@pytest.mark.parametrize("length", [127, 128, 129])
def test_around_a_block(tmpfs_pair, lone_answers, length):
    fields = {"prompt": prompt_of(length), "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    assert split(tmpfs_pair, fields)["text"] == lone_answers[length]


def test_decode_goes_on_from_a_sampled_token(tmpfs_pair):
    """Each token must be among the likeliest after those that the client got before it."""
    pair = tmpfs_pair
    for _ in range(3):
        answer = split(pair, STORY | {"temperature": 2, "top_k": 3, "max_tokens": 4, "ignore_eos": True})
        scored = pair.complete(answer["prompt"] + answer["ids"], 1, on="prefill-0", prompt_logprobs=0)
        scores = scored["choices"][0]["prompt_logprobs"][-4:]
        assert all(each[str(token)]["rank"] <= 3 for each, token in zip(scores, answer["ids"], strict=True))


def test_a_seed_outlives_a_prompt_of_several_steps(tmpfs_pair):
    fields = {"prompt": prompt_of(2100), "seed": 7, "temperature": 1}
    assert_same(tmpfs_pair, fields, is_early=False)


def test_a_first_token_that_ends_the_answer(tmpfs_pair):
    ending = CHAT | {"logit_bias": {token_of(tmpfs_pair, "<|im_end|>"): 100}}
    assert assert_same(tmpfs_pair, ending, transfers=0)["end"][0] == "stop"
    assert len(assert_same(tmpfs_pair, ending | {"min_tokens": 3})["ids"]) == 4
    assert_blocks_are_free(tmpfs_pair)


def test_a_first_token_that_is_half_a_character(tmpfs_pair):
    half = tmpfs_pair.http.post(tmpfs_pair.url + "/tokenize", json={"prompt": "🦩"}).json()["tokens"][0]
    answer = assert_same(tmpfs_pair, {"prompt": "🦩" * 12, "max_tokens": 12, "logit_bias": {half: 100}})
    first = tmpfs_pair.http.post(tmpfs_pair.url + "/detokenize", json={"tokens": answer["ids"][:1]})
    assert first.json()["prompt"].endswith("\ufffd")
