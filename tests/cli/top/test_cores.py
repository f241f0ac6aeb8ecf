import os
import subprocess
import sys

import psutil
import pytest

from pdctl.cli.top import cores
from pdctl.cli.top.cores import OTHER, CoreSampler, ThreadTimes, attribute, read_cores
from pdctl.host.machine import Core
from tests.deployment import wait_for

CORES = [Core((cpu, cpu + 4), 0, 0) for cpu in range(4)]


def users(loads, ran):
    return [use.user for use in attribute(CORES, loads, ran)]


def test_a_core_goes_to_whoever_ran_most_on_its_threads():
    ran = [("a", 0, 0.3), ("b", 4, 0.7), ("a", 1, 0.2), ("a", 2, 0.02)]
    assert users({0: 0.3, 4: 0.7, 1: 1, 2: 0.02, 3: 0.9}, ran) == ["b", "a", None, OTHER]


def test_a_thread_that_moved_is_not_taken_for_another_program():
    assert users({0: 1, 1: 0.8}, [("a", 0, 0.9), ("a", 0, 0.9)]) == ["a", None, None, None]


def test_sleeping_threads_are_read_only_when_time_is_missing(tmp_path, monkeypatch):
    ticks, reads = dict.fromkeys(map(str, range(500)), 5), []
    for thread in ticks:
        (tmp_path / "task" / thread).mkdir(parents=True)

    def read_stat(path):
        reads.append(thread := path.split("/")[-2])
        return (ticks[thread], int(thread)) if "/task/" in path else (sum(ticks.values()), 0)

    monkeypatch.setattr(cores, "_read_stat", read_stat)
    times = ThreadTimes(str(tmp_path))
    for running in (["400"], ["400"], ["400", "7"], ["400", "7"]):
        reads.clear()
        ticks |= {thread: ticks[thread] + 200 for thread in running}
        assert sorted(times.advance(20)) == sorted((int(thread), 200) for thread in running)
    assert len(reads) == 3


@pytest.mark.slow
def test_an_engines_child_is_seen_where_it_really_runs():
    spin = "import os\nos.fork() and os.wait()\nwhile True: pass"
    engine = subprocess.Popen([sys.executable, "-c", spin], start_new_session=True)
    try:
        child = wait_for(psutil.Process(engine.pid).children)[0].pid
        times = wait_for(lambda: sampled(engine.pid).get(child))
        assert child in sampled(child)  # as when a spare leads the session
        for cpu in sorted(os.sched_getaffinity(0))[:2]:
            os.sched_setaffinity(child, {cpu})
            wait_for(lambda cpu=cpu: [each for each, _ in times.advance(1)] == [cpu])
    finally:
        os.killpg(engine.pid, 9)
        engine.wait()


def sampled(pid):
    sampler = CoreSampler(read_cores())
    assert len(sampler.sample({pid: "a"})) == len(read_cores())
    return sampler._processes
