import asyncio
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from pdctl.engine.metrics import EngineMetrics
from pdctl.plan.command.canary import canary_facts, step_to_cross
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.api import Answer, EngineApi, EngineError
from pdctl.proxy.proof.canary import disagreement
from pdctl.proxy.wire.client import HttpReply
from tests.runtime.reconciler.world import make_plan


def answer(*steps):
    return Answer([max(step, key=step.get) for step in steps], list(steps), None, 0)


UNSPLIT = answer({"a": -0.1, "b": -3.0}, {"c": -0.7, "d": -0.8}, {"e": -0.1})


@pytest.mark.parametrize(
    ("split", "in_float32", "in_bfloat16"),
    [
        (UNSPLIT, True, True),
        (answer({"a": -0.1, "b": -3.0}, {"c": -0.8, "d": -0.7}, {"x": -0.1}), False, True),
        (answer({"a": -3.0, "b": -0.1}, {"c": -0.7}, {"e": -0.1}), False, False),
        (answer({"a": -2.0, "b": -3.0}, {"c": -0.7}, {"e": -0.1}), False, False),
        (answer({"a": float("nan")}, {"c": -0.7}, {"e": -0.1}), False, False),
        (answer({"z": -0.1}, {"c": -0.7}, {"e": -0.1}), False, False),
        (answer({"a": -0.1}), False, False),
    ],
    ids=["equal", "near-tie", "other token", "other confidence", "nan", "unknown token", "short"],
)
def test_what_counts_as_the_same_answer(split, in_float32, in_bfloat16):
    assert (disagreement(split, UNSPLIT, "float32") is None) == in_float32
    assert (disagreement(split, UNSPLIT, "bfloat16") is None) == in_bfloat16


@pytest.mark.parametrize("text", ["<html>", "{}", '{"choices": [{"logprobs": null}]}'])
def test_an_odd_answer_is_the_engines_failure(text):
    pool = SimpleNamespace(request=AsyncMock(return_value=HttpReply(200, body=text.encode())))
    engine = EngineApi(pool, "decode-0", "m")
    for call in (engine.tokenize("a"), engine.complete([1], 1)):
        with pytest.raises(EngineError, match="decode-0 gave an unreadable answer"):
            asyncio.run(call)


def facts_of(**fields):
    return canary_facts(replace(make_plan(), **fields))


@pytest.mark.parametrize(
    ("fields", "step", "lengths"),
    [
        ({}, 512, [534, 150]),
        ({}, None, [150, 150]),
        ({"block_size": 384}, None, [406, 406]),
        ({"max_model_len": 512}, 512, [505, 505, 505, 150]),
        ({"max_model_len": 64}, None, [57, 57]),
        ({"max_model_len": 65536}, 16384, [150, 150]),
        ({"max_model_len": 65536, "platform": "cuda"}, 16384, [16406, 150]),
    ],
)
def test_the_prompts_cross_a_block_and_a_step_that_is_cheap_enough(fields, step, lengths):
    crossed = step_to_cross(step, fields.get("platform", "cpu"))
    assert canary.prompt_lengths(facts_of(**fields), crossed) == lengths


class ScriptedApi:
    def __init__(self, name, *readings):
        self.name, self.readings, self.active, self.most_active = name, list(readings), 0, 0

    async def metrics(self):
        return self.readings.pop(0) if len(self.readings) > 1 else self.readings[0]

    async def ranks(self):
        return [self]

    async def tokenize(self, text):
        return list(range(len(text.split())))

    async def complete(self, prompt, tokens, **fields):
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(0)
        self.active -= 1
        return replace(UNSPLIT, handle={"lease": "x"})


def transfer(**after):
    prefill, decode = (
        ScriptedApi("prefill-0"),
        ScriptedApi("decode-0", EngineMetrics(), EngineMetrics(**after)),
    )
    asyncio.run(canary.transfer_and_compare(decode, [(prefill, decode)], facts_of(), [534, 150]))
    return prefill, decode


def test_both_prompts_are_in_each_engine_at_once():
    assert [engine.most_active for engine in transfer(transfers=2, transfer_bytes=9)] == [2, 2]


def test_one_prompt_computed_again_in_silence_fails(monkeypatch):
    monkeypatch.setattr(canary, "_POLL_SECONDS", 0)
    with pytest.raises(canary.CanaryError, match="computed 1 of 2 prompts again"):
        transfer(transfers=1, transfer_bytes=9)


@pytest.mark.parametrize(("moved", "is_unclear"), [(0, False), (1, True)])
def test_a_failed_load_beside_a_good_one_may_be_a_clients(moved, is_unclear):
    with pytest.raises(canary.CanaryError) as caught:
        transfer(failed_loads=1, transfers=moved, transfer_bytes=moved)
    assert isinstance(caught.value, canary.UnclearError) == is_unclear


@pytest.mark.parametrize(
    ("lease_seconds", "busy", "error", "is_blamed"),
    [
        (-1, "decode", canary.NotLoadedError, False),
        (-1, "decode", canary.CanaryError, True),
        (-1, "prefill", canary.NotLoadedError, True),
        (60, "decode", canary.NotLoadedError, True),
    ],
)
def test_a_lease_that_ends_in_a_busy_decodes_queue_is_not_held_against_the_pair(
    monkeypatch, lease_seconds, busy, error, is_blamed
):
    attempts = AsyncMock(side_effect=[*[error("failed")] * 3, EngineMetrics()])
    monkeypatch.setattr(canary, "transfer_and_compare", attempts)
    monkeypatch.setattr(canary, "VERDICT_SECONDS", 0)
    facts, engines = facts_of(lease_seconds=lease_seconds), map(ScriptedApi, ("prefill", "decode"))
    with pytest.raises(canary.CanaryError) if is_blamed else nullcontext():
        asyncio.run(canary.prove_pair(*engines, facts, None, lambda: busy == "decode"))
    assert attempts.await_count == (2 if is_blamed else 4)
