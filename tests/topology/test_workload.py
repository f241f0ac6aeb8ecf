from statistics import fmean

import pytest
from jsonschema import Draft202012Validator

from pdctl.bench.workloads.presets import random_workload
from pdctl.bench.workloads.workload import all_turns
from pdctl.cli.bench_options import WorkloadFlags
from pdctl.topology.dump import dump_topology
from pdctl.topology.reference import json_schema
from pdctl.topology.workload import PRESETS


@pytest.mark.parametrize(
    ("text", "overrides", "lengths"),
    [
        ("summary", [], (800, 128, 0)),
        ("Shared_Prefix", [], (1696, 80, 1536)),
        ("{prompt_tokens: 900, answer_tokens: 30, cached_tokens: 100}", [], (900, 30, 100)),
        ("{preset: shared-prefix, prompt_tokens: 100}", [], (100, 80, 0)),
        ("rag", ["workload.answer_tokens=500"], (4000, 500, 0)),
        ("{prompt_tokens: 900, answer_tokens: 30}", ["workload=rag"], (4000, 80, 0)),
    ],
)
def test_a_workload_is_a_preset_or_lengths(load, text, overrides, lengths):
    topology = load(f"model: m\nworkload: {text}", *overrides)
    assert topology.workload.lengths == lengths
    assert load(dump_topology(topology)) == topology


def test_an_option_removes_it(load):
    assert load("model: m\nworkload: rag", "workload=null").workload is None


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_lengths_are_the_means_of_what_bench_sends(name):
    turns = all_turns(random_workload(name, PRESETS[name], 0).requests)
    sent = (
        fmean(turn.input_len for turn in turns),
        fmean(turn.output_len for turn in turns),
        fmean(turn.history_len or PRESETS[name].prefix_len for turn in turns),
    )
    assert PRESETS[name].mean == pytest.approx(sent, rel=0.03)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("summaries", "t.yaml:2: workload.preset: 'summaries' is no preset | Did you mean `summary`?"),
        ("800/128", "Or give both lengths, as in `workload: {prompt_tokens: 800, answer_tokens: 128}`."),
        ("{prompt_tokens: 800}", "t.yaml:2: workload: `answer_tokens` is missing"),
        ("", "t.yaml:2: workload: it is empty | Name a preset"),
        ("{preset: rag, osl: 1}", "Did you mean `answer_tokens`?"),
        ("{preset: rag, answer_tokens: 0}", "expected 1 or more"),
        ("{preset: rag, cached_tokens: 4000}", "Count the cached tokens in `prompt_tokens` too."),
    ],
)
def test_mistakes_come_with_their_fix(refusal, text, message):
    assert message in refusal(f"model: m\nworkload: {text}")


def test_editors_take_both_forms():
    valid = Draft202012Validator(json_schema()).is_valid
    assert all(valid({"model": "m", "workload": form}) for form in ("rag", {"preset": "rag"}))
    assert not valid({"model": "m", "workload": "rug"})


@pytest.mark.parametrize(
    ("text", "flags", "sent"),
    [
        ("agent", {}, ("agent", "None", "None", None)),
        ("{preset: rag, answer_tokens: 9}", {}, ("rag", "None", "9", None)),
        ("{prompt_tokens: 900, answer_tokens: 30, cached_tokens: 100}", {}, (None, "800", "30", 100)),
        ("agent", {"input_len": "64"}, (None, "64", "None", None)),
    ],
)
def test_bench_sends_it_unless_a_flag_says_otherwise(load, text, flags, sent):
    options = WorkloadFlags(**flags).defaulting_to(load(f"model: m\nworkload: {text}").workload).to_options()
    assert (options.preset, str(options.input_len), str(options.output_len), options.prefix_len) == sent
