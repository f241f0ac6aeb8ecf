"""Live probes, on small stand-in environments."""

import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from pdctl.doctor.api import preflight
from pdctl.doctor.judge import judge
from pdctl.doctor.live.deep import probe_deeply
from pdctl.doctor.live.examine import examine
from pdctl.doctor.live.libraries import read_installation
from pdctl.doctor.live.quick import quick_facts
from pdctl.doctor.live.system import leftover_engines, read_machine
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.model import Model
from pdctl.host.machine import Core, Device, Host, NumaNode
from pdctl.plan.planner import make_plan
from pdctl.plan.result import Site
from pdctl.topology.load import load_topology
from pdctl.units import GIB
from tests.doctor.samples import DECODE_FAULT, PREFILL_CRASH, ids
from tests.doctor.test_checks import running

CORES = tuple(Core((cpu,), 0, 0) for cpu in range(8))
NODES = (NumaNode(0, tuple(range(8)), 64 * GIB, 60 * GIB),)
HOST = Host("x86_64", "Some CPU", frozenset({"fpu", "avx2", "avx512_bf16"}), CORES, NODES)


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = str(folder / "bin/python")
        self.site = next(folder.glob("lib/python*/site-packages"))
        self.add("vllm", "0.32.0+cpu", {"_C.abi3.so": ""})
        self.add("torch", "2.13.0+cpu", {"version.py": "cuda = None", "__init__.py": "raise SystemExit(9)"})

    def add(self, name, version, files):
        (self.site / f"{name}-{version}.dist-info").mkdir(exist_ok=True)
        (self.site / name).mkdir(exist_ok=True)
        for file, text in {"__init__.py": "", **files}.items():
            (self.site / name / file).write_text(text)

    def facts(self):
        return quick_facts(HOST, inspect_engine(self.python), None, None)

    def deep_findings(self, **options):
        return judge(probe_deeply(self.facts(), inspect_engine(self.python), **options))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("UCX_TLS", raising=False)
    return Environment(tmp_path / "env")


def test_the_quick_checks_do_not_import_torch(environment):
    facts = environment.facts()
    assert (facts.platform, facts.build_of("torch")) == ("cpu", "cpu")
    assert ids(judge(facts), "error") == []


def test_preflight_stops_a_start_without_the_extension(environment):
    topology, engine = load_topology(None, "org/model"), inspect_engine(environment.python)
    model = Model("org/model", None, "LlamaForCausalLM", 10**8, "bfloat16", 4, 8, 8, 64, 2048)
    plan = make_plan(topology, HOST, engine, model, Site("/connector"))
    assert ids(preflight(topology, HOST, engine, plan), "error") == []
    (environment.site / "vllm/_C.abi3.so").unlink()
    assert ids(preflight(topology, HOST, engine, plan), "error") == ["extension-absent"]


def test_a_file_in_the_current_folder_shadows_a_package(environment, tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    monkeypatch.chdir(tmp_path)
    assert "package-shadowed" in ids(judge(environment.facts()))


def test_a_search_path_that_cannot_be_entered_is_passed_over(environment):
    closed = "/" + "x" * 300  # unlike a folder's mode, this stops root too
    assert read_installation(inspect_engine(environment.python), {"PYTHONPATH": closed}).shadows == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "rule_id"),
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "illegal-instruction"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "segmentation-fault"),
        ("raise ImportError('libsycl.so.8: cannot open shared object file')", "oneapi-mismatch"),
    ],
)
def test_the_deep_probe_survives_a_torch_that_fails(environment, code, rule_id):
    environment.add("torch", "2.13.0+cpu", {"__init__.py": code})
    assert rule_id in ids(environment.deep_findings(), "error")


@pytest.mark.slow
def test_a_slow_import_is_not_a_broken_package(environment):
    environment.add("torch", "2.13.0+cpu", {"__init__.py": "import time; time.sleep(600)"})
    findings = environment.deep_findings(timeout=0.2)
    assert (findings[0].id, ids(findings, "error")) == ("import-slow", [])
    assert "load average" in findings[0].evidence
    assert "install" not in findings[0].fix


def test_a_probe_that_raises_does_not_stop_the_others(environment, monkeypatch):
    monkeypatch.setattr("pdctl.doctor.live.quick.read_machine", lambda *_: 1 / 0)
    (environment.site / "vllm/_C.abi3.so").unlink()
    assert ids(judge(environment.facts()))[:2] == ["extension-absent", "check-failed"]


def test_the_logs_of_a_deployment_are_lined_up(tmp_path):
    (status,) = running().deployments
    decode = {**status["instances"][0], "log": str(tmp_path / "d.log")}
    prefill = {**decode, "name": "prefill-0", "state": "restarting", "log": str(tmp_path / "p.log")}
    (tmp_path / "p.log").write_text(PREFILL_CRASH)
    (tmp_path / "d.log").write_text(DECODE_FAULT)

    def findings():
        return judge(next(examine("/bin/true", None, None, [{**status, "instances": [prefill, decode]}])))

    first = findings()[0]
    assert (first.id, first.severity) == ("device-out-of-memory", "error")
    assert "pair/prefill-0 went first" in first.evidence
    prefill["state"] = "ready"
    assert "device-out-of-memory" in ids(findings(), "warning")


def test_limits_and_device_nodes_are_read(tmp_path):
    files = {
        "proc/self/limits": "Max locked memory         8388608   8388608   bytes\n",
        "proc/sys/kernel/yama/ptrace_scope": "2\n",
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.10  Thu\n",
        "dev/infiniband/uverbs0": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host = Host("x86_64", "", frozenset(), CORES, NODES, (Device("cuda", 0, "0000:01:00.0", 0),))
    machine = read_machine(host, "cuda", {"PATH": str(tmp_path)}, tmp_path)
    assert (machine.memlock_bytes, machine.ptrace_scope, machine.nvidia_driver) == (8388608, 2, "570.86.10")
    assert (machine.has_rdma, machine.has_compiler, machine.absent_devices) == (
        True,
        False,
        ("/dev/nvidiactl",),
    )


@pytest.mark.slow
def test_a_worker_is_left_over_only_once_its_server_is_gone():
    worker = (
        "import sys; open('/proc/self/comm', 'w').write('VLLM::Worker'); print(flush=True); sys.stdin.read()"
    )
    server = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", server], **pipes) as process:
        process.stdout.readline()
        (child,) = psutil.Process(process.pid).children()
        assert child.pid not in leftover_engines()
        process.kill()
        process.wait()
        if child.ppid() != 1 or "python" in Path("/proc/1/comm").read_text():
            pytest.skip("orphans are not adopted by an init process here")
        assert child.pid in leftover_engines()
