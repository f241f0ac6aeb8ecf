"""The official OpenAI client can't tell the proxy from one engine."""

import json
import secrets
from functools import partial

import openai
import pytest

from tests.deployment import wait_for
from tests.real.pairs import assert_blocks_are_free, prompt_of

pytestmark = pytest.mark.engine

STORY = "Once upon a time, in a small town by the sea, there lived"
MESSAGES = [{"role": "user", "content": "Name three rivers in Europe."}]
RIVER = {
    "type": "object",
    "properties": {"river": {"enum": ["Rhine", "Loire"]}},
    "required": ["river"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": RIVER}}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
# These differ between any two answers of one engine.
VOLATILE = {"id", "created", "created_at", "item_id", "system_fingerprint", "cache_salt", "metrics"}

# name: whether its KV is handed over, and its fields
COMPLETIONS = {
    "plain": (True, {}),
    "streamed": (True, WITH_USAGE),
    "no limit": (True, {"max_tokens": openai.omit}),
    "one token": (True, {"max_tokens": 1}),
    "token ids": (True, {"prompt": prompt_of(40)}),
    "logprobs": (True, {"logprobs": 2}),
    "echo": (True, {"echo": True}),
    "min_tokens": (True, {"stop": [" "], "extra_body": {"min_tokens": 4}}),
    "stop": (True, {"stop": [" named", "e"]}),
    "seed": (True, {"seed": 7, "temperature": 1}),
    "echo with logprobs": (False, {"echo": True, "logprobs": 1}),
    "n": (False, {"n": 2, "seed": 7, "temperature": 1}),
    "prompt list": (False, {"prompt": [STORY, "The sea is"]}),
}
CHATS = {
    "plain": {},
    "again, with prefill's token ids": {},
    "streamed": WITH_USAGE,
    "max_completion_tokens": {"max_tokens": openai.omit, "max_completion_tokens": 5},
    "logprobs": {"logprobs": True, "top_logprobs": 2},
    "tools offered": {"tools": TOOLS},
    "tool named": {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "look_up"}},
        "max_tokens": 20,
    },
    "structured": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "river", "schema": RIVER}},
        "max_tokens": 20,
    },
}


def lasting(value, number):
    if isinstance(value, dict):
        return {key: lasting(each, number) for key, each in value.items() if key not in VOLATILE}
    if isinstance(value, list):
        return [lasting(each, number) for each in value]
    return number(value) if isinstance(value, float) else value


def as_data(reply):
    """A stream's pieces are joined, since an engine may send several tokens in one."""
    if not isinstance(reply, openai.Stream):
        return reply.model_dump(warnings=False)
    chunks = [chunk.model_dump() for chunk in reply]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
    return {"text": text, "first": chunks[0] | {"choices": []}, "end": chunks[-1], "last": choices[-1].keys()}


def both(pair, ask):
    """What one engine says when asked directly, and what the proxy says."""
    answers, key = [], pair.key_file.read_text().strip()
    for url in (pair.engine_url("prefill-0"), pair.url):
        with openai.OpenAI(base_url=url + "/v1", api_key=key, max_retries=0, timeout=300) as client:
            answers.append(ask(client))
    return answers


def assert_same(pair, create, fields, *, is_split):
    def ask(client):
        extra = {**fields.get("extra_body", {}), "cache_salt": secrets.token_hex(8)}
        return as_data(
            create(client)(**{"model": pair.model, "temperature": 0, **fields, "extra_body": extra})
        )

    before = pair.metrics("decode-0")
    alone, proxied = both(pair, ask)
    assert lasting(proxied, float) == lasting(alone, partial(pytest.approx, abs=0.01))
    wait_for(lambda: pair.metrics("decode-0").transfers == before.transfers + is_split, 10, "the hand-over")
    assert pair.metrics("decode-0").failed_loads == before.failed_loads


