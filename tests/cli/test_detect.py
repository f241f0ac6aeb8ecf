import json

import pytest

from tests.cli.in_process import run
from tests.host.sysroot import Sysroot

TREE = """\
Test CPU (x86_64): 2 sockets, 4 cores, 8 CPUs
├─ socket 0
│  └─ node 0: 8 GiB, 5 GiB available
│     ├─ 2 cores: CPUs 0-1,4-5
│     └─ distance 21 to node 1
└─ socket 1
   └─ node 1: 8 GiB, 5 GiB available
      ├─ 2 cores: CPUs 2-3,6-7
      ├─ xpu 0: Intel Arc Pro B60, 24 GiB, 0000:97:00.0
      └─ distance 21 to node 0

instruction sets: avx2
"""


@pytest.fixture
def dump(tmp_path):
    return Sysroot(tmp_path / "dump").machine().pci("0000:97:00.0", "8086:e211", "xe", node=1).path


def test_tree(dump):
    assert run("detect", "--sysroot", dump).stdout == TREE


def test_tree_on_an_ascii_terminal(dump):
    assert "`- socket 1" in run("detect", "--sysroot", dump, encoding="ascii").stdout


def test_json(dump):
    found = json.loads(run("detect", "--sysroot", dump, "--json").stdout)
    assert (found["sockets"], found["cores"], found["cpus"]) == (2, 4, 8)
    assert [found["numa_nodes"][1][key] for key in ("id", "cpus", "memory_bytes")] == [1, [2, 3, 6, 7], 2**33]
    assert [found["devices"][0][key] for key in ("kind", "index", "pci", "numa_node")] == [
        "xpu",
        0,
        "0000:97:00.0",
        1,
    ]


def test_a_missing_dump_is_bad_input(tmp_path):
    result = run("detect", "--sysroot", tmp_path / "absent", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "is not a folder" in result.stderr
