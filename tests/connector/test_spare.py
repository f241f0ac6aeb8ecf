"""The keeper's protocol, with Python's real multiprocessing in place of the stand-in's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pdctl.connector import MARK_VARIABLE, spare
from pdctl.connector.spare_tree import Process
from pdctl.engine.connector_copy import install_connector
from pdctl.plan.command.spare import intel_binding

SERVER = """\
import json, multiprocessing, os, sys

os.environ["CUDA_VISIBLE_DEVICES"] = "3"  # as vLLM does on ROCm


def report(pipe, lock):
    with lock:
        pipe.send(("pdctl_connector.spare_tree" in sys.modules, os.environ["RANK"]))


if __name__ == "__main__":
    context, seen = multiprocessing.get_context("spawn"), []
    for env in ({"RANK": "0"}, {"RANK": "1", "GOMP_CPU_AFFINITY": "0"}):
        os.environ.update(env)
        (reader, writer), lock = context.Pipe(duplex=False), context.Lock()
        (child := context.Process(target=report, args=(writer, lock))).start()
        writer.close()
        seen.append(reader.recv())
        child.join()
        assert child.exitcode == 0
    states = [open(f"/proc/{pid}/stat").read() for pid in open("/proc/thread-self/children").read().split()]
    assert not [state for state in states if ") Z " in state]
    print(json.dumps({"children": seen, "title": open("/proc/self/cmdline").read()}))
    sys.exit(7)
"""
FORKED = Process(["server"], children=[Process(children=[Process()] * 2)])
SPAWNED = Process(children=[Process(["server"], children=[Process(["server"])] * 2)])
BOUND_SERVER = """\
import ctypes, json, multiprocessing, os, sys
import torch


def report(pipe):
    torch.ones(4_000_000).sum()
    threads = sorted(map(int, os.listdir("/proc/self/task")))
    places = [sorted(os.sched_getaffinity(each)) for each in threads]
    pipe.send([places, ctypes.CDLL(None).kmp_get_blocktime()])


if __name__ == "__main__":
    os.environ.update(json.loads(sys.argv[1]))
    reader, writer = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("spawn").Process(target=report, args=(writer,)).start()
    print(json.dumps([sorted(os.sched_getaffinity(0)), *reader.recv()]))
    sys.exit(7)
"""


def run(python, tree, folder, *flags, server=SERVER):
    """The server's lines of output."""
    (folder / "server.py").write_text(server)
    env = {"PYTHONPATH": str(install_connector(folder)), MARK_VARIABLE: "a+", "SPT_NOENV": "1"}
    (line, theirs), (report, their_report), (reader, writer) = spare.new_line(), spare.new_line(), os.pipe()
    argv = [python, *spare.command(tree, theirs, is_paced=False, is_keeper=True)]
    with (
        subprocess.Popen(argv, env=env | tree.env, pass_fds=[theirs.fileno()]),
        line,
        report,
        os.fdopen(reader) as output,
    ):
        job = {"argv": ["-m", "server", *flags], "env": {MARK_VARIABLE: "a/"}, "descriptors": [1, 2]}
        with theirs, their_report, os.fdopen(writer, "w"):
            spare.send(line, job, [their_report.fileno(), writer])
        assert "pid" in spare.receive(report)[0]
        lines = output.read().splitlines()
        assert spare.receive(report)[0] == {"status": 7}, lines
        assert spare.receive(report)[0] == {}, "the next tree holds no descriptor of this start"
    return lines


@pytest.mark.parametrize("tree", [FORKED, SPAWNED], ids=["forked", "spawned"])
def test_a_waiting_process_takes_a_spawned_ones_place_unless_it_was_loaded_otherwise(tree, tmp_path):
    notice, result = run(sys.executable, tree, tmp_path)
    assert json.loads(result)["children"] == [[True, "0"], [False, "1"]]
    assert "without its spare, since vLLM gives it another GOMP_CPU_AFFINITY" in notice


@pytest.mark.engine
@pytest.mark.parametrize("tree", [FORKED, SPAWNED], ids=["forked", "spawned"])
def test_ps_shows_all_of_an_engines_flags(tree, tmp_path, engine_python):
    flags = ["--model", "m" * 2000, "--kv-transfer-config", "{}"]
    title = json.loads(run(engine_python, tree, tmp_path, *flags)[-1])["title"]
    assert title.rstrip("\0") == " ".join(["python -m server", *flags])


@pytest.mark.engine
@pytest.mark.parametrize("count", [1, 2])
def test_intels_openmp_binds_a_forked_worker_as_vllm_asks_and_no_other_fork(count, tmp_path, engine_python):
    allowed = sorted(os.sched_getaffinity(0))
    cpus = allowed[::-1][:count]  # neither the number nor the order is OpenMP's default
    env = {"LD_PRELOAD": str(Path(engine_python).parents[1] / "lib/libiomp5.so"), "KMP_AFFINITY": "none"}
    tree = Process(["server"], env, [Process(children=[Process(env=intel_binding(cpus))])])
    asked = json.dumps(intel_binding(cpus) | {"KMP_BLOCKTIME": "5", "KMP_TPAUSE": "0"})
    (line,) = run(engine_python, tree, tmp_path, asked, server=BOUND_SERVER)
    assert json.loads(line) == [allowed, [[cpu] for cpu in cpus], 5]
