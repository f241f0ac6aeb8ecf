"""Processors: which are online, and how they form cores and sockets."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pdctl.host import sysfs

_CPU_FOLDER = "sys/devices/system/cpu"
_THREAD_FILES = ("thread_siblings_list", "thread_siblings", "core_cpus_list", "core_cpus")
_PACKAGE_FILES = ("core_siblings_list", "core_siblings", "package_cpus_list", "package_cpus")
_ARM_PARTS = {
    ("0x41", "0xd0c"): "Arm Neoverse N1",
    ("0x41", "0xd40"): "Arm Neoverse V1",
    ("0x41", "0xd49"): "Arm Neoverse N2",
    ("0x41", "0xd4f"): "Arm Neoverse V2",
    ("0x46", "0x001"): "Fujitsu A64FX",
    ("0x48", "0xd01"): "HiSilicon Kunpeng 920",
    ("0xc0", "0xac3"): "AmpereOne",
}
# Favoured P-cores run a few percent above their peers; E-cores are at least this far below.
_EFFICIENCY_RATIO = 0.85


@dataclass(frozen=True)
class Cpu:
    id: int
    core: int  # the lowest CPU of its core
    socket: int  # counted from 0, since the kernel's package ids can be anything
    efficient: bool


def read_cpus(root: Path, info: Mapping[str, str]) -> list[Cpu]:
    """Every online CPU, whether or not this process may use it. `info` is /proc/cpuinfo."""
    online = _online(root)
    folders = {cpu: folder for cpu, folder in online.items() if sysfs.children(folder / "topology")}
    if not folders:
        return _from_cpuinfo(root, set(online))
    # Bulldozer lists the two cores of a module as threads of one core.
    has_modules = info.get("vendor_id") == "AuthenticAMD" and info.get("cpu family") in ("21", "22")
    cores: dict[int, tuple[int, str]] = {}
    packages: dict[int, tuple[int, int]] = {}
    # One CPU's files describe all its siblings, which saves thousands of reads on a big machine.
    for cpu, folder in folders.items():
        topology = folder / "topology"
        if cpu not in cores:
            threads = () if has_modules else sysfs.read_ids(topology, *_THREAD_FILES)
            cores = dict.fromkeys((cpu, *threads), (cpu, "")) | cores
        if cpu not in packages:
            peers = sysfs.read_ids(topology, *_PACKAGE_FILES)
            package = (sysfs.read_int(topology / "physical_package_id") or 0, min(peers, default=0))
            packages = dict.fromkeys((cpu, *peers), package) | packages
    cores = {cpu: cores[cpu] for cpu in folders}
    packages = {cpu: packages[cpu] for cpu in folders}
    return _assemble(cores, packages, _efficient_cpus(root, folders) or _without_smt(root, info, cores))


def _online(root: Path) -> dict[int, Path]:
    folders = sysfs.numbered(root / _CPU_FOLDER, "cpu")
    if listed := sysfs.read_ids(root / _CPU_FOLDER, "online"):
        return {cpu: root / _CPU_FOLDER / f"cpu{cpu}" for cpu in sorted(listed)}
    return {cpu: folder for cpu, folder in folders.items() if sysfs.read(folder / "online") != "0"}


def _from_cpuinfo(root: Path, online: set[int]) -> list[Cpu]:
    """For sandboxes and old kernels, whose sysfs has no topology."""
    described: dict[int, dict[str, str]] = defaultdict(dict)
    current = None
    for line in sysfs.read(root / "proc/cpuinfo").splitlines():
        name, _, value = (part.strip() for part in line.partition(":"))
        if name == "processor":
            current = sysfs.to_int(value)
        if current is not None:
            described[current][name] = value
    cpus = sorted(online or described)
    packages = {cpu: (sysfs.to_int(described[cpu].get("physical id", "")) or 0, 0) for cpu in cpus}
    cores = {cpu: (0, described[cpu].get("core id", f"cpu{cpu}")) for cpu in cpus}
    return _assemble(cores, packages, frozenset())


def _assemble(
    cores: dict[int, tuple[int, str]], packages: dict[int, tuple[int, int]], efficient: frozenset[int]
) -> list[Cpu]:
    sockets = {package: index for index, package in enumerate(sorted(set(packages.values())))}
    first: dict[object, int] = {}
    return [
        Cpu(cpu, first.setdefault((packages[cpu], core), cpu), sockets[packages[cpu]], cpu in efficient)
        for cpu, core in cores.items()
    ]


def _efficient_cpus(root: Path, folders: dict[int, Path]) -> frozenset[int]:
    devices = root / "sys/devices"
    if sysfs.read_ids(devices, "cpu_core/cpus"):
        return sysfs.read_ids(devices, "cpu_atom/cpus") | sysfs.read_ids(devices, "cpu_lowpower/cpus")
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq", "acpi_cppc/nominal_perf"):
        if not sysfs.read(folders[min(folders)] / name):
            continue
        speeds = {cpu: sysfs.read_int(folder / name) or 0 for cpu, folder in folders.items()}
        if all(speeds.values()) and len(set(speeds.values())) > 1:
            return _below_top_tier(speeds)
    return frozenset()


def _without_smt(root: Path, info: Mapping[str, str], cores: dict[int, tuple[int, str]]) -> frozenset[int]:
    """The last hint: an Intel Core since Alder Lake has SMT on its P-cores only."""
    is_recent_core = "Core" in info.get("model name", "") and "avx_vnni" in flags(info)
    threads = Counter(cores.values())
    # Taking a thread offline would leave a P-core that looks like an E-core.
    all_online = len(sysfs.numbered(root / _CPU_FOLDER, "cpu")) == len(cores)
    if not (is_recent_core and all_online and max(threads.values()) > 1):
        return frozenset()
    return frozenset(cpu for cpu, core in cores.items() if threads[core] == 1)


def _below_top_tier(speeds: dict[int, int]) -> frozenset[int]:
    steps = pairwise(sorted(set(speeds.values()), reverse=True))
    slow = next((low for high, low in steps if low / high < _EFFICIENCY_RATIO), 0)
    return frozenset(cpu for cpu, speed in speeds.items() if speed <= slow)


def model_name(info: Mapping[str, str]) -> str:
    part = (info.get("CPU implementer", ""), info.get("CPU part", ""))
    names = (_ARM_PARTS.get(part), *map(info.get, ("model name", "Model Name", "cpu", "uarch", "vendor_id")))
    fallback = f"Arm CPU (implementer {part[0]}, part {part[1]})" if part[1] else "unknown CPU"
    return " ".join(next(filter(None, names), fallback).split())


def flags(info: Mapping[str, str]) -> frozenset[str]:
    return frozenset(next(filter(None, map(info.get, ("flags", "Features", "features"))), "").split())


def architecture(root: Path, info: Mapping[str, str]) -> str:
    """A dump's architecture, which may differ from ours."""
    stated = sysfs.read(root / "proc/sys/kernel/arch")
    if stated := stated or sysfs.read_fields(root / "proc/hwloc-nofile-info").get("Architecture", ""):
        return stated
    if "CPU implementer" in info or "asimd" in flags(info):
        return "armv7l" if "vfp" in flags(info) else "aarch64"
    if "flags" in info or info.get("vendor_id") in ("GenuineIntel", "AuthenticAMD"):
        return "x86_64"
    if info.get("cpu", "").startswith(("POWER", "PPC")):
        return "ppc64le"
    if info.get("vendor_id") == "IBM/S390":
        return "s390x"
    return "riscv64" if info.get("isa", "").startswith("rv64") else "unknown"
