"""The measurements of benchmarks/split, on a server whose prompts wait for one another."""

from dataclasses import replace

import pytest

from benchmarks.split import turns
from benchmarks.split.conversations import Conversations
from pdctl.bench.loadgen.server import BenchServer
from tests.bench.scripted import MODEL, scripted

SIZES = turns.FULL_SIZE.scaled(0.1)


def test_a_wait_behind_the_long_prompt_is_in_the_first_token():
    with scripted(gap=0.01, prefill_per_token=0.003) as script:
        found = turns.behind_long_prompt(BenchServer(script.url, MODEL), ["a b"], SIZES, delay=0)
    assert found.first_token > 0.5 > found.median_gap
    assert found.longest_gap >= found.median_gap


def test_a_request_sent_after_the_long_prompt_ended_is_no_sample():
    with scripted(gap=0.01) as script:
        assert turns.behind_long_prompt(BenchServer(script.url, MODEL), ["a b"], SIZES, delay=0.5) is None


def test_a_stream_that_ends_early_stops_the_benchmark():
    with scripted(prefill_per_token=0.001) as script, pytest.raises(SystemExit, match="too short"):
        turns.behind_long_prompt(BenchServer(script.url, MODEL), ["a b"], replace(SIZES, stream=2), delay=0)


def test_a_chats_computed_tokens_leave_out_the_cached_ones():
    with scripted(counts_tokens=True) as script:
        tokens = turns.chat_tokens(BenchServer(script.url, MODEL), [turns.words(80), turns.words(6)], 4)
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
