"""Which changes are upgrades."""

from dataclasses import replace

import pytest

from pdctl.plan.command.adapters import Adapter, adapters_of
from pdctl.runtime.supervisor import diff
from tests.plan.builders import machine, plan


def is_upgrade(old, new, loaded=()):
    one, other = (plan(machine(), engine={"args": args}) for args in (old, new))
    differs = one.instances[0].fingerprint != other.instances[0].fingerprint
    return differs or diff.must_keep_apart(one, other, loaded)


@pytest.mark.parametrize(
    "args",
    [
        {"hf-overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}},
        {"hf-overrides.rope_theta": 500000},
        {"hf-over": '{"rope_theta": 500000}'},
        {"hf-config-path": "/other"},
        {"model-impl": "transformers"},
        {"quantiz": "fp8"},
        {"max-model-len": 512},
        {"served-model-name": "other"},
    ],
)
def test_a_change_that_a_pair_must_agree_on_is_an_upgrade_however_it_is_written(args):
    assert is_upgrade({}, args)


def test_another_spelling_of_the_same_value_is_no_change():
    assert not is_upgrade(
        {"dtype": "half", "max-model-len": "4K"}, {"dtype": "float16", "max-model-len": 4096}
    )
    assert not is_upgrade({}, {"max-num-seqs": 7})
    assert is_upgrade({"dtype": "half"}, {"dtype": "float32"})


def test_other_weights_for_a_name_that_was_ever_loaded_are_an_upgrade():
    old, new = ({"enable-lora": True, "max-loras": 4, "lora-modules": each} for each in ([], ["sql=/v2"]))
    (wanted,) = adapters_of(plan(machine(), engine={"args": new}).instances[0])
    assert not is_upgrade(old, new, [wanted, Adapter("chat", "/v1")])
    assert is_upgrade(old, new, [replace(wanted, path="/v1")])
    assert is_upgrade(old, new, [replace(wanted, stamp="earlier")])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("m", ["n", "m"], []),
        (["n", "m"], ["m", "n"], []),
        (["n", "m"], "n", ["The new engines answer to n, and no longer to m"]),
        ("m", ["n", "o"], ["The new engines answer to n, o, and no longer to m"]),
    ],
)
def test_only_a_name_that_goes_away_is_said_to(old, new, expected):
    plans = (plan(machine(), engine={"args": {"served-model-name": each}}) for each in (old, new))
    assert [line for line in diff.consequences(*plans) if "no longer" in line] == expected