@pytest.mark.parametrize("name", COMPLETIONS)
def test_completions(tmpfs_pair, name):
    is_split, fields = COMPLETIONS[name]
    fields = {"prompt": STORY, "max_tokens": 8, **fields}
    assert_same(tmpfs_pair, lambda client: client.completions.create, fields, is_split=is_split)


@pytest.mark.parametrize("name", CHATS)
def test_chat(tmpfs_pair, name):
    fields = {"messages": MESSAGES, "max_tokens": 8, **CHATS[name]}
    assert_same(tmpfs_pair, lambda client: client.chat.completions.create, fields, is_split=True)


@pytest.mark.parametrize("stream", [False, True])
def test_responses(tmpfs_pair, stream):
    def ask(client):
        fields = {"input": STORY * 12, "max_output_tokens": 16, "temperature": 0, "stream": stream}
        reply = client.responses.create(
            model=tmpfs_pair.model, extra_body={"cache_salt": secrets.token_hex(8)}, **fields
        )
        response = list(reply)[-1].response if stream else reply
        return response.output_text, response.status, response.usage.model_dump()

    before = tmpfs_pair.metrics("decode-0").transfers
    alone, proxied = both(tmpfs_pair, ask)
    assert proxied == alone and alone[0]
    wait_for(lambda: tmpfs_pair.metrics("decode-0").transfers == before + 1, 10, "the hand-over")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_messages(tmpfs_pair, stream):
    pair = tmpfs_pair
    body = {"model": pair.model, "messages": MESSAGES, "max_tokens": 8, "temperature": 0, "stream": stream}

    def ask(url):
        reply = pair.http.post(url + "/v1/messages", json=body).raise_for_status()
        if not stream:
            return reply.json()["content"], reply.json()["stop_reason"]
        events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        return "".join(event.get("delta", {}).get("text", "") for event in events), events[-1]["type"]

    before = pair.metrics("decode-0").transfers
    assert ask(pair.url) == ask(pair.engine_url("prefill-0"))
    wait_for(lambda: pair.metrics("decode-0").transfers == before + 1, 10, "the hand-over")


def test_a_forced_tool_on_anthropics_route(tmpfs_pair):
    pair, tool = tmpfs_pair, {"name": "look_up", "input_schema": RIVER}
    body = {"model": pair.model, "messages": MESSAGES, "max_tokens": 24, "temperature": 0, "tools": [tool]}
    body["tool_choice"] = {"type": "tool", "name": "look_up"}
    before = pair.metrics("decode-0").transfers
    alone, proxied = (
        lasting(pair.http.post(url + "/v1/messages", json=body).raise_for_status().json()["content"], float)
        for url in (pair.engine_url("prefill-0"), pair.url)
    )
    assert proxied == alone != []
    # Many parsers would take prefill's one token for the tool's arguments, and answer 400.
    assert pair.metrics("decode-0").transfers == before


def test_models_and_the_tokenizer_pass_through(tmpfs_pair):
    pair = tmpfs_pair
    assert both(pair, lambda client: [model.id for model in client.models.list()]) == [[pair.model]] * 2
    tokens = pair.http.post(pair.url + "/tokenize", json={"prompt": STORY}).json()["tokens"]
    assert pair.http.post(pair.url + "/detokenize", json={"tokens": tokens}).json()["prompt"] == STORY


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"model": "nobody"}, {"max_tokens": 5000}, {"max_tokens": 0}, {"temperature": -1}, {"top_p": "high"}],
    ids=str,
)
def test_a_refusal_keeps_its_status_and_body(tmpfs_pair, fields, stream):
    def ask(client):
        with pytest.raises(openai.APIStatusError) as refusal:
            client.chat.completions.create(
                **{"model": tmpfs_pair.model, "messages": MESSAGES, "stream": stream, **fields}
            )
        return refusal.value.status_code, refusal.value.body

    alone, proxied = both(tmpfs_pair, ask)
    assert proxied == alone and 400 <= alone[0] < 500
    assert_blocks_are_free(tmpfs_pair)
