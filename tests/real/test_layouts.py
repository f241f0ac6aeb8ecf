"""More engines or ranks than two cores can hold at speed, and a second architecture."""

import pytest

from tests.real.pairs import AT_ONCE, LENGTHS, answers_alone, assert_split_answers_equal

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

# SmolLM2's nine heads can't be split in two. These models have 1,024 positions.
WITHIN_1024 = (1, 127, 128, 129, 1000)


def small_model(name):
    return {"model": name, "engine": {"args": {"max-model-len": 1024}}}


def assert_equal_singly_and_at_once(pair, expected, singly, at_once):
    assert pair.status()["transfer"]["connector"] == "tmpfs"
    assert_split_answers_equal(pair, expected, singly, at_once=False)
    assert_split_answers_equal(pair, expected, at_once, at_once=True)


def test_two_prefills_and_two_decodes(lone_answers, stage):
    pair = stage.shared({"oversubscribe": True, "prefill": {"replicas": 2}, "decode": {"replicas": 2}})
    assert_equal_singly_and_at_once(pair, lone_answers, LENGTHS, AT_ONCE)
    for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
        assert pair.metrics(name).generated_tokens > 16, f"{name} served only canaries"


@pytest.mark.parametrize(("model", "ranks"), [("distilbert/distilgpt2", 2), ("openai-community/gpt2", 1)])
def test_gpt2_and_tensor_parallelism(stage, model, ranks):
    at_once = (*WITHIN_1024, 256, 300, 513)
    expected = answers_alone(stage, small_model(model), at_once)
    role = {"tensor_parallel": ranks}
    pair = stage.shared({**small_model(model), "oversubscribe": ranks > 1, "prefill": role, "decode": role})
    assert_equal_singly_and_at_once(pair, expected, WITHIN_1024, at_once)
