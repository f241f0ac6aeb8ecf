"""`doctor --slow` on real vLLM: each cause is made, and must be named first. It needs root."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import pytest

from pdctl.cli.doctor_slow import report_lines
from tests.real.pairs import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(900)]

PAIR = {
    "engine": {"args": {"max-model-len": 1024}},
    "prefill": {"replicas": 1, "kv_cache": "256MiB"},
    "decode": {"replicas": 1, "kv_cache": "64MiB"},  # 11 blocks
}
BFLOAT16 = {
    "engine": {"args": {"dtype": "bfloat16"}},
    "prefill": None,
    "decode": None,
    "unified": {"replicas": 1, "kv_cache": "256MiB"},
}


@contextmanager
def neighbour(deployment):
    cpu = deployment.instance("decode-0")["cpus"][0]
    # In a session of its own, like the engines, since the kernel may share a core out by session.
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as process:
        try:
            os.sched_setaffinity(process.pid, {cpu})
            yield
        finally:
            process.kill()


@contextmanager
def quota(deployment):
    """Two fifths of the engines' CPUs, in a new group below this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = next((name for name in groups if "cpu" in name.split(",")), "")
    parent = Path("/sys/fs/cgroup", v1, groups[v1].lstrip("/"))
    group, engines = parent / f"pdctl-{deployment.name}", deployment.status()["instances"]
    servers = [psutil.Process(each["pid"]) for each in engines]
    microseconds = 40_000 * sum(len(each["cpus"]) for each in engines)
    group.mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if v1 else "cpu.max")).write_text(str(microseconds))
        for process in (each for server in servers for each in (server, *server.children(recursive=True))):
            (group / "cgroup.procs").write_text(str(process.pid))
        yield
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (parent / "cgroup.procs").write_text(pid)
        group.rmdir()


@contextmanager
def clients(deployment, number, prompt, answer, warm_up):
    stop = threading.Event()

    def ask(seed):
        while not stop.is_set():
            for _ in deployment.stream(prompt_of(prompt, seed), answer):
                if stop.is_set():
                    break

    with ThreadPoolExecutor(number) as pool:
        asking = [pool.submit(ask, seed) for seed in range(number)]
        try:
            time.sleep(warm_up)
            yield
        finally:
            stop.set()
    for each in asking:
        each.result()
    time.sleep(1.5)  # until the supervisor has heard that they left


@contextmanager
def fresh_prompts(deployment):
    for seed in range(24):
        deployment.text(prompt_of(400, seed), 2)
    time.sleep(1.5)
    yield


def test_each_cause_is_named_first(stage):
    deployment, wrong = stage.fresh(PAIR), {}
    deployment.env["PDCTL_MEASURE"] = "1"

    def case(title, expected, condition):
        try:
            with condition:
                result = deployment.pdctl("doctor", "--slow", "--json")
            assert result.returncode == 0, result.stderr
            report = json.loads(result.stdout)
            print(f"\n===== {title}", *(line for line, _ in report_lines(report)), sep="\n", flush=True)
            if expected:
                assert [each["id"] for each in report["causes"][:1]] == [expected]
            else:
                assert report["is_healthy"]
        except Exception as error:
            wrong[title] = repr(error)
            print(f"FAILED, {title}: {error!r}", flush=True)

    deployment.up()
    case("healthy and idle", None, nullcontext())
    assert json.loads(deployment.pdctl("usage", "--json").stdout)["clients"] == []
    case("another process", "neighbours", neighbour(deployment))
    case("a CPU quota", "throttling", quota(deployment))
    # The prompts of the last half hour count, so the cases with other prompts come after this one.
    case("prompts that share nothing", "cache-misses", fresh_prompts(deployment))
    case("healthy, with two clients", None, clients(deployment, 2, 20, 40, warm_up=4))
    case("many prompts with short answers", "bottleneck", clients(deployment, 8, 200, 2, warm_up=2))
    case("more streams than the cache holds", "small-kv-cache", clients(deployment, 14, 130, 100, warm_up=4))
    if not {"avx512_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()):
        deployment.down()
        deployment.change(BFLOAT16)
        deployment.up()
        case("bfloat16 without a kernel", "slow-format", nullcontext())
    stage.clear()
    assert wrong == {}
