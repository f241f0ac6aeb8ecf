import base64
import json

import pytest

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.prompt import PromptOverlap
from pdctl.proxy.request.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES

TEXT = 'Some "words", é.\n' * 60
ASKED = [{"role": "user", "content": TEXT}]
MORE = [*ASKED, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
TOOLS = [{"type": "function", "function": {"name": "search"}}]


def prompt(route=COMPLETIONS, **fields):
    return RequestBody(route, json.dumps(fields).encode()).prompt


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        (COMPLETIONS, {"prompt": TEXT}, {"prompt": TEXT + "more"}),
        (COMPLETIONS, {"prompt": [*range(300)]}, {"prompt": [[*range(400)]]}),
        (CHAT, {"messages": ASKED, "tools": TOOLS}, {"tools": TOOLS, "seed": 1, "messages": MORE}),
        (MESSAGES, {"messages": ASKED, "system": "Be brief."}, {"messages": MORE, "system": "Be brief."}),
        (RESPONSES, {"input": TEXT}, {"input": MORE}),
    ],
)
def test_appending_a_turn_keeps_the_start(route, first, second):
    before, after = prompt(route, **first), prompt(route, **second)
    assert after.data.startswith(before.data)
    assert len(before.keys) > 4
    assert after.keys[: len(before.keys)] == before.keys


@pytest.mark.parametrize("change", [{"model": "adapter"}, {"cache_salt": "x"}, {"tools": TOOLS}])
def test_what_separates_caches_separates_keys(change):
    assert set(prompt(CHAT, messages=ASKED).keys[1:]).isdisjoint(prompt(CHAT, messages=ASKED, **change).keys)


def test_an_image_counts_by_its_identity_and_not_by_its_size():
    def picture(pixel):
        url = "data:image/png;base64," + base64.b64encode(pixel * 1_000_000).decode()
        return prompt(CHAT, messages=[{"role": "user", "content": [{"image_url": {"url": url}}]}])

    assert picture(b"a").tokens < 1000
    assert picture(b"a").keys == picture(b"a").keys != picture(b"b").keys


@pytest.mark.parametrize("odd", [None, 5, {"a": 1}, [1, -1], [1, "a"], [2**40], [1.5], [[]], [None], True])
def test_a_malformed_prompt_is_left_for_the_engine_to_refuse(odd):
    assert prompt(prompt=odd).tokens <= 1
    assert prompt(CHAT, messages=odd).answer_bytes(0) == 0


def test_a_shared_start_is_counted_while_its_prompt_is_under_way():
    overlap, first = PromptOverlap(), prompt(prompt=[*range(500)])
    second = prompt(prompt=[*range(200), *[7] * 300])
    overlap.add(first)
    assert overlap.shared_tokens(second) == 192
    overlap.remove(first)
    assert overlap.shared_tokens(second) == 0


def block(text, **more):
    return {"type": "text", "text": text, **more}


def test_claude_codes_next_turn_keeps_the_start_although_its_marks_move():
    mark, notes = {"cache_control": {"type": "ephemeral"}}, "The folder is /srv. " * 30
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ls", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": TEXT}
    start = [*ASKED, {"role": "system", "content": notes}]
    turns = [
        [*ASKED, {"role": "system", "content": [block(notes, **mark)]}],
        [*start, call, {"role": "user", "content": [result | mark]}],
        [*start, call, {"role": "user", "content": [result]}, MORE[1], {"role": "user", "content": "Why?"}],
    ]
    first, second, third = (
        prompt(
            MESSAGES,
            system=[block(f"x-anthropic-billing-header: cch={turn};"), block("Be brief.", **mark)],
            tools=[{"name": "ls", **(mark if turn else {})}],
            messages=messages,
        ).data
        for turn, messages in enumerate(turns)
    )
    assert third.startswith(second) and second.startswith(first)
    assert b"Be brief." in first and notes.encode() in first and b"billing" not in first


@pytest.mark.parametrize("odd", [None, 3, "text", [3], [None], [{"text": 3}], {"a": 1}, [{"content": [[]]}]])
def test_a_malformed_message_is_left_to_the_engine(odd):
    messages = [odd, {"role": "system", "content": odd}, {"role": "user", "content": odd}, *ASKED]
    assert b"words" in prompt(MESSAGES, system=odd, tools=odd, messages=messages).data
