"""The measurements of benchmarks/split, on a server whose prompts wait for one another."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.split import levers, rows, turns
from benchmarks.split.__main__ import main
from benchmarks.split.conversations import Conversations
from benchmarks.split.report import render
from benchmarks.split.results import FILE, Results
from pdctl.bench.experiments import lineup
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import PdctlError
from pdctl.runtime.client import running_statuses
from tests.proxy.mock_engine import MODEL, timed_engine
from tests.standin.environment import make_engine, make_model

SIZES = turns.FULL_SIZE.scaled(0.1)


def test_a_wait_behind_the_long_prompt_is_in_the_first_token():
    with timed_engine(gap=0.01, prefill_per_token=0.003) as engine:
        found = turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], SIZES, delay=0)
    assert found.first_token > 0.5 > found.median_gap
    assert found.longest_gap >= found.median_gap


def test_a_request_sent_after_the_long_prompt_ended_is_no_sample():
    with timed_engine(gap=0.01) as engine:
        assert turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], SIZES, delay=0.5) is None


def test_a_stream_that_ends_early_stops_the_benchmark():
    with timed_engine(prefill_per_token=0.001) as engine, pytest.raises(PdctlError, match="too short"):
        turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], replace(SIZES, stream=2), delay=0)


def test_a_chats_computed_tokens_leave_out_the_cached_ones():
    with timed_engine(counts_tokens=True) as engine:
        tokens = turns.chat_tokens(BenchServer(engine.url, MODEL), [turns.words(80), turns.words(6)], 4)
    assert (tokens.cached, tokens.computed) == (80, 81 + 11)


def test_the_table_has_the_median_and_the_worst_ratio_and_no_figure_that_was_not_measured():
    section = Conversations()
    section.figures |= {"behind follow-up": [2, 4, 9], "idle follow-up": [1, 2, 3]}
    follow_up, *others = section.table().splitlines()[2:]
    assert "| 3 | 2.00× | 4.50× |" in follow_up
    assert all("not measured" in row for row in others)


def test_a_longest_gap_is_held_against_the_median_of_its_own_stream():
    section = Conversations()
    section.figures |= {"longest gap follow-up": [2, 3, 20], "median gap follow-up": [1, 1, 10]}
    assert "| 2.00× | 3.00× |" in section.table()


def test_the_gaps_that_count_are_those_beside_the_long_prompt():
    ends = [-9, -4, -1, 1, 4, 6, 10, 11, 12, 13]
    found = turns.Disturbance(5, list(pairwise(ends)))
    assert (found.p95_gap, found.longest_gap) == (pytest.approx(2.9), 4)


def test_a_ratio_pairs_the_rounds_and_says_when_it_is_too_close_to_call():
    figures = {"prompt split": [2, 4.1, 7.9], "prompt one engine": [1, 2, 4], "burst split": [1]}
    figures |= {"chats split": [1, 2, 3], "chats one engine": [1.5, 1.5, 3]}
    figures |= {"stream split": [2, 2, 2], "stream one engine": [1, 1, 1]}
    results = Results(conditions="", figures=figures, unsteady={"stream": "the load changed"})
    lines = render(results).split("\n\n")[1].splitlines()[2:]
    assert [line.split(" | ")[4] for line in lines] == [
        "2.01× (1.92–2.10)",
        "2.00× (1.95–2.05), on an unsteady machine",
        "0.961× (0.405–2.28), too close to call",
    ]


def test_the_figures_of_the_first_version_still_open():
    figures = {"prompt lending": [2, 2], "prompt one": [1, 1]}
    stored = {"version": 1, "conditions": "", "step_tokens": 64, "figures": figures, "faults": []}
    assert "| 2.00 s | one engine | 1.00 s |" in render(Results.model_validate_json(json.dumps(stored)))


@pytest.fixture
def on_the_standin(tmp_path, monkeypatch, request):
    """It lends only with Intel's OpenMP, which it takes from the real engine."""
    real = request.getfixturevalue("engine_python") if "engine" in request.keywords else None
    monkeypatch.setenv("PDCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(lineup, "PAUSE_SECONDS", 0)
    model = make_model(tmp_path / "model", max_position_embeddings=4096)
    settings = [f"engine.env.STANDIN_FAULTS={tmp_path}", "engine.env.OMP_WAIT_POLICY=passive"]
    settings += ["prefill.kv_cache=64MiB", "decode.kv_cache=64MiB"]
    yield [
        *("--python", make_engine(tmp_path / "engine", real), "--model", model, "--real-model", model),
        *("--out", str(tmp_path / "out"), "--picture", str(tmp_path / "picture.png")),
        *(f"--set={setting}" for setting in settings),
    ]
    assert running_statuses() == []


@pytest.mark.long
@pytest.mark.engine
def test_one_run_measures_every_row_and_can_be_drawn_again(on_the_standin, tmp_path, capsys):
    status = main([*on_the_standin, "--rounds", "2", "--minutes", "1"])
    tables = capsys.readouterr().out
    assert status == 0, tables
    assert tables == (tmp_path / "out/tables.md").read_text()
    assert sum("× (" in line for line in tables.splitlines()) == 16

    again = tmp_path / "again.png"
    assert main(["--redraw", str(tmp_path / "out"), "--picture", str(again)]) == 0
    assert capsys.readouterr().out == tables
    assert again.read_bytes() == (tmp_path / "picture.png").read_bytes()


@pytest.mark.slow
def test_a_run_goes_on_after_a_failure_and_keeps_its_figures_when_cut(on_the_standin, tmp_path, monkeypatch):
    def fail(_):
        raise PdctlError("no answer")

    def cut(_):
        assert "chats split" in Results.model_validate_json((tmp_path / "out" / FILE).read_text()).figures
        raise KeyboardInterrupt

    monkeypatch.setattr(rows, "stream", fail)
    monkeypatch.setattr(rows, "STREAM_SECONDS", 0)
    monkeypatch.setattr(rows, "burst", cut)
    assert main([*on_the_standin, "--rounds", "1", "--rows", "stream", "chats", "burst"]) == 1
    tables = (tmp_path / "out/tables.md").read_text()
    assert "| eight chats at once |" in tables
    assert "`stream` failed: no answer" in tables
    assert "interrupted" in tables
    assert not (tmp_path / "picture.png").exists()


@pytest.mark.slow
def test_a_lever_takes_turns_with_the_defaults(on_the_standin, monkeypatch, capsys):
    monkeypatch.setattr(levers, "ANSWER_TOKENS", 2)
    settings = [word for word in on_the_standin if word.startswith("--set=engine")]
    levers.main([*on_the_standin[:4], *settings, "--only", "compiled", "--rounds", "2"])
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| compiled |")
    assert row.count("× (") == 3
