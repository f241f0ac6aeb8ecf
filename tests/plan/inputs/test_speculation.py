import json
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from tests.plan.builders import LLAMA_1B, QWEN_8B, SMOL, cards, engine, flag, machine, plan
from tests.plan.families import MAMBA2

FLAG = "speculative-config"
DRAFT = {"model": LLAMA_1B.name, "num_speculative_tokens": 3}
WITH_DRAFT = replace(QWEN_8B, drafts=(LLAMA_1B,))


def configs(made):
    return {each.role: json.loads(flag(each, FLAG) or "null") for each in made.instances}


@pytest.mark.parametrize(
    "settings",
    [
        {"speculation": True},
        {"engine": {"args": {FLAG: {"method": "ngram"}}}},
        {"engine": {"args": {"spec-method": "ngram", "spec-tokens": 8}}},
        {"decode": {"args": {FLAG: '{"model": "ngram"}'}}},
    ],
)
def test_ngrams_change_nothing_but_decode(settings):
    plain, made = plan(machine()), plan(machine(), **settings)
    assert (made.transfer.connector, made.warnings) == ("tmpfs", plain.warnings)
    assert made.instances[0] == plain.instances[0]  # with its fingerprint, its steps and its lending
    decode = made.instances[-1]
    assert configs(made)["decode"]["num_speculative_tokens"] == 8
    assert flag(decode, "worker-cls") == flag(plain.instances[-1], "worker-cls")
    assert flag(decode, "worker-extension-cls") and flag(decode, "middleware")


def test_a_unified_engine_speculates_as_decode_does():
    made = plan(machine(), speculation=True, unified={})
    assert configs(made)["unified"] == configs(plan(machine(), speculation=True))["decode"]
    assert flag(made.instances[0], "worker-extension-cls") and made.instances[0].env["PYTHONPATH"]


def test_the_topologys_own_numbers_win():
    own = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    config = configs(plan(machine(), speculation=True, decode={"args": {FLAG: own}}))["decode"]
    assert own.items() <= config.items() and "prompt_lookup_min" not in config


@pytest.mark.parametrize("section", ["engine", "decode"])
def test_a_draft_with_kv_runs_in_both_roles(section):
    made = plan(machine(), WITH_DRAFT, **{section: {"args": {FLAG: DRAFT}}})
    assert made.transfer.connector == "tmpfs"
    assert configs(made) == {"prefill": DRAFT, "decode": DRAFT}


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (
            SMOL,
            {"speculation": True, "decode": {"env": {"VLLM_USE_V2_MODEL_RUNNER": "1"}}},
            "can change answers",
        ),
        (
            SMOL,
            {"speculation": True, "decode": {"args": {"worker-extension-cls": "a.B"}}},
            "can change answers",
        ),
        (MAMBA2, {"speculation": True}, "state layer"),
        (MAMBA2, {"engine": {"args": {FLAG: {"method": "mtp"}}}}, "several states"),
        (SMOL, {"speculation": False, "decode": {"args": {FLAG: DRAFT}}}, "`speculation` is false"),
        (WITH_DRAFT, {"prefill": {"args": {FLAG: DRAFT}}}, "different layers"),
        (replace(WITH_DRAFT, sliding_window=512), {"engine": {"args": {FLAG: DRAFT}}}, "without windows"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(model, settings, words):
    with pytest.raises(BadInputError, match=words):
        plan(machine(), model, transfer={"connector": "tmpfs"}, **settings)


@pytest.mark.parametrize(
    ("host", "settings"),
    [
        (machine(devices=cards("cuda", 0, 0)), {}),
        (machine(), {"using": replace(engine(), version="0.36.0")}),
    ],
)
def test_vllms_own_runner_keeps_its_refusal(host, settings):
    made = plan(host, speculation=True, **settings)
    assert "refuse requests with `min_p`" in str(made.warnings)
    assert not flag(made.instances[-1], "middleware")
