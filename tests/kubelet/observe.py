"""Runs in the guest: gives the kubelet a pod, kills its engines, deletes it, and prints what it saw."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

MANIFEST = Path("/run/pods/pod.json")
PROMPT = list(range(300))
seen, daemons, killed = {"logs": {}}, [], set()


def say(text):
    print(f"{time.monotonic():.0f} s: {text}", file=sys.stderr, flush=True)


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        assert all(daemon.poll() is None for daemon in daemons), "a daemon has ended"
        time.sleep(1)
    say(what)
    return result


def fetch(url, body=None):
    """The status and the text; status 0 if nothing answered."""
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urlopen(request, timeout=120) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def pod_status():
    status, text = fetch("http://127.0.0.1:10255/pods")
    pods = json.loads(text)["items"] if status == 200 else None
    seen["last_status"] = pods[0]["status"] if pods else {}
    return seen["last_status"]


def is_ready():
    status = pod_status()
    assert status.get("phase") != "Failed", status
    for each in status.get("containerStatuses", ()):
        assert each["restartCount"] <= (each["name"] in killed), f"{each['name']} ended by itself"
    return any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", ()))


def containers():
    return {each["name"]: each for each in pod_status()["containerStatuses"]}


def processes(container):
    """Its first process first."""
    folders = Path("/sys/fs/cgroup/kubepods").rglob(container["containerID"].partition("//")[2])
    return sorted(int(pid) for folder in folders for pid in (folder / "cgroup.procs").read_text().split())


def confinement(pid):
    fields = dict(re.findall(r"(\w+):\t(.*)", Path(f"/proc/{pid}/status").read_text()))
    mounts = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()]
    return {
        **{name: fields[name].split()[0] for name in ("Uid", "Gid", "CapEff", "NoNewPrivs", "Seccomp")},
        "root": next(mount[5] for mount in mounts if mount[4] == "/").split(",")[0],
    }


def proxy(path, body=None):
    return fetch(f"http://{seen['address']}:8000{path}", body)


def complete(tokens):
    status, text = proxy("/v1/completions", {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0})
    return json.loads(text)["choices"][0]["text"] if status == 200 else f"{status}: {text}"


def moment():
    health, answer = proxy("/health")[1], complete(8)
    return {"health": health, "answer": answer, "metrics": proxy("/metrics")[1], "containers": containers()}


def keep_logs():
    for path in (*Path("/var/log").glob("*.log"), *Path("/var/log/pods").rglob("*.log")):
        with suppress(OSError):
            seen["logs"][f"{path.parent.name}/{path.name}"] = path.read_text(errors="replace")[-20000:]


def start(*argv):
    with Path(f"/var/log/{argv[0]}.log").open("w") as log:
        daemons.append(subprocess.Popen(argv, stdout=log, stderr=log))


def start_node():
    for folder in (Path("/var/log"), MANIFEST.parent):
        folder.mkdir()
    start("containerd")
    wait_for(Path("/run/containerd/containerd.sock").exists, "containerd")
    subprocess.run(["ctr", "-n", "k8s.io", "images", "import", "/images.tar"], check=True, stdout=sys.stderr)
    shutil.copy("/pod.json", MANIFEST)
    start("kubelet", "--config=/etc/kubelet.json", "--node-ip=10.0.0.1")


def become_ready():
    seen["address"] = wait_for(lambda: pod_status().get("podIP"), "the pod's address")
    wait_for(is_ready, "the pod to be ready")
    seen["ready"] = moment()
    seen["confinement"] = {name: confinement(processes(each)[0]) for name, each in containers().items()}
    seen["engine_port"] = fetch(f"http://{seen['address']}:8100/health")[0]


def kill(name):
    """As the kernel's out-of-memory killer might: only the API server, whose workers live on."""
    doomed = processes(containers()[name])
    killed.add(name)
    os.kill(doomed[0], signal.SIGKILL)
    answers, states = [], []

    def is_back():
        answers.append(complete(8))
        states.append(json.loads(proxy("/health")[1])["status"])
        return containers()[name]["restartCount"] == 1 and is_ready() and states[-1] == "ok"

    wait_for(is_back, f"{name} to be back")
    survivors = [pid for pid in doomed if Path(f"/proc/{pid}").exists()]
    pools = sorted(path.suffix for path in Path("/var/lib/kubelet/pods").glob("*/volumes/*/shm/pdctl-kv/*"))
    seen[name] = {**moment(), "answers": answers, "states": states, "survivors": survivors, "files": pools}


def drain():
    pids = [pid for each in containers().values() for pid in processes(each)[:1]]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, 500)
        wait_for(lambda: "pdctl_active_requests 1" in proxy("/metrics")[1], "a request in flight")
        MANIFEST.unlink()
        began = time.monotonic()
        refusal = wait_for(lambda: "draining" in (text := proxy("/health")[1]) and text, "the drain", 60)
        seen["drain"] = {"health": refusal, "was_in_flight": not answer.done(), "answer": answer.result()}
    keep_logs()
    wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the pod's end")
    seen["drain"]["seconds"] = time.monotonic() - began


if __name__ == "__main__":
    try:
        start_node()
        become_ready()
        kill("decode-0")
        kill("prefill-0")
        drain()
    except Exception:
        seen["error"] = traceback.format_exc()
    keep_logs()
    print(json.dumps(seen))
