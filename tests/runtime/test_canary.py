import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx
import pytest

from pdctl.engine.metrics import EngineMetrics
from pdctl.runtime.instance import canary
from pdctl.runtime.instance.api import Answer, EngineApi, EngineError
from pdctl.runtime.instance.canary import disagreement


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
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=text))
    engine = EngineApi(httpx.AsyncClient(transport=transport), "decode-0", "http://engine", "m")
    for call in (engine.tokenize("a"), engine.complete([1], 1)):
        with pytest.raises(EngineError, match="decode-0 gave an unreadable answer"):
            asyncio.run(call)


@pytest.mark.parametrize(("moved", "is_unclear"), [(0, False), (1000, True)])
def test_a_failed_load_beside_a_good_one_may_be_a_clients(moved, is_unclear):
    readings = [EngineMetrics(), EngineMetrics(failed_loads=1, transfer_bytes=moved)]
    engine = AsyncMock(**{"metrics.side_effect": readings, "tokenize.return_value": [1] * 300})
    plan = SimpleNamespace(max_model_len=4096, transfer=SimpleNamespace(connector="tmpfs"))
    with pytest.raises(canary.CanaryError) as caught:
        asyncio.run(canary.prove_pair(engine, engine, plan))
    assert isinstance(caught.value, canary.UnclearError) == is_unclear
