"""A two-socket Linux guest under QEMU's software emulation. It runs this machine's programs, read-only."""

import compileall
import json
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = "qemu-system-x86 linux-image-amd64 tiny-initramfs busybox-static numactl"
_NODE_GIB = 8  # what the planner wants for two data-parallel ranks; the guest touches far less
_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
_SECONDS = 7000
# With fixed addresses, QEMU translates a library once, and not again for each process.
KERNEL_OPTIONS = "console=ttyS0 panic=-1 mitigations=off cryptomgr.notests numa_balancing=disable norandmaps"

_INIT = """#!/busybox sh
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 PDCTL_MEASURE=0
b=/busybox
$b mount -t proc proc /proc
$b mount -t sysfs sys /sys
$b mount -t devtmpfs dev /dev
$b mkdir /dev/shm
$b mount -t tmpfs shm /dev/shm
$b ip link set lo up
for module in {modules}; do $b insmod /modules/$module; done
tag=0
for folder in {shares}; do
  $b mkdir -p "$folder"
  $b mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 share$tag "$folder"
  tag=$((tag + 1))
done
cd {root} && {command} > /dev/ttyS1
$b poweroff -f
"""


def observe_in_guest(cases, folder, engine_python, cores):
    """What `observe.py` sees of each case there, with `cores` on each socket. The guest can read `folder`."""
    (folder / "cases.json").write_text(json.dumps(cases))
    _compile_bytecode()
    arguments = ["-m", "tests.numa.observe", folder / "cases.json"]
    kernel = find_kernel(["numactl"], PACKAGES)
    shares = _outermost(
        ["/usr", sys.base_prefix, sys.prefix, ROOT, folder, Path(engine_python).parents[1].resolve()]
    )
    shutil.rmtree(folder / "initrd", ignore_errors=True)  # of an earlier boot
    initrd = _pack_initrd(folder / "initrd", kernel, shares, [sys.executable, *arguments])
    console, output = folder / "console.log", folder / "output.json"
    argv = [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"),
        *("-accel", "tcg,thread=multi,tb-size=2048", "-cpu", "Haswell-noTSX,-erms"),
        *("-smp", f"{2 * cores},sockets=2,cores={cores}", "-m", f"{2 * _NODE_GIB}G"),
        *("-kernel", kernel, "-initrd", initrd),
        *("-append", KERNEL_OPTIONS),
        *("-serial", f"file:{console}", "-serial", f"file:{output}"),
    ]
    for node in (0, 1):
        cpus = range(node * cores, (node + 1) * cores)
        argv += ["-object", f"memory-backend-ram,id=memory{node},size={_NODE_GIB}G"]
        argv += ["-numa", f"node,nodeid={node},cpus={min(cpus)}-{max(cpus)},memdev=memory{node}"]
    for tag, path in enumerate(shares):
        options = f"mount_tag=share{tag},security_model=none,readonly=on,multidevs=remap"
        argv += ["-virtfs", f"local,path={str(path).replace(',', ',,')},{options}"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS)
    assert done.returncode == 0, done.stderr
    assert output.read_text().strip(), console.read_text(errors="replace")[-8000:]
    return json.loads(output.read_text())


def find_kernel(programs, packages):
    """Fails the test unless this machine has what a guest takes, and `programs`."""
    kernels = [path for path in sorted(Path("/boot").glob("vmlinuz-*")) if "cloud" not in path.name]
    tools = map(shutil.which, ("qemu-system-x86_64", "busybox", *programs))
    if platform.machine() != "x86_64" or not kernels or not all(tools):
        pytest.fail(f"this test needs Debian on x86-64, with: apt-get install {packages}")
    return kernels[-1]


def _compile_bytecode():
    """The guest can't save any, so each of its processes would compile every import again."""
    for folder in ("pdctl", "tests/standin"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    modules = "tests.numa.observe, pdctl.cli.main, pdctl.cli.deployment_view, pdctl.runtime.supervisor.loop"
    script = f"import sys; sys.dont_write_bytecode = False; import {modules}, pdctl.proxy.__main__, httpcore"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def _outermost(folders):
    paths = set(map(Path, folders))
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _pack_initrd(tree, kernel, shares, command):
    for name in ("proc", "sys", "dev", "etc", "root", "tmp", "modules"):
        (tree / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (tree / name).symlink_to(f"usr/{name}")
    shutil.copy(shutil.which("busybox"), tree)
    shutil.copy("/etc/ld.so.cache", tree / "etc")
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost\n")
    modules = module_files(kernel, _MODULES)
    for module in modules:
        shutil.copy(module, tree / "modules")
    (tree / "init").write_text(
        _INIT.format(
            modules=" ".join(module.name for module in modules),
            shares=shlex.join(map(str, shares)),
            root=shlex.quote(str(ROOT)),
            command=shlex.join(map(str, command)),
        )
    )
    (tree / "init").chmod(0o755)
    return pack_cpio(tree)


def pack_cpio(tree):
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = tree.with_suffix(".cpio")
    with archive.open("wb") as file:
        pack = ["busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(pack, input=names.encode(), stdout=file, cwd=tree, check=True)
    return archive


def module_files(kernel, names):
    """Each comes after those that it needs."""
    folder, ordered = Path("/lib/modules", kernel.name.removeprefix("vmlinuz-")), []
    for line in (folder / "modules.dep").read_text().splitlines():
        files = line.replace(":", "").split()
        if Path(files[0]).name.partition(".")[0] in names:
            ordered += reversed(files)
    return [folder / file for file in dict.fromkeys(ordered)]
