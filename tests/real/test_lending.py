"""Real vLLM lends its cores. The equality tests run on the same pair."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment import Traffic, wait_for
from tests.lending import computing_cpus, wait_for_work
from tests.real.pairs import ANSWER_TOKENS, assert_split_answers_equal, prompt_of

pytestmark = pytest.mark.engine


def assert_prefill_borrows_until_decode_streams(pair, lone_answers):
    prefill, decode = pair.status()["instances"]
    worker = pair.process("prefill-0", "Worker")
    if not prefill["borrow_cpus"]:
        assert len(os.sched_getaffinity(0)) > 2
        pytest.skip("on this machine, each role has a node or a kind of core to itself")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(pair.text, prompt_of(2500), ANSWER_TOKENS)
        wait_for(lambda: set(computing_cpus(worker, 0.2)) & set(decode["cpus"]), what="prefill to borrow")
        assert answer.result() == lone_answers[2500]
        with pair.http.stream("POST", decode["url"] + "/v1/completions", json=endless(pair)) as reply:
            next(lines := reply.iter_lines())
            answer = pool.submit(pair.text, prompt_of(2500), ANSWER_TOKENS)
            wait_for_work(worker)
            wait_for(lambda: set(computing_cpus(worker, 0.2)) & set(decode["cpus"]), what="decode to pause")
            set_token_gap(pair, 0)
            assert set(computing_cpus(worker, 0.2)) <= set(prefill["cpus"])
            assert set(computing_cpus(pair.process("decode-0", "Worker"), 0.2)) <= set(decode["cpus"])
            lines.close()
        set_token_gap(pair, "auto")
        assert answer.result() == lone_answers[2500]


def set_token_gap(pair, gap):
    pids = [each["pid"] for each in pair.status()["instances"]]
    pair.change({"lending": {"token_gap": gap}})
    pair.pdctl("reload")
    assert [each["pid"] for each in pair.status()["instances"]] == pids


def endless(pair):
    return {"model": pair.model, "prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": True}


def test_each_role_borrows_while_the_other_is_idle(lone_answers, tmpfs_pair):
    assert_prefill_borrows_until_decode_streams(tmpfs_pair, lone_answers)
    worker, theirs = tmpfs_pair.process("decode-0", "Worker"), set(tmpfs_pair.instance("prefill-0")["cpus"])
    with Traffic(tmpfs_pair, [prompt_of(20)], 32):
        wait_for(lambda: set(computing_cpus(worker, 0.2)) & theirs, what="decode to borrow")


def test_answers_are_the_same_while_streams_pause(lone_answers, tmpfs_pair):
    with Traffic(tmpfs_pair, [prompt_of(20)], 32):
        assert_split_answers_equal(tmpfs_pair, lone_answers, (129, 1000, 300), at_once=True)
