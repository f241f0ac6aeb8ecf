"""`pdctl up` with the stand-in engine, on a real kernel with two sockets. One boot serves every test."""

import compileall
import json
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.deployment import merged
from tests.numa.guest import NODE_CPUS, ROOT, run_in_guest
from tests.standin.environment import make_engine, make_model
from tests.standin.worker import BLOCK_BYTES, BLOCKS

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

PAGE = 4096
MOUNT = "/mnt/kv"
CASES = {
    # The reverse of pdctl's own choice, bound by numactl, on a tmpfs that pdctl mounts.
    "named": {
        "topology": {
            "prefill": {"socket": 1},
            "decode": {"socket": 0},
            "transfer": {"tmpfs": {"path": MOUNT}},
        },
        "tools": ["numactl", "taskset", "mount", "umount"],
    },
    # pdctl's own choice, bound through libnuma, in /dev/shm.
    "automatic": {"topology": {}, "tools": []},
}
NODES = {"named": {"prefill": 1, "decode": 0}, "automatic": {"prefill": 0, "decode": 1}}
every_case = pytest.mark.parametrize("case", CASES)
every_role = pytest.mark.parametrize("role", ["prefill", "decode"])


def compile_bytecode():
    """The guest can't save any, so each of its processes would compile every import again."""
    for folder in ("pdctl", "tests/standin"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    modules = (
        "tests.numa.observe, pdctl.cli.main, pdctl.cli.deployment_view, pdctl.runtime.supervisor.__main__"
    )
    script = (
        f"import sys; sys.dont_write_bytecode = False; import {modules}, pdctl.proxy.server.service, httpcore"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    python = make_engine(folder / "engine")
    base = {
        "model": make_model(folder / "model"),
        "engine": {"env": {"STANDIN_FAULTS": str(folder)}},
        "prefill": {"kv_cache": "4MiB"},
        "decode": {"kv_cache": "4MiB"},
        "proxy": {"routing": "always"},
    }
    cases = {name: merged({"python": python, "topology": base}, case) for name, case in CASES.items()}
    (folder / "cases.json").write_text(json.dumps(cases))
    compile_bytecode()
    return run_in_guest(["-m", "tests.numa.observe", folder / "cases.json"], folder)


def bytes_by_node(lines):
    totals = Counter()
    for line in lines:
        for node, pages in re.findall(r" N(\d+)=(\d+)", line):
            totals[int(node)] += int(pages) * PAGE
    return totals


def mappings(run, role):
    return [line for process in run["processes"][role] for line in process["numa_maps"]]


@every_case
def test_each_role_is_planned_on_its_own_socket(seen, case):
    status = seen[case]["status"]
    assert (status["state"], status["transfer"]["verified"]) == ("ready", True)
    planned = {each["role"]: (set(each["cpus"]), each["memory_nodes"]) for each in status["instances"]}
    assert planned == {role: (NODE_CPUS[node], [node]) for role, node in NODES[case].items()}


@every_case
@every_role
def test_every_thread_keeps_to_its_socket(seen, case, role):
    processes = seen[case]["processes"][role]
    assert len(processes) == 3  # the API server, the scheduler and the worker
    for process in processes:
        assert {cpu for cpus in process["threads"] for cpu in cpus} <= NODE_CPUS[NODES[case][role]], process[
            "name"
        ]


@every_case
@every_role
def test_private_memory_is_bound_to_its_node_and_lies_there(seen, case, role):
    node = NODES[case][role]
    # A library's pages are everyone's, and lie wherever they were first read.
    private = [line for line in mappings(seen[case], role) if " anon=" in line and " file=" not in line]
    # Pinned threads get local pages anyway, while their node has room. Only the policy shows the binding.
    assert {line.split()[1] for line in private} == {f"bind:{node}"}
    held = bytes_by_node(private)
    assert set(held) == {node} and held[node] > 2**24


@every_case
def test_the_pool_lies_on_prefills_node_and_decode_copies_to_its_own(seen, case):
    run, nodes = seen[case], NODES[case]
    pools = {role: bytes_by_node(line for line in mappings(run, role) if ".pool " in line) for role in nodes}
    assert set(pools["prefill"]) == set(pools["decode"]) == {nodes["prefill"]}
    assert pools["prefill"][nodes["prefill"]] >= BLOCKS * BLOCK_BYTES
    # The stand-in's decode cache is its one shared mapping with no file.
    cache = bytes_by_node(line for line in mappings(run, "decode") if " file=/dev/zero" in line)
    assert set(cache) == {nodes["decode"]}


def test_the_tmpfs_is_mounted_for_the_run_alone(seen):
    run = seen["named"]
    assert f" {MOUNT} tmpfs " in run["mounts"] and MOUNT not in run["mounts_after"]
    assert any(f" file={MOUNT}/" in line for line in mappings(run, "prefill"))


@every_case
def test_down_leaves_nothing(seen, case):
    assert seen[case]["leftovers"] == []
