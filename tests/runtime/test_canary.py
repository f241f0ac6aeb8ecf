import pytest

from pdctl.runtime.canary import disagreement
from pdctl.runtime.engine_api import Answer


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
