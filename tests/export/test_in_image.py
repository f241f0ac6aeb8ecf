"""The files that run in the engine's image."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.connector.pool import WRITES, PeerPool
from pdctl.engine.versions import default_release, nixl_for
from pdctl.export.in_image import pdctl_hooks
from pdctl.export.in_image.pdctl_launch import POLL_CPUS, closed_device, thread_env
from pdctl.export.stage import HOOKS, LAUNCHER, stage
from pdctl.units import parse_cpu_list
from tests.connector.test_protocol import leave_dead_pool

BIND = "VLLM_CPU_OMP_THREADS_BIND"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Two nodes of 16 cores. CPU n + 32 is the sibling of CPU n."""
    root = tmp_path_factory.mktemp("machine")
    for cpu in range(64):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        (folder / f"node{cpu % 32 // 16}").touch()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
    return root


@pytest.mark.parametrize(
    ("granted", "ranks", "polls", "teams", "poll_cpus"),
    [
        ("4-7,36-39", 1, False, "4,5,6,7", None),
        ("4-7,36-39", 1, True, "4,5,6", "7"),
        ("0-7", 1, True, "0,1,2,3,4,5", "7"),
        ("0-5", 1, False, "0,1,2,3,4", None),
        ("0-3,16-19", 1, False, "0,1,2,3,16,17,18", None),
        ("5", 1, True, "5", None),
        ("3,35", 2, False, "3|35", None),
        ("0-4,16-19", 2, False, "0,1,2,3|16,17,18,19", None),
        ("0-6,16", 2, False, "0,1,2,3|4,5,6,16", None),
    ],
)
def test_teams_come_from_the_granted_cores(machine, granted, ranks, polls, teams, poll_cpus):
    cpus = set(parse_cpu_list(granted))
    env = thread_env(cpus, len(cpus), ranks, polls, machine)
    assert (env[BIND], env.get(POLL_CPUS)) == (teams, poll_cpus)


@given(st.sets(st.integers(0, 63), min_size=4), st.integers(1, 4), st.booleans())
def test_teams_are_equal_apart_and_within_the_grant(machine, granted, ranks, polls):
    env = thread_env(granted, len(granted), ranks, polls, machine)
    teams = [parse_cpu_list(team) for team in env[BIND].split("|")]
    used = [cpu for team in teams for cpu in team] + list(parse_cpu_list(env.get(POLL_CPUS, "")))
    assert len(teams) == ranks and len(set(map(len, teams))) == 1 and teams[0]
    assert len(set(used)) == len(used) and set(used) <= granted


def test_in_the_shared_pool_threads_are_counted_but_not_bound(machine):
    assert thread_env(set(range(64)), 8, 2, False, machine) == {BIND: "nobind", "OMP_NUM_THREADS": "4"}


def test_a_gpu_that_cannot_be_opened_is_found(tmp_path, monkeypatch):
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    assert closed_device(tmp_path) is None
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert closed_device(tmp_path) == tmp_path / "dev/dri/renderD128"


@pytest.fixture
def files(tmp_path):
    for _ in range(2):  # an init container may run again
        stage(tmp_path, nixl_plugin=True)
    return tmp_path


def run(*args, **env):
    return subprocess.run([sys.executable, "-S", *args], env=env, capture_output=True, text=True)


def test_the_launcher_hands_over_arguments_binding_and_the_connector(files):
    cpus = os.sched_getaffinity(0)
    show = "import json, os, sys, pdctl_connector; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    words = ["--cpus", "--", "a b", "$(x)"]
    done = run(files / LAUNCHER, f"--cpus={len(cpus)}", "--", "-c", show, *words, PYTHONPATH="/own")
    argv, env = json.loads(done.stdout)
    assert argv == words
    assert env["PYTHONPATH"] == f"{files}:/own"
    assert set(parse_cpu_list(env[BIND])) <= cpus


@pytest.mark.slow
def test_the_launcher_frees_a_dead_pool_once_its_reader_lets_go(files, tmp_path):
    folder = tmp_path / "kv"
    folder.mkdir(mode=0o700)
    leave_dead_pool(folder)
    (pool,) = folder.glob("*.pool")
    readers = [PeerPool(pool)]
    show = f"import os; print(os.listdir({str(folder)!r}))"
    command = [sys.executable, "-S", files / LAUNCHER, f"--kv-dir={folder}", "--", "-c", show]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(0.5)
        readers.clear()
        assert launcher.communicate(timeout=20)[0] == "[]\n"


def test_the_launcher_names_the_fix_for_an_image_without_nixl(files):
    done = run(files / LAUNCHER, "--nixl", "--", "-c", "print('started')")
    assert (done.returncode, done.stdout) == (1, "")
    assert "kubernetes.engine_image" in done.stderr


