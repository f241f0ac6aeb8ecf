"""Speculation over tmpfs: one lone engine, one pair with n-grams, and a tiny pair for each kind of draft."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment import wait_for
from tests.real.pairs import assert_blocks_are_free, prompt_of
from tests.real.tiny import make_tiny_model, reference_answer
from tests.real.tiny_eagle import make_tiny_eagle

pytestmark = [pytest.mark.engine, pytest.mark.long]

BLOCK, TOKENS = 128, 64
CODE = "".join(
    f"def {name}_report(rows, limit):\n    kept = [row for row in rows if row.{name} > limit]\n"
    f"    print('rows with a large {name}:', len(kept))\n    return kept\n\n\n"
    for name in ("price", "weight", "height", "age")
)
COPYING = f"# The file:\n{CODE}# The same file again:\n{CODE[:60]}"
PROSE = "<|im_start|>user\nWhy is the sky blue, and why are sunsets red?<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"type": "array", "items": {"enum": ["price", "weight"]}, "minItems": 12, "maxItems": 12}
REQUESTS = {
    "copying": (COPYING, {}),
    "prose": (PROSE, {}),
    "logprobs": (COPYING, {"logprobs": 2}),
    "penalties": (COPYING, {"repetition_penalty": 1.05, "frequency_penalty": 0.1}),
    "stop": (COPYING, {"stop": ["len(kept"]}),
    "structured": (COPYING, {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}),
    "logit_bias": (COPYING, {"logit_bias": {"198": -100, "28": 8}}),
    "min_p": (COPYING, {"temperature": 2, "min_p": 1}),  # which leaves only the likeliest token
    "seed": (COPYING, {"temperature": 1.5, "seed": 7}),
}


def answer(deployment, name, **fields):
    prompt, own = REQUESTS[name]
    return deployment.complete(prompt, TOKENS, **own, **fields)["choices"][0]


def tokens_of(deployment, prompt, count, **fields):
    return deployment.complete(prompt, count, return_token_ids=True, **fields)["choices"][0]["token_ids"]


def drafts(pair, kind):
    """Decode's count of `draft` or of `accepted` tokens."""
    metrics = pair.http.get(pair.engine_url("decode-0") + "/metrics").text
    return float(re.search(rf"\nvllm:spec_decode_num_{kind}_tokens_total\S* (\S+)", metrics)[1])


def assert_transferred(pair, before, count):
    wait_for(lambda: pair.metrics("decode-0").transfers >= before.transfers + count, 20, "the transfers")
    assert pair.metrics("decode-0").failed_loads == before.failed_loads


def assert_follow_up_loads_the_answer(pair, length):
    """The first answer ends with a block, whose last place may hold a rejected draft."""
    prompt = prompt_of(length)
    history = prompt + tokens_of(pair, prompt, 3 * BLOCK - length, cache_salt="chat") + prompt_of(20)
    before = pair.metrics("prefill-0")
    follow_up = tokens_of(pair, history, 16, cache_salt="chat")
    wait_for(lambda: pair.metrics("prefill-0").shared_bytes > before.shared_bytes, 20, "decode's blocks")
    assert follow_up == tokens_of(pair, history, 16, on="prefill-0")


class TestNgrams:
    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, stage):
        lone = stage.fresh({"speculation": False, "unified": {"replicas": 1, "tensor_parallel": 1}}).up()
        return {name: answer(lone, name, on="unified-0") for name in REQUESTS}

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, stage, alone):
        pair = stage.fresh({"speculation": True}).up()
        assert pair.kv_dir
        return pair

    @pytest.mark.parametrize("name", REQUESTS)
    def test_answers_equal_those_of_an_engine_without_speculation(self, pair, alone, name):
        before = pair.metrics("decode-0")
        ours = answer(pair, name)
        assert ours["text"] == alone[name]["text"]
        assert_transferred(pair, before, 1)
        if name == "logprobs":
            theirs = alone[name]["logprobs"]["token_logprobs"]
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs, abs=0.005)
        if name == "structured":
            assert len(json.loads(ours["text"])) == 12

    def test_they_do_in_one_batch_too(self, pair, alone):
        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(lambda name: answer(pair, name)["text"], REQUESTS))
        assert texts == [each["text"] for each in alone.values()]
        assert alone["logit_bias"]["text"] != alone["copying"]["text"] == alone["min_p"]["text"]

    def test_a_copy_streams_several_tokens_a_step(self, pair, alone):
        before, pieces = drafts(pair, "accepted"), list(pair.stream(COPYING, TOKENS))
        assert "".join(pieces) == alone["copying"]["text"] and len(pieces) < TOKENS / 2
        wait_for(lambda: drafts(pair, "accepted") > before + TOKENS / 2, 20, "accepted drafts")

    def test_a_follow_up_loads_the_answer_from_decode(self, pair):
        assert_follow_up_loads_the_answer(pair, 200)
        assert_blocks_are_free(pair)
        pair.assert_pinned()


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_draft_with_kv_layers_gives_the_models_own_answers(method, stage, engine_python, tmp_path_factory):
    stage.clear()
    target, draft = (tmp_path_factory.mktemp(name) for name in ("target", "draft"))
    model = make_tiny_model(engine_python, target)
    # The draft model is a copy of its target, so it is right just when its own KV has arrived whole.
    draft = (
        make_tiny_eagle(engine_python, draft, model)
        if method == "eagle"
        else make_tiny_model(engine_python, draft)
    )
    prompts = [prompt_of(length) for length in (BLOCK, 300)]
    expected = [reference_answer(engine_python, model, prompt, 16)["text"] for prompt in prompts]
    config = {"method": method, "model": draft, "num_speculative_tokens": 3}
    roles = {
        "prefill": {"kv_cache": "64MiB"},
        "decode": {"kv_cache": "64MiB", "args": {"speculative-config": config}},
    }
    pair = stage.fresh({"model": model, "transfer": {"connector": "tmpfs"}, **roles}).up()

    before, drafted, accepted = pair.metrics("decode-0"), drafts(pair, "draft"), drafts(pair, "accepted")
    assert [pair.text(prompt, 16) for prompt in prompts] == expected
    assert_transferred(pair, before, len(prompts))
    assert drafts(pair, "draft") > drafted
    if method == "draft_model":
        assert drafts(pair, "accepted") - accepted >= 18
    assert tokens_of(pair, prompts[1], 4, logit_bias={"500": 100}) == [500] * 4
    assert_follow_up_loads_the_answer(pair, 100)
    assert_blocks_are_free(pair)
