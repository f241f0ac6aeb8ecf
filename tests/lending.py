"""Where engines compute, by the kernel's account and not pdctl's."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.deployment import wait_for
from tests.standin.faults import held_step


def nanoseconds_by_thread(pid):
    """Without the connector's threads, which wake by themselves."""
    times = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            if not (task / "comm").read_text().startswith("kv-"):
                times[int(task.name)] = int((task / "schedstat").read_text().split()[0])
    return times


def computing_cpus(worker, seconds=0.5):
    """The CPUs of each thread that runs meanwhile."""
    before = nanoseconds_by_thread(worker.pid)
    time.sleep(seconds)
    ran = [thread for thread, now in nanoseconds_by_thread(worker.pid).items() if now != before.get(thread)]
    return sorted(cpu for thread in ran for cpu in os.sched_getaffinity(thread))


def wait_for_work(worker, cpu_seconds=0.5):
    """Until a worker has computed for so long. vLLM's metrics show a step only when it has ended."""
    before = sum(worker.cpu_times()[:2])
    wait_for(lambda: sum(worker.cpu_times()[:2]) > before + cpu_seconds, what="the worker to compute")


@contextmanager
def kept_busy(deployment, name, faults):
    """Holds a stand-in engine in a request. It bypasses the proxy, of which lending knows nothing."""
    with ThreadPoolExecutor(1) as pool, held_step(faults, name.partition("-")[0]) as has_begun:
        pool.submit(deployment.text, [1, 2, 3], 1, on=name)
        wait_for(has_begun, what=f"{name} to work")  # its metrics would show that only after the step
        yield


def watch_lending(deployment, faults, seconds=0.5):
    """Prefill works alone, then an unpaced decode joins it, and then goes on alone."""

    def look(*names):
        for name in names:  # by its own clock, so that a busy machine gives it more time
            wait_for_work(deployment.process(name, "Worker"), seconds / 4)
        borrowed = {each["name"]: each["borrowed_cpus"] for each in deployment.status()["instances"]}
        cpus = {name: computing_cpus(deployment.process(name, "Worker"), seconds) for name in names}
        return {"cpus": cpus, "borrowed": borrowed}

    with ExitStack() as prefill, ExitStack() as decode:
        prefill.enter_context(kept_busy(deployment, "prefill-0", faults))
        seen = {"prefill alone": look("prefill-0")}
        decode.enter_context(kept_busy(deployment, "decode-0", faults))
        seen["both"] = look("prefill-0", "decode-0")
        prefill.close()
        return {**seen, "decode alone": look("decode-0")}


def watch_pacing(deployment, faults):
    """A reload paces a busy decode. Returns the CPUs that a busy prefill borrows in its pauses."""
    pids = [each["pid"] for each in deployment.status()["instances"]]
    deployment.change({"lending": {"token_gap": "1s"}})
    deployment.pdctl("reload")
    assert [each["pid"] for each in deployment.status()["instances"]] == pids
    theirs = set(deployment.instance("decode-0")["cpus"])

    def borrowed():
        cpus = deployment.instance("prefill-0")["borrowed_cpus"]
        return theirs.intersection(cpus) and cpus

    with kept_busy(deployment, "prefill-0", faults), kept_busy(deployment, "decode-0", faults):
        return wait_for(borrowed, 300, "decode to pause")
