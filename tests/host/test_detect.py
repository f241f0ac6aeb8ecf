import os
import shutil
import subprocess

import pytest

from pdctl.errors import BadInputError
from pdctl.host.detect import detect
from pdctl.host.machine import Core, Filesystem, NumaNode
from pdctl.units import GIB, MIB
from tests.host.sysroot import CPU, NODE, Sysroot


def test_two_sockets_with_smt(root):
    host = root.machine().detect()
    assert (host.arch, host.cpu_model, host.flags) == ("x86_64", "Test CPU", {"fpu", "avx2"})
    assert host.cores == (Core((0, 4), 0, 0), Core((1, 5), 0, 0), Core((2, 6), 1, 1), Core((3, 7), 1, 1))
    assert host.nodes[1] == NumaNode(1, (2, 3, 6, 7), 8 * GIB, 5 * GIB, ((0, 21), (1, 10)))
    assert host.notes == ()


def test_sparse_ids_and_a_memory_only_node(root):
    root.socket(36, [[0]]).socket(8442, [[1]]).write(
        "proc", {"cpuinfo": "Features : asimd\nCPU implementer : 0x41"}
    )
    host = root.node(0, [0], [10, 40, 80]).node(8, [1], [40, 10, 80]).node(250, [], [80, 80, 10]).detect()
    assert (host.arch, host.cores) == ("aarch64", (Core((0,), 0, 0), Core((1,), 1, 8)))
    assert host.nodes[2] == NumaNode(250, (), 8 * GIB, 5 * GIB, ((0, 80), (8, 80), (250, 10)))


@pytest.mark.parametrize("files", [{"online": "0,2-4,6"}, {f"cpu{cpu}/online": "0\n\0" for cpu in (1, 5, 7)}])
def test_offline_cpus(root, files):
    host = root.machine().write(CPU, files).detect()
    assert [core.cpus for core in host.cores] == [(0, 4), (2, 6), (3,)]
    assert host.nodes[0].cpus == (0, 4)


def test_an_old_kernel_with_masks_only_and_no_numa(root):
    for cpu in (0, 32):
        root.write(f"{CPU}/cpu{cpu}/topology", {"thread_siblings": "1,00000001", "physical_package_id": -1})
    host = root.write("proc", {"meminfo": "MemTotal: 2048 kB\nMemAvailable: 1024 kB"}).detect()
    assert host.cores == (Core((0, 32), 0, 0),)
    assert host.nodes == (NumaNode(0, (0, 32), 2 * MIB, MIB, ((0, 10),)),)


def test_a_sandbox_with_cpuinfo_only(root):
    blocks = [f"processor : {cpu}\nphysical id : {cpu // 2}\ncore id : 0\n" for cpu in range(4)]
    host = root.write("proc", {"cpuinfo": "\n".join(blocks)}).detect()
    assert host.cores == (Core((0, 1), 0, 0), Core((2, 3), 1, 0))


def test_cpus_in_no_node_borrow_memory(root):
    host = root.machine().write(NODE, {"online": 1}).detect()
    assert {core.node for core in host.cores} == {1}
    assert "CPUs 0-1,4-5 are in no NUMA node" in host.notes[0]


def speeds(name, *values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "efficient"),
    [
        ({"cpu_core/cpus": "0-1", "cpu_atom/cpus": "2", "cpu_lowpower/cpus": "3"}, [2, 3]),
        (speeds("cpufreq/cpuinfo_max_freq", 5200, 5000, 3900, 3900), [2, 3]),
        (speeds("cpufreq/cpuinfo_max_freq", 5000, 5000, 3800, 2500), [2, 3]),
        (speeds("cpufreq/cpuinfo_max_freq", 5750, 5750, 5250, 5250), []),
        (speeds("cpu_capacity", 446, 446, 871, 1024), [0, 1]),
    ],
)
def test_efficiency_cores(root, files, efficient):
    host = root.machine(1, 4, 1).write("sys/devices", files).detect()
    assert [core.cpus[0] for core in host.cores if core.kind == "efficiency"] == efficient


def test_smt_is_the_last_hint_of_core_kinds(root):
    root.socket(0, [[0, 1], [2]]).write(
        "proc", {"cpuinfo": "model name : Intel(R) Core(TM)\nflags : avx_vnni"}
    )
    assert [core.kind for core in root.detect().cores] == ["performance", "efficiency"]
    root.write(CPU, {"cpu3/online": 0})
    assert [core.kind for core in root.detect().cores] == ["performance", "performance"]


