"""A tiny expert model on data-parallel ranks, against one engine with one rank and no connector."""

import os
import signal

import psutil
import pytest

from pdctl.engine.metrics import parse_metrics
from tests.deployment import merged
from tests.real.pairs import ANSWER_TOKENS, answers_alone, assert_split_answers_equal, prompt_of
from tests.real.tiny import make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

LENGTHS = (2, 127, 128, 129, 300, 700)
ROLE = {"data_parallel": 2, "kv_cache": "64MiB"}


@pytest.fixture(scope="module")
def experts(engine_python, tmp_path_factory):
    model = make_tiny_model(engine_python, tmp_path_factory.mktemp("experts"), "experts")
    return {
        "model": model,
        "oversubscribe": True,
        "engine": {"args": {"max-model-len": 1024, "enable-expert-parallel": True}},
    }


@pytest.fixture(scope="module")
def expected(stage, experts):
    return answers_alone(stage, experts, LENGTHS)


def split(experts, connector):
    return merged(experts, {"prefill": ROLE, "decode": ROLE, "transfer": {"connector": connector}})


@pytest.mark.parametrize("connector", ["nixl", "tmpfs"])
def test_every_rank_gives_an_unsplit_engines_answers(stage, experts, expected, connector):
    pair = stage.shared(split(experts, connector))
    assert pair.status()["transfer"]["verified"]
    assert_split_answers_equal(pair, expected, LENGTHS, at_once=False)
    assert_split_answers_equal(pair, expected, LENGTHS, at_once=True)
    page = pair.http.get(pair.engine_url("decode-0") + "/metrics").text
    assert [rank.transfer_bytes > 0 for rank in parse_metrics(page).by_rank] == [True, True]
    for rank in "01":
        pair.http.headers["X-data-parallel-rank"] = rank
        assert pair.text(prompt_of(300), ANSWER_TOKENS, on="decode-0") == expected[300]
    del pair.http.headers["X-data-parallel-rank"]


def test_no_rank_listens_beyond_loopback(stage, experts, expected):
    pair = stage.shared(split(experts, "tmpfs"))
    processes = [each for name in ("prefill-0", "decode-0") for each in pair.process(name).children(True)]
    sockets = [
        each for process in [*processes, pair.process("decode-0")] for each in process.net_connections()
    ]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_the_death_of_one_rank_restarts_its_engine(stage, experts, expected):
    pair = stage.shared(split(experts, "tmpfs"))
    os.kill(pair.process("decode-0", "Worker_DP1").pid, signal.SIGKILL)
    pair.wait_for_restart("decode-0", 1, 900)
    assert_split_answers_equal(pair, expected, LENGTHS, at_once=True)
