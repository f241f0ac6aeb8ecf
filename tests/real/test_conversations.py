"""Conversations over the host's shared cache, on a tiny model.

Computing everything again would give equal answers too, so each test also counts bytes and tokens.
"""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from tests.deployment import merged, wait_for
from tests.real.tiny import make_tiny_model

pytestmark = pytest.mark.engine

BLOCK, BLOCK_BYTES = 128, 2**18
ANSWER_TOKENS = 200
TURNS = (300, 20, 400, 5)  # the user's tokens
CHATS = 4
SMALL_CACHE = {"kv_cache": f"{20 * BLOCK_BYTES}B"}


def words(count, seed):
    return random.Random(seed).choices(range(300, 9000), k=count)


def say(deployment, prompt, salt, on=None):
    reply = deployment.complete(prompt, ANSWER_TOKENS, on=on, cache_salt=salt, return_token_ids=True)
    return reply["choices"][0]["token_ids"]


def converse(deployment, number, salt):
    """Each turn's prompt and answer."""
    history, turns = [], []
    for turn, count in enumerate(TURNS):
        prompt = history + words(count, f"{number}/{turn}")
        turns.append((prompt, say(deployment, prompt, salt)))
        history = prompt + turns[-1][1]
    return turns


@contextmanager
def counting(deployment):
    """Afterwards, it has what all engines did meanwhile."""
    names = [each["name"] for each in deployment.status()["instances"]]
    before, spent = list(map(deployment.metrics, names)), SimpleNamespace()
    yield spent
    time.sleep(0.2)  # a step's counters follow its tokens
    after = list(map(deployment.metrics, names))
    for key in (key for key, value in vars(before[0]).items() if isinstance(value, int | float)):
        setattr(
            spent, key, sum(vars(new)[key] - vars(old)[key] for old, new in zip(before, after, strict=True))
        )
    assert spent.failed_loads == 0


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, engine_python):
    model = make_tiny_model(engine_python, tmp_path_factory.mktemp("tiny") / "model")
    return {"model": model, "engine": {"args": {"max-model-len": 2048}}}


@pytest.fixture(scope="session")
def lone_chats(stage, tiny):
    # On one core: two spinning threads would crawl beside the other tests.
    lone = stage.fresh(
        merged(tiny, {"unified": {"kv_cache": "64MiB", "cpus": [min(os.sched_getaffinity(0))]}})
    ).up()
    with counting(lone) as spent:
        chats = [converse(lone, number, "lone") for number in range(CHATS)]
    edited = [*chats[0][-1][0]]
    edited[3 * BLOCK + 5] += 1
    return SimpleNamespace(
        chats=chats, computed=spent.computed_tokens, edited=(edited, say(lone, edited, "lone"))
    )


@pytest.fixture(scope="session")
def full_node():
    """A cache of over half the free memory, so that there is no room for two."""
    return {"kv_cache": f"{int(psutil.virtual_memory().available * 0.53) >> 20}MiB"}


@pytest.fixture
def pair(stage, tiny, lone_chats, full_node):
    return stage.shared(merged(tiny, {"prefill": full_node, "decode": SMALL_CACHE}))


