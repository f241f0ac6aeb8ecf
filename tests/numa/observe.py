"""Runs in the guest: brings each case up, disturbs it, and prints where the kernel has put everything.

python -m tests.numa.observe CASES_FILE
"""

import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import psutil

from pdctl.connector.lending import read_teams
from pdctl.runtime.inputs import preview
from pdctl.topology.load import load_topology
from tests.deployment import Deployment, wait_for
from tests.lending import computing_cpus, watch_lending, watch_pacing

PATIENCE = 3000


def look_at(process, seconds_before, spare):
    threads = [
        {
            "is_main": thread.id == process.pid,
            "is_spare": thread.id in spare,
            "name": Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text().strip(),
            "cpus": sorted(os.sched_getaffinity(thread.id)),
            "seconds": thread.user_time + thread.system_time - seconds_before.get(thread.id, 0),
        }
        for thread in process.threads()
    ]
    numa_maps = Path(f"/proc/{process.pid}/numa_maps").read_text().splitlines()
    title, parent = (each.cmdline()[0].strip() for each in (process, process.parent()))
    return {"title": title, "parent": parent, "threads": threads, "numa_maps": numa_maps}


def snapshot(deployment, prompt):
    """Each thread's `seconds` are those that it spent on one request."""
    trees = {}
    for instance in deployment.status()["instances"]:
        server = psutil.Process(instance["pid"])
        trees[instance["name"]] = [server, *server.children(recursive=True)]
    threads = [thread for tree in trees.values() for process in tree for thread in process.threads()]
    before = {thread.id: thread.user_time + thread.system_time for thread in threads}
    folder = deployment.record()["kv_dir"]
    spare = {thread for team in read_teams(Path(folder)) for thread in team.spare_threads} if folder else ()
    answer = deployment.complete(prompt, logprobs=1)["choices"][0]
    return {
        "answer": answer,
        "processes": {
            name: [look_at(process, before, spare) for process in tree] for name, tree in trees.items()
        },
        "status": deployment.status(),
        "proxy_cpus": psutil.Process(deployment.status()["proxy"]["pid"]).cpu_affinity(),
        "mounts": Path("/proc/mounts").read_text(),
    }


def heal(deployment):
    for name in ("prefill-0", "decode-0"):
        deployment.process(name).kill()
    while True:
        time.sleep(3)  # asked often, the supervisor would take most of the emulator's time
        status = deployment.status()
        restarts = [each["restarts"] for each in status["instances"]]
        assert max(restarts) <= 1 and status["state"] != "failed"
        if (restarts, status["state"]) == ([1, 1], "ready"):
            return


def restart(deployment):
    assert deployment.pdctl("restart", "prefill").returncode == 0


def reload(deployment):
    deployment.change({"decode": {"args": {"max-num-seqs": 7}}})
    assert deployment.pdctl("reload").returncode == 0


def borrow_and_heal(deployment):
    """For real vLLM: where a lone prefill computes beside an idle decode, and beside one that restarts."""

    def look():
        cpus, worker, end = set(), deployment.process("prefill-0", "Worker"), time.monotonic() + 3
        with ThreadPoolExecutor(1) as client:
            while time.monotonic() < end:
                answer = client.submit(deployment.text, [1, 2, 3], 8, on="prefill-0")
                while not answer.done():
                    cpus.update(computing_cpus(worker, 0.02))
                answer.result()
        return sorted(cpus)

    seen = {"idle": look()}
    deployment.process("decode-0").kill()
    while not deployment.instance("decode-0")["restarts"]:
        time.sleep(1)
    # Held at its start, so that it uses no core while prefill is watched.
    wait_for(lambda: deployment.instance("decode-0")["pid"], PATIENCE)
    (server := deployment.process("decode-0")).suspend()
    time.sleep(3)
    seen["restarting"] = look()
    server.resume()
    while deployment.status()["state"] == "degraded":
        time.sleep(3)
    return seen


def end_by_janitor(deployment):
    psutil.Process(deployment.status()["pid"]).kill()
    while deployment.processes():
        time.sleep(3)


def observe(python, topology, tools, prompt, then=(), lends=False, paces=False, survives=False):
    folder = Path(tempfile.mkdtemp())
    for tool in tools:
        (folder / tool).symlink_to(shutil.which(tool))
    deployment = Deployment(folder, python, topology, patience=PATIENCE)
    deployment.env["PATH"] = str(folder)
    plan = preview(load_topology(str(deployment.file)))[0]
    seen = {"instances": list(map(asdict, plan.instances)), "proxy_cpus": plan.proxy.cpus, "moments": {}}
    try:
        print(deployment.up().up_output, file=sys.stderr)
        seen["moments"]["start"] = snapshot(deployment, prompt)
        if lends:
            seen["lending"] = watch_lending(deployment, Path("/tmp"), seconds=3)
        if paces:
            seen["pacing"] = watch_pacing(deployment, Path("/tmp"))
        for name in then:
            globals()[name](deployment)
            seen["moments"][name] = snapshot(deployment, prompt)
        if survives:
            seen["borrowing"] = borrow_and_heal(deployment)
            seen["moments"]["heal"] = snapshot(deployment, prompt)
            end_by_janitor(deployment)
            seen["after_janitor"] = deployment.leftovers()
    except Exception:
        seen["error"] = traceback.format_exc()
    logs = (deployment.home / "state").glob("deployments/*/logs/*.log")
    seen["logs"] = {path.stem: path.read_text() for path in logs}
    deployment.down()
    print(f"done at {time.monotonic():.0f} s", seen.get("error", ""), file=sys.stderr)
    return {**seen, "leftovers": deployment.leftovers(), "mounts_after": Path("/proc/mounts").read_text()}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: observe(**case) for name, case in cases.items()}, default=str))
