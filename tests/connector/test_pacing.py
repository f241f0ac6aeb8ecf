import json
import os
from types import SimpleNamespace

import pytest

from pdctl.connector import LENDING_VARIABLE, pacing, token_gap
from pdctl.connector.lending import Team, TeamFile


@pytest.mark.parametrize(
    ("step", "gap"), [(0.01, 0.04), (0.05, 0.15), (0.1, 0.2), (0.2, 0.4), (0.3, 0.4), (3, 0.4)]
)
def test_the_automatic_gap_is_a_readers_within_two_to_four_steps(step, gap):
    assert token_gap.auto_gap(step) == pytest.approx(gap)


@pytest.fixture
def decode(tmp_path, monkeypatch):
    """On CPUs 2 and 3, with a clock that moves only in its steps. One of streams takes 0.1 s."""
    settings = {"path": str(tmp_path), "role": "decode", "cpus": [2, 3]}
    monkeypatch.setenv(LENDING_VARIABLE, json.dumps(settings))
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    pacer, files = pacing.Pacer(), []

    def step(seconds=0.1, prompt_tokens=0):
        pacer.begin_step()
        clock.now += seconds
        pacer.end_step(prompt_tokens)

    def prefill(cpus=(0, 1), borrow_cpus=(2, 3)):
        files.append(TeamFile(tmp_path, Team(1, "prefill", cpus, borrow_cpus, ())))
        step()
        return files[-1]

    step()
    yield SimpleNamespace(
        pacer=pacer, clock=clock, step=step, prefill=prefill, gap_file=tmp_path / token_gap.GAP_FILE
    )
    for file in files:
        os.close(file.descriptor)


def test_streams_pause_only_while_a_prefill_has_work(decode):
    assert decode.pacer.pause_left() == 0
    prefill = decode.prefill()
    assert decode.pacer.pause_left() == pytest.approx(0.1)
    prefill.set_busy(False)
    assert decode.pacer.pause_left() == 0


@pytest.mark.parametrize(("text", "left"), [("0.0\n", 0), ("0.7\n", 0.6), ("auto\n", 0.1), ("", 0.1)])
def test_the_gap_is_read_from_its_file_each_time(decode, text, left):
    decode.prefill()
    decode.pacer.pause_left()
    decode.gap_file.write_text(text)
    assert decode.pacer.pause_left() == pytest.approx(left)


def test_a_prefill_that_would_gain_little_gets_a_pause_only_on_request(decode):
    decode.prefill(cpus=(4, 5, 6, 7))
    assert decode.pacer.pause_left() == 0
    decode.gap_file.write_text("0.3")
    assert decode.pacer.pause_left() == pytest.approx(0.2)


def test_a_prefill_that_cannot_borrow_gets_no_pause(decode):
    decode.prefill(borrow_cpus=(7,))
    decode.gap_file.write_text("0.3")
    assert decode.pacer.pause_left() == 0


def room(decode, after_pause=False):
    decode.pacer.begin_step()
    return decode.pacer.prompt_tokens(after_pause=after_pause)


def test_a_step_holds_as_much_of_a_prompt_as_its_measured_cost_allows(decode):
    assert room(decode) == 16
    decode.step(0.1 + 16 * 0.0021, prompt_tokens=16)
    assert room(decode) == 71


def test_costs_beside_a_busy_prefill_are_learnt_apart_and_a_pause_uses_up_the_room(decode):
    decode.step(0.1 + 16 * 0.0021, prompt_tokens=16)
    prefill = decode.prefill()
    decode.gap_file.write_text("0.5")
    decode.step(0.1 + 16 * 0.0042, prompt_tokens=16)
    assert room(decode) == 95
    decode.clock.now += 0.39
    assert room(decode, after_pause=True) == 2
    prefill.set_busy(False)
    decode.step()
    assert room(decode) == 71


def test_one_step_that_was_held_up_does_not_set_the_pace(decode):
    decode.prefill()
    decode.step(60)
    decode.step()
    assert decode.pacer.pause_left() < 0.2