def test_prefill_loads_each_earlier_answer_from_decode(pair, lone_chats):
    with counting(pair) as spent:
        chats = [converse(pair, number, "chat") for number in range(CHATS)]
    assert chats == lone_chats.chats
    # Decode computes each prompt's last token again.
    assert spent.computed_tokens == lone_chats.computed + CHATS * len(TURNS)
    # The last token of an answer is never computed.
    answered = sum((len(p) + ANSWER_TOKENS - 1) // BLOCK - len(p) // BLOCK for p, _ in chats[0][:-1])
    assert spent.shared_bytes == CHATS * answered * BLOCK_BYTES
    wait_for(lambda: pair.status()["transfer"]["shared_bytes"] and pair.status()["prompt_tokens"]["loaded"])


def test_an_edited_history_or_another_salt_gets_no_kv_past_the_change(pair, lone_chats):
    (prompt, answer), (edited, its_answer) = lone_chats.chats[0][-1], lone_chats.edited
    say(pair, prompt, "edit", on="decode-0")
    with counting(pair) as spent:
        assert say(pair, edited, "edit", on="prefill-0") == its_answer
    assert (spent.shared_bytes, spent.computed_tokens) == (3 * BLOCK_BYTES, len(edited) - 3 * BLOCK)
    with counting(pair) as spent:
        assert say(pair, prompt, "another", on="prefill-0") == answer
    assert (spent.shared_bytes, spent.computed_tokens) == (0, len(prompt))


def test_a_copy_whose_blocks_are_evicted_under_it_is_thrown_away_and_counted(pair, lone_chats):
    """Prefill's worker is held between the look-up and the copy, while decode reuses the blocks."""
    (prompt, answer), worker = lone_chats.chats[1][-1], pair.process("prefill-0", "Worker")
    say(pair, prompt, "race", on="decode-0")
    with counting(pair) as spent, ThreadPoolExecutor(1) as pool:
        worker.send_signal(signal.SIGSTOP)
        try:
            asked = pool.submit(say, pair, prompt, "race", on="prefill-0")
            time.sleep(0.15)
            pair.complete(words(2000, "evict"), 1, on="decode-0")
        finally:
            worker.send_signal(signal.SIGCONT)
        assert asked.result() == answer
    assert spent.shared_discards == 1 and spent.shared_bytes < len(prompt) // BLOCK * BLOCK_BYTES


def test_a_short_prompt_overtakes_long_ones_on_prefill(pair):
    ended = []

    def ask(name, count):
        pair.complete(words(count, name), 1, on="prefill-0")
        ended.append(name)

    with ThreadPoolExecutor(12) as pool:
        longs = [pool.submit(ask, f"long {number}", 2000) for number in range(12)]
        wait_for(lambda: ended)
        ask("short", 100)
        assert all(each.result() is None for each in longs)
    assert ended.index("short") < 8


@pytest.mark.parametrize(
    ("restarted", "holder"),
    [("prefill-0", "decode-0"), pytest.param("decode-0", "prefill-0", marks=pytest.mark.long)],
)
def test_an_engine_restarts_on_a_full_node_and_warms_itself_from_its_peer(
    pair, lone_chats, restarted, holder
):
    prompt, answer = lone_chats.chats[2][-1]
    pair.process(restarted, "Worker").kill()
    pair.wait_until("degraded")
    pair.wait_for_restart(restarted, 1, 600)
    assert pair.instance(restarted)["restarts"] == 1
    say(pair, prompt, restarted, on=holder)
    with counting(pair) as spent:
        assert say(pair, prompt, restarted, on=restarted) == answer
    assert (spent.shared_bytes, spent.computed_tokens) == (
        len(prompt) // BLOCK * BLOCK_BYTES,
        len(prompt) % BLOCK,
    )


@pytest.mark.long
def test_two_prefills_and_two_decodes_with_small_caches(stage, tiny, lone_chats):
    role = {"replicas": 2, **SMALL_CACHE}
    four = stage.shared(merged(tiny, {"oversubscribe": True, "prefill": role, "decode": role}))
    with counting(four) as spent:
        assert [converse(four, number, "in turn") for number in range(CHATS)] == lone_chats.chats
    assert spent.computed_tokens == lone_chats.computed + CHATS * len(TURNS) and spent.shared_bytes
    # Together they overflow every cache, so blocks are evicted and requests preempted all the while.
    with counting(four) as spent, ThreadPoolExecutor(2 * CHATS) as pool:
        chats = list(pool.map(lambda n: converse(four, n % CHATS, f"at once {n}"), range(2 * CHATS)))
    assert chats == 2 * lone_chats.chats and spent.shared_bytes
