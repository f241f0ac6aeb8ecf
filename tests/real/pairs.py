"""Deployments of real vLLM. Two cores hold one at a time, so starting one stops the last."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.deployment import Deployment, merged, wait_for

MODEL = os.environ.get("PDCTL_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = (1, 127, 128, 129, 1000, 2500)
AT_ONCE = (*LENGTHS, 256, 300)
ANSWER_TOKENS = 12
BASE = {
    "model": MODEL,
    "fallback": "split",
    "engine": {"args": {"dtype": "float32", "max-model-len": 4096}},
    "proxy": {"routing": "always"},
}


def prompt_of(length, seed=0):
    """Token ids that repeat, so that the answer depends on KV from far back."""
    ids = random.Random(f"{length}/{seed}").choices(range(300, 9000), k=max(1, length * 2 // 3))
    return (ids * 2)[:length]


class Stage:
    def __init__(self, folders, python):
        self._folders, self._python = folders, python
        self._running = self._topology = None

    def fresh(self, topology):
        """A deployment that is not started yet."""
        self.clear()
        self._running = Deployment(self._folders.mktemp("real"), self._python, merged(BASE, topology))
        return self._running

    def shared(self, topology):
        if self._topology != topology:
            self.fresh(topology).up()
            self._topology = topology
        return self._running

    def clear(self):
        running, self._running, self._topology = self._running, None, None
        if running:
            running.down()
            assert not running.leftovers(), running.leftovers()


def answers_alone(stage, topology, lengths):
    """From one engine with no connector at all."""
    lone = stage.fresh(merged(topology, {"unified": {"replicas": 1, "tensor_parallel": 1}})).up()
    return {length: lone.text(prompt_of(length), ANSWER_TOKENS, on="unified-0") for length in lengths}


def decode_total(pair, field):
    decodes = [each["name"] for each in pair.status()["instances"] if each["role"] == "decode"]
    return sum(getattr(pair.metrics(name), field) for name in decodes)


def assert_split_answers_equal(pair, expected, lengths, *, at_once, **fields):
    """Equal text is not enough: decode would give it too by computing the prompt again."""
    ranks = pair.topology.get("decode", {}).get("tensor_parallel", 1)
    wanted = decode_total(pair, "transfers") + ranks * sum(length > 1 for length in lengths)
    failed = decode_total(pair, "failed_loads")
    with ThreadPoolExecutor(len(lengths) if at_once else 1) as pool:
        texts = list(pool.map(lambda length: pair.text(prompt_of(length), ANSWER_TOKENS, **fields), lengths))
    assert texts == [expected[length] for length in lengths]
    wait_for(lambda: decode_total(pair, "transfers") >= wanted, 20, "every prompt's transfer")
    assert decode_total(pair, "failed_loads") == failed


def assert_blocks_are_free(pair, seconds=20):
    for each in pair.status()["instances"]:
        wait_for(lambda name=each["name"]: pair.metrics(name).kv_use == 0, seconds, "free blocks")
