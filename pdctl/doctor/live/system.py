"""What the host's record leaves out: limits, tools, device nodes and stray processes."""

import os
import platform
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.doctor.facts import Machine
from pdctl.engine.environment import Build
from pdctl.host.machine import Host
from pdctl.units import format_size

_DEVICE_NODES = {
    "cuda": ("nvidiactl",),
    "xpu": ("dri/renderD*",),
    "rocm": ("kfd", "dri/renderD*"),
    "ascend": ("davinci_manager", "davinci[0-9]*"),
}


def read_machine(host: Host, target: Build | None, env: Mapping[str, str], root: Path = Path("/")) -> Machine:
    kinds = frozenset(device.kind for device in host.devices)
    wanted = _DEVICE_NODES.get(target, ()) if target and target in kinds else ()
    nodes = {pattern: sorted((root / "dev").glob(pattern)) for pattern in wanted}
    closed = [path for paths in nodes.values() for path in paths if not os.access(path, os.R_OK | os.W_OK)]
    shm = host.filesystem_of("/dev/shm")
    driver = re.search(r"\b\d{3}\.[\d.]+", _text(root / "proc/driver/nvidia/version"))
    memlock = re.search(r"Max locked memory +(\d+)", _text(root / "proc/self/limits"))
    ptrace = _text(root / "proc/sys/kernel/yama/ptrace_scope").strip()
    library, version = platform.libc_ver()
    return Machine(
        arch=host.arch,
        system="linux",
        cpu_model=host.cpu_model,
        cpu_flags=host.flags,
        sockets=len(host.sockets),
        numa_nodes=len(host.nodes),
        glibc=version if library == "glibc" else "",
        nvidia_driver=driver[0] if driver else "",
        gpus=tuple(dict.fromkeys(device.name or device.kind for device in host.devices)),
        device_kinds=kinds,
        closed_devices=tuple((str(path), _group(path)) for path in closed),
        absent_devices=tuple(f"/dev/{pattern}" for pattern, paths in nodes.items() if not paths),
        has_compiler=_has_compiler(target, env),
        has_numactl=host.has_numactl,
        may_bind_memory=host.may_bind_memory,
        has_rdma=any((root / "dev/infiniband").glob("uverbs*")),
        memlock_bytes=int(memlock[1]) if memlock else None,
        ptrace_scope=int(ptrace) if ptrace.isdigit() else None,
        shm_free_bytes=shm.free_bytes if shm else None,
        node_memory={node.id: (node.available_bytes, node.memory_bytes) for node in host.nodes if node.cpus},
    )


def leftover_engines() -> dict[int, str]:
    """vLLM's helpers whose server is gone, with their own children."""
    found = {}
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if (process.info["name"] or "").startswith("VLLM::") and _is_orphan(process):
                found[process.pid] = f"{process.name()}, holding {format_size(process.memory_info().rss)}"
    return found


def _is_orphan(process: psutil.Process) -> bool:
    """Whether an init process has adopted it. In a container, the server itself may be process 1."""
    if process.status() == psutil.STATUS_ZOMBIE:
        return False
    parent = next((each for each in process.parents() if not each.name().startswith("VLLM::")), None)
    if parent is None or not (parent.pid == 1 or parent.name() in ("systemd", "tini", "init")):
        return False
    return not re.search("python|vllm", " ".join([parent.name(), *parent.cmdline()[:1]]), re.IGNORECASE)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _group(path: Path) -> str:
    try:
        return path.group()
    except KeyError:  # a container need not know the host's groups
        return str(path.stat().st_gid)


def _has_compiler(target: Build | None, env: Mapping[str, str]) -> bool:
    variable, names = ("CXX", ("g++", "clang++")) if target == "cpu" else ("CC", ("gcc", "clang"))
    return any(
        shutil.which(name, path=env.get("PATH")) for name in (*env.get(variable, "").split()[:1], *names)
    )
