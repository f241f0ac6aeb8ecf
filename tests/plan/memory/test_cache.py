import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from pdctl.engine.inspection import inspect_engine
from pdctl.plan.memory.cache import Pages, States, lay_out


def random_case(rng):
    """The cache as vLLM is told of it, and its layout. Half of the sizes are at the edge of what starts."""
    heads, window = rng.choice([1, 2, 8]), rng.choice([128, 300, 4096])
    state_layers = rng.choice([0, 0, rng.randint(1, 40)])
    windows = rng.choice([[None], [window], [None, window]])
    attention = [(rng.randint(1, 40), heads * (1 if state_layers else rng.randint(1, 3)), w) for w in windows]
    state_bytes, step, context = rng.randint(1, 2**21), rng.choice([256, 2048]), rng.randint(100, 40000)
    pages = [Pages(layers, 256 * heads, window) for layers, heads, window in attention]
    states = States(state_layers, state_bytes, 1) if state_layers else None
    layout = lay_out(pages, states, rng.choice([16, 128]), step)
    size = layout.bytes_for(context) + rng.choice([-1, 0, rng.randrange(2**30), rng.randrange(2**33)])
    case = {"attention": attention, "state_layers": state_layers, "state_bytes": state_bytes}
    return {**case, "block": layout.block_size, "step": step, "context": context, "bytes": size}, layout


@pytest.mark.engine
def test_the_arithmetic_is_vllms_own(engine_python):
    cases, layouts = zip(*(random_case(random.Random(seed)) for seed in range(300)), strict=True)
    libraries = ":".join(inspect_engine(engine_python).library_dirs)
    done = subprocess.run(
        [engine_python, Path(__file__).with_name("lay_out_with_vllm.py")],
        input=json.dumps(cases),
        env={**os.environ, "VLLM_LOGGING_LEVEL": "ERROR", "LD_LIBRARY_PATH": libraries},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for case, layout, theirs in zip(cases, layouts, json.loads(done.stdout.splitlines()[-1]), strict=True):
        starts = layout.longest_in(case["bytes"], case["context"]) == case["context"]
        assert theirs == (layout.tokens_in(case["bytes"], case["context"]) if starts else None), case


def test_a_block_grows_until_it_holds_a_state():
    assert lay_out([Pages(1, 1024)], States(3, 300 * 1024, 1), 128, 2048).block_size == 384


def test_a_window_takes_no_more_for_a_longer_request():
    layout = lay_out([Pages(4, 1024, window=256)], None, 128, 512)
    assert [layout.blocks_for(tokens) for tokens in (100, 1000, 10**6)] == [2, 7, 7]
    assert layout.blocks_for(10**6, at_rest=True) == 3
