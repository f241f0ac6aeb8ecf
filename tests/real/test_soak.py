"""Three thousand real requests, a fifth of them abandoned, leak nothing."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from pdctl.units import MIB
from tests.real.pairs import assert_blocks_are_free, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

WARM_UP, SETTLING, SETTLED = range(200), range(200, 2200), range(2200, 3200)


def send(pair, number):
    """Returns whether it was meant to finish."""
    choose = random.Random(number)
    # oneDNN makes kernels for each new length.
    prompt = prompt_of(choose.randint(8, 140), number)
    if number % 5:
        assert len(list(pair.stream(prompt, 4))) >= 1
        return True
    body = {"model": pair.model, "prompt": prompt, "max_tokens": 500, "ignore_eos": True}
    with suppress(httpx.TimeoutException):
        pair.http.post(pair.url + "/v1/completions", json=body, timeout=choose.uniform(0.01, 1.5))
    return False


def footprint(pair):
    assert_blocks_are_free(pair, seconds=150)
    time.sleep(3)
    supervisor = psutil.Process(pair.status()["pid"])
    tree = [supervisor, *supervisor.children(recursive=True)]
    descriptors = sum(process.num_fds() - len(process.net_connections("tcp")) for process in tree)
    sockets = sum(len(process.net_connections("tcp")) for process in tree)
    print(f"\nMiB: {[(process.name(), process.memory_info().rss // MIB) for process in tree]}")
    return descriptors, sockets, sum(process.memory_info().rss for process in tree)


def test_no_blocks_descriptors_or_memory_leak(stage):
    pair = stage.fresh({"engine": {"args": {"dtype": "auto"}}, "transfer": {"lease_seconds": 30}}).up()
    with ThreadPoolExecutor(8) as pool:
        finished, footprints = 0, []
        for numbers in (WARM_UP, SETTLING, SETTLED):
            finished += sum(pool.map(lambda number: send(pair, number), numbers))
            footprints.append(footprint(pair))
    before, settled, after = footprints
    decode = pair.metrics("decode-0")
    print(f"\n{finished} finished; descriptors, sockets, bytes: {footprints}; {decode}")
    assert decode.transfers >= finished and decode.failed_loads == 0
    assert list(pair.kv_dir.glob("*.lease")) == []
    assert after[0] <= before[0] + 2
    assert after[1] <= before[1] + 32, "more than the pooled connections of eight clients"
    # Kernels that come and go fragment prefill's heap. That levels off, and a leak does not.
    assert settled[2] <= before[2] + 250 * MIB
    assert after[2] <= settled[2] + 50 * MIB
    assert [each["restarts"] for each in pair.status()["instances"]] == [0, 0]
