import pytest

from pdctl.host import live
from pdctl.host.accelerators import amd, ascend, intel, nvidia
from pdctl.host.accelerators.bus import Bus, scan
from pdctl.host.machine import Device
from pdctl.units import GIB, MIB

A, B, C = "0000:18:00.0", "0000:97:00.0", "0000:c1:00.0"


@pytest.fixture(autouse=True)
def machine(root):
    root.machine(cores=1, threads=1)


def find(vendor, root, env=(), tool_output=""):
    functions = scan(root.path, root.detect().nodes)
    return vendor.find(Bus(root.path, functions, False, dict(env), lambda *_: tool_output))


def order(devices):
    return [(device.index, device.pci) for device in devices]


def test_displays_and_unusable_cards_are_not_accelerators(root):
    root.pci("0000:00:02.0", "8086:a780", "i915").pci("0000:03:00.0", "1a03:2000", "ast")
    root.pci("0000:06:00.0", "19e5:1711", "hibmc-drm").pci(A, "8086:e211", "vfio-pci").pci(
        B, "10de:2684", "nouveau"
    )
    host = root.pci("0000:97:00.1", "10de:22ba", "snd_hda_intel", pci_class="0x040300").detect()
    assert host.devices == ()
    notes = " ".join(host.notes)
    assert all(words in notes for words in ("integrated", "bound to vfio-pci", "bound to nouveau"))


@pytest.fixture
def arcs(root):
    root.pci("0000:00:02.0", "8086:a780", "xe").pci(A, "8086:e211", "xe", files={"drm/renderD129/dev": ""})
    memory = {"drm/renderD130/dev": "", "tile0/physical_vram_size_bytes": hex(48 * GIB)}
    return root.pci(B, "8086:ffff", "xe", node=1, files=memory)


def test_intel_cards_known_and_newer(arcs):
    assert arcs.detect().devices == (
        Device("xpu", 0, A, 0, "Intel Arc Pro B60", 24 * GIB),
        Device("xpu", 1, B, 1, "Intel GPU 8086:ffff", 48 * GIB),
    )


def test_a_container_numbers_only_what_it_was_granted(arcs):
    host = arcs.write("dev/dri", {"renderD130": ""}).detect()
    assert order(host.devices) == [(0, B)]
    assert "/dev/dri/renderD129 is missing" in host.notes[-1]


def test_an_inherited_mask_keeps_the_numbers(arcs):
    assert order(find(intel, arcs, {"ZE_AFFINITY_MASK": "1.0"})) == [(1, B)]


def test_our_environment_does_not_mask_a_dump(arcs, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    assert len(arcs.detect().devices) == 2


@pytest.mark.parametrize(("local", "node"), [("1", 1), ("0-1", None)])
def test_local_cpus_stand_in_for_a_missing_node(root, local, node):
    root.pci(A, "10de:2684", "nvidia", node=-1, files={"local_cpulist": local})
    assert root.detect().devices[0].numa_node == node


def test_nvidia_device_files_go_by_minor_number(root):
    for address, minor in ((A, 1), (B, 0)):
        root.pci(address, "10de:2684", "nvidia", pci_class="0x030200")
        root.write(
            f"proc/driver/nvidia/gpus/{address}", {"information": f"Model: \t RTX\nDevice Minor: \t {minor}"}
        )
    assert order(root.detect().devices) == [(0, A), (1, B)]
    assert root.write("dev", {"nvidia0": ""}).detect().devices == (Device("cuda", 0, B, 0, "RTX", 24 * GIB),)


SMI = "00000000:18:00.0, GPU-aaaa-1, 143771, NVIDIA H200\n00000000:C1:00.0, GPU-bbbb-2, [N/A], NVIDIA GB10\n"


def test_nvidia_smi_knows_gpus_that_sysfs_lacks(root):
    assert find(nvidia, root.pci(A, "10de:2335", "nvidia", node=1), tool_output=SMI) == [
        Device("cuda", 0, A, 1, "NVIDIA H200", 143771 * MIB),
        Device("cuda", 1, C, None, "NVIDIA GB10", None),
    ]


@pytest.mark.parametrize(
    ("mask", "indexes"), [("1", [1]), ("GPU-bbbb", [1]), ("1,0", [0, 1]), ("", []), ("-1", [])]
)
def test_cuda_masks(root, mask, indexes):
    assert [device.index for device in find(nvidia, root, {"CUDA_VISIBLE_DEVICES": mask}, SMI)] == indexes


@pytest.fixture
def radeons(root):
    """KFD lists a CPU, an APU's GPU, and then two cards against PCI order."""
    nodes = "sys/class/kfd/kfd/topology/nodes"
    root.write(nodes, {"0/properties": "simd_count 0\nlocation_id 0"})
    for node, address, target in ((1, C, 100306), (2, B, 90402), (10, A, 90402)):
        root.pci(address, "1002:74a1", "amdgpu", pci_class="0x120000")
        facts = (
            f"simd_count 8\ndomain 0\nlocation_id {int(address[5:7], 16) << 8}\ngfx_target_version {target}"
        )
        root.write(f"{nodes}/{node}", {"properties": facts, "mem_banks/0/properties": f"size_in_bytes {GIB}"})
    return root


def test_amd_follows_kfd_and_an_apu_takes_up_an_index(radeons):
    devices = radeons.detect().devices
    assert order(devices) == [(1, B), (2, A)]
    assert devices[0].memory_bytes == GIB


def test_amd_masks_compound(radeons):
    assert order(find(amd, radeons, {"ROCR_VISIBLE_DEVICES": "2,1"})) == [(0, A), (1, B)]
    assert order(find(amd, radeons, {"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "1"})) == [(1, B)]


def add_npus(root, ids):
    for address, dev_id in zip((A, B, C), ids, strict=True):
        root.pci(address, "19e5:d802", "devdrv_device_driver", pci_class="0x120000", files={"dev_id": dev_id})
    return root


def test_ascend_goes_by_physical_id(root):
    assert order(add_npus(root, (4, 2, 0)).detect().devices) == [(0, C), (1, B), (2, A)]
    assert order(root.write("dev", {"davinci2": "", "davinci4": ""}).detect().devices) == [(0, B), (1, A)]


def test_a_guessed_ascend_order_is_said(root):
    host = add_npus(root, ("", "", "")).detect()
    assert order(host.devices) == [(0, A), (1, B), (2, C)]
    assert "assumed" in host.notes[0]


NPU_SMI = """\
| NPU   Name    | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip          | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===============+===============+====================================================+
| 0     910B3   | OK            | 90.0        40                0    / 0             |
| 0             | 0000:C1:00.0  | 0           0    / 0          3000 / 65536         |
+===============+===============+====================================================+
| 8     310P3   | OK            | NA          50                0    / 0             |
| 0     1       | 0000:18:00.0  | 0           1500 / 44280                           |
"""


def test_npu_smi_gives_order_and_memory(root):
    assert find(ascend, add_npus(root, ("", "", "")), tool_output=NPU_SMI) == [
        Device("ascend", 0, C, 0, "Ascend 910B3", 64 * GIB),
        Device("ascend", 1, A, 0, "Ascend 310P3", 44280 * MIB),
    ]


@pytest.mark.parametrize(("script", "answer"), [("echo $1", "x\n"), ("echo no driver; exit 9", "")])
def test_a_failing_vendor_tool_gives_no_answer(tmp_path, monkeypatch, script, answer):
    (tmp_path / "some-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "some-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert live.ask_tool("some-smi", "x") == answer
