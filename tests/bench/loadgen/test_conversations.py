from itertools import pairwise

import pytest

from pdctl.bench.loadgen.generator import CUT_OFF, UNFINISHED, Sending, generate
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import CHAT, BenchServer
from tests.proxy.mock_engine import MODEL, timed_engine


def conversation(at=0.0, think_time=0.0):
    later = [BenchRequest(history + 5, 3, history_len=history, think_time=think_time) for history in (43, 51)]
    return BenchRequest(40, 3, at, later_turns=tuple(later))


def test_a_completion_goes_on_from_the_prompt_and_the_answer_before_it():
    with timed_engine() as engine:
        generate(BenchServer(engine.url, MODEL), [conversation()])
    prompts = [body["prompt"] for body in engine.bodies]
    assert [len(prompt.split()) for prompt in prompts] == [40, 48, 56]
    for number, (before, after) in enumerate(pairwise(prompts)):
        assert after.startswith(f"{before} a a answer{number} ")


def test_a_chat_holds_the_servers_answers_as_the_assistants():
    with timed_engine() as engine:
        generate(BenchServer(engine.url, MODEL, CHAT, takes_token_ids=False), [conversation()])
    first, second, third = (body["messages"] for body in engine.bodies)
    assert (third[:1], third[:3]) == (first, second)
    assert [message["role"] for message in third] == ["user", "assistant", "user", "assistant", "user"]
    assert [message["content"] for message in third[1::2]] == [" a a answer0", " a a answer1"]


def test_a_turn_waits_for_its_answer_but_a_conversation_waits_for_no_other():
    with timed_engine(ttft=0.2) as engine:
        outcomes = generate(BenchServer(engine.url, MODEL), [conversation(think_time=0.1)] * 2).outcomes
    assert engine.most_running == 2
    for turns in (outcomes[:3], outcomes[3:]):
        assert all(after.sent - before.chunks[-1] > 0.09 for before, after in pairwise(turns))


def test_a_conversation_keeps_its_place_under_the_concurrency_cap():
    with timed_engine() as engine:
        requests = [conversation(think_time=0.02)] * 2
        outcomes = generate(BenchServer(engine.url, MODEL), requests, Sending(max_concurrency=1)).outcomes
    assert outcomes[3].sent > outcomes[2].chunks[-1]


def test_no_run_repeats_the_start_of_anothers_conversation():
    with timed_engine() as engine:
        for _ in range(2):
            generate(BenchServer(engine.url, MODEL), [conversation()] * 2)
    assert len({tuple(body["prompt"].split()[:16]) for body in engine.bodies}) == 4


@pytest.mark.parametrize("fault", [500, "drop", "error"])
def test_a_failed_turn_ends_its_conversation_and_the_rest_count_as_failed(fault):
    with timed_engine(faults={1: fault}) as engine:
        first, second, third = generate(BenchServer(engine.url, MODEL), [conversation()]).outcomes
    assert len(engine.bodies) == 2
    assert not first.error and second.error not in ("", CUT_OFF) and third.error == CUT_OFF


def test_turns_left_at_the_time_limit_count_as_unfinished():
    with timed_engine() as engine:
        requests = [conversation(think_time=60), conversation(at=60)]
        outcomes = generate(BenchServer(engine.url, MODEL), requests, Sending(time_limit=1)).outcomes
    assert [outcome.error for outcome in outcomes] == ["", *[UNFINISHED] * 5]
