"""Real and reference machines, from the folder of outside samples."""

import json
import shutil
import subprocess

import pytest

from pdctl.host.detect import detect
from pdctl.host.report import as_json, as_tree
from pdctl.units import GIB

pytestmark = pytest.mark.slow


def unpacked(archive, tmp_path):
    folder = tmp_path / archive.name
    folder.mkdir()
    subprocess.run(["tar", "xf", archive, "-C", folder], check=True)
    return detect(folder)


def test_every_dump_agrees_with_hwloc(shared, tmp_path):
    answers = sorted((shared / "hosts").glob("*.expected.json"))
    assert answers
    for answer in answers:
        expected = json.loads(answer.read_text())
        host = unpacked(answer.with_name(answer.name.replace(".expected.json", ".tar.bz2")), tmp_path)
        found = {
            **as_json(host),
            "cpu_ids": list(host.cpus),
            "numa_nodes_usable": {str(node.id): list(node.cpus) for node in host.nodes},
        }
        for key in ("sockets", "cores", "cpus", "cpu_ids", "numa_nodes_usable"):
            assert found[key] == expected[key], (answer.name, key)
        assert {node.id for node in host.nodes if node.memory_bytes} == set(expected["allowed_mems"]), (
            answer.name
        )
        assert sum(core.kind == "efficiency" for core in host.cores) == (8 if "hybrid" in answer.name else 0)
        assert host.devices == ()
        assert max(map(len, as_tree(host))) <= 80


@pytest.mark.parametrize(
    ("pattern", "counts", "kind", "buses"),
    [
        ("reference/xeon-1s", (1, 64, 0, 1), None, ""),
        ("reference/xeon-2s", (2, 128, 0, 2), None, ""),
        ("reference/xeon-2s-arc-b60", (2, 256, 0, 2), "xpu", "18 97"),
        ("reference/desktop-hybrid", (1, 24, 16, 1), "cuda", "01 02"),
        ("reference/kunpeng-ascend", (4, 192, 0, 8), "ascend", "c1 c2 81 82 01 02 41 42"),
        ("hosts/gpu-extra/*-nvidia", (1, 8, 0, 1), "cuda", "06"),
        ("hosts/gpu-extra/*-415ee*", (1, 12, 8, 1), None, ""),
    ],
)
def test_machines_with_and_without_accelerators(shared, tmp_path, pattern, counts, kind, buses):
    [archive] = shared.glob(f"{pattern}.tar.gz")
    host = unpacked(archive, tmp_path)
    efficient = sum(core.kind == "efficiency" for core in host.cores)
    assert (len(host.sockets), len(host.cores), efficient, len(host.nodes)) == counts
    found = [(device.kind, device.index, device.pci[5:7]) for device in host.devices]
    assert found == [(kind, index, bus) for index, bus in enumerate(buses.split())]


def test_a_real_arc_b580(shared, root):
    shutil.copytree(
        shared / "hosts/gpu-extra/arc-b580-xe-device", root.path / "sys/bus/pci/devices/0000:03:00.0"
    )
    [device] = root.machine(sockets=1).detect().devices
    assert (device.kind, device.numa_node, device.memory_bytes) == ("xpu", 0, 12 * GIB)