def test_cgroup_v2_takes_the_tightest_ancestor(root):
    root.machine().write("proc", {"self/cgroup": "0::/pod/app", "mounts": "none /cg cgroup2 rw 0 0"})
    root.write("cg/pod", {"memory.max": GIB, "cpu.max": "400000 100000", "cpuset.mems.effective": 1})
    root.write(
        "cg/pod/app", {"memory.max": "max", "cpu.max": "150000 100000", "cpuset.cpus.effective": "2-3,6"}
    )
    host = root.detect()
    assert (host.memory_limit_bytes, host.cpu_quota) == (GIB, 1.5)
    assert host.cores == (Core((2, 6), 1, 1), Core((3,), 1, 1))
    assert [node.memory_bytes for node in host.nodes] == [0, 8 * GIB]


@pytest.mark.parametrize(
    ("memory", "quota", "expected"), [(GIB, 50000, (GIB, 0.5)), (2**63 - 4096, -1, (None, None))]
)
def test_cgroup_v1_as_a_container_mounts_it(root, memory, quota, expected):
    names = ("cpuset", "memory", "cpu,cpuacct")
    files = {
        "cgroup": "\n".join(f"1:{name}:/docker/abc" for name in names),
        "mountinfo": "\n".join(
            f"1 1 0:1 /docker/abc /cg/{name} ro - cgroup cgroup rw,{name}" for name in names
        ),
    }
    root.machine().write("proc/self", files)
    root.write("cg", {"cpuset/cpuset.cpus": "0-1", "memory/memory.limit_in_bytes": memory})
    host = root.write("cg/cpu,cpuacct", {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}).detect()
    assert host.cpus == (0, 1)
    assert (host.memory_limit_bytes, host.cpu_quota) == expected


def test_a_dump_with_limits_and_no_mount_table(root):
    root.machine().write("sys/fs/cgroup", {"memory.max": GIB}).write(
        "proc/self", {"status": "Cpus_allowed_list:\t3"}
    )
    assert (root.detect().cpus, root.detect().memory_limit_bytes) == ((3,), GIB)


def test_filesystems(root):
    mounts = "/dev/a / ext4 rw 0 0\nshm /dev/shm tmpfs rw,size=65536k 0 0\nkv /mnt/k\\040v tmpfs rw 0 0"
    host = root.machine().write("proc", {"mounts": mounts}).detect()
    assert host.filesystem_of("/dev/shm/x") == Filesystem("/dev/shm", "tmpfs", 64 * MIB, 64 * MIB)
    assert host.filesystem_of("/mnt/k v").size_bytes == 8 * GIB
    assert host.filesystem_of("/dev/shmem") == Filesystem("/", "ext4")


def test_any_one_garbled_file_is_survived(root):
    root.machine(1, 1, 1).pci("0000:18:00.0", "8086:e211", "xe")
    root.write("proc", {"mounts": "", "self/cgroup": "", "self/mountinfo": "", "meminfo": ""})
    for file in [path for path in root.path.rglob("*") if path.is_file()]:
        original = file.read_bytes()
        file.write_bytes(b"\xff9-1: - x\n")
        assert root.detect().cpus == (0,), file
        file.write_bytes(original)


def test_an_archives_top_folder_is_entered(tmp_path):
    Sysroot(tmp_path / "dump").machine()
    assert len(detect(tmp_path).cpus) == 8


@pytest.mark.parametrize(
    ("name", "words"), [("absent", "not a folder"), ("sys/bus", "no sys/"), (".", "no CPUs")]
)
def test_what_is_no_dump(tmp_path, name, words):
    (tmp_path / "sys/bus").mkdir(parents=True)
    with pytest.raises(BadInputError, match=words):
        detect(tmp_path / name)


def test_the_live_machine_follows_our_affinity_and_path(monkeypatch, tmp_path):
    allowed = os.sched_getaffinity(0)
    assert set(detect().cpus) == allowed
    (tmp_path / "taskset").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    os.sched_setaffinity(0, {max(allowed)})
    try:
        host = detect()
    finally:
        os.sched_setaffinity(0, allowed)
    assert (host.cpus, host.has_taskset, host.has_numactl) == ((max(allowed),), True, False)


@pytest.mark.skipif(not shutil.which("numactl"), reason="numactl is not installed")
def test_memory_binding_agrees_with_numactl():
    host = detect()
    node = next(node.id for node in host.nodes if node.memory_bytes)
    result = subprocess.run(["numactl", f"--membind={node}", "true"], capture_output=True)
    assert host.may_bind_memory == (result.returncode == 0)