def test_the_plugins_are_where_vllm_looks(files):
    entries = [
        each.entry_points.select(group="vllm.general_plugins") for each in distributions(path=[str(files)])
    ]
    paths = [files / f"{entry.module.replace('.', '/')}.py" for (entry,) in entries]
    assert len(paths) == 3 and all(path.exists() for path in paths)


@pytest.mark.engine
def test_the_plugin_gives_nixl_its_core_and_the_worker_its_own_back(files, engine_python):
    cpus = sorted(os.sched_getaffinity(0))
    script = """
import os
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

def start_nixl():
    os.sched_setaffinity(0, [max(cores) for cores in current_platform.discover_numa_topology()])
    return sorted(os.sched_getaffinity(0))

KVConnectorFactory.create_connector = start_nixl
load_general_plugins()
print(KVConnectorFactory.create_connector(), sorted(os.sched_getaffinity(0)))
"""
    env = {**os.environ, "PYTHONPATH": str(files), POLL_CPUS: str(cpus[0])}
    done = subprocess.run([engine_python, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == [f"{cpus[:1]} {cpus}"], done.stderr


@pytest.fixture
def engine():
    """Answers with each of `script` in turn, and then with its last."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = server.script.pop(0) if len(server.script) > 1 else server.script[0]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.script = server.after_step.pop() if server.after_step else server.script
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.after_step = []  # a script that starts once a request has waited for the step under way
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_probe_follows_the_engines_health(files, engine):
    engine.script = [(200, ""), (503, "")]
    assert [run(files / HOOKS, "health", str(engine.server_port)).returncode for _ in range(2)] == [0, 1]


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(pdctl_hooks, "time", Clock())
    return pdctl_hooks.time


@pytest.mark.parametrize("series", ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"])
def test_an_engine_stays_while_it_has_work(engine, clock, series):
    engine.script = [(200, f'vllm:{series}{{model_name="a b"}} {value}\n') for value in [0.5] * 20 + [0]]
    pdctl_hooks.drain(engine.server_port, 1, 60)
    assert len(engine.script) == 1 and clock.now < 20


def test_an_engine_stays_through_a_first_step_that_its_gauges_do_not_show(engine, clock):
    idle, working = ((200, f'vllm:kv_cache_usage_perc{{engine="0"}} {value}\n') for value in (0, 0.5))
    engine.script, engine.after_step = [idle], [[working] * 20 + [idle]]
    pdctl_hooks.drain(engine.server_port, 1, 60)
    assert not engine.after_step and engine.script == [idle] and 13 < clock.now < 20


def test_an_engine_stays_while_short_requests_keep_coming(engine, clock):
    engine.script = [(200, f"vllm:request_success_total{{}} {number}\n") for number in range(20)]
    pdctl_hooks.drain(engine.server_port, 1, 60)
    assert len(engine.script) == 1 and clock.now < 20


@pytest.mark.parametrize(("status", "running", "stays"), [(200, 0, 5.5), (200, 1, 9), (500, 1, 0)])
def test_an_engine_stays_within_its_limits(engine, clock, status, running, stays):
    engine.script = [(status, f"vllm:num_requests_running{{}} {running}\n")]
    pdctl_hooks.drain(engine.server_port, 5, 9)
    assert clock.now == stays


def test_a_hook_that_was_held_up_looks_again_before_it_leaves(engine, clock):
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 10)
    engine.script = [(200, f"vllm:num_requests_running{{}} {running}\n") for running in (1, 1, 1, 0)]
    pdctl_hooks.drain(engine.server_port, 1, 60)
    assert clock.now == 40


@pytest.mark.parametrize(("marker", "stays"), [("", 0), ("123", pdctl_hooks.WRITE_SECONDS)])
def test_an_engine_stays_a_while_for_its_writes(clock, tmp_path, monkeypatch, marker, stays):
    (tmp_path / f"worker{WRITES}").write_text(marker)
    monkeypatch.setenv(pdctl_hooks.WRITES_VARIABLE, str(tmp_path))
    pdctl_hooks.finish_writes()
    assert clock.now == stays


def test_an_idle_engine_stays_for_its_pods_proxy(engine, clock):
    engine.script = [(200, "")]
    pdctl_hooks.drain(engine.server_port, 1, 9, proxy_port=engine.server_port)
    assert clock.now == 9


@pytest.mark.parametrize(("arch", "docker_arch"), [("x86_64", "amd64"), ("aarch64", "arm64")])
def test_the_dockerfile_pins_the_release_that_suits_each_architecture(arch, docker_arch):
    release = default_release("cpu", arch)
    text = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert re.findall(rf"vllm-openai-cpu:v(\S+) AS vllm-cpu-{docker_arch}", text) == [release]
    assert set(re.findall(r"nixl[\w-]*==(\S+)", text)) == {nixl_for(release)}
