"""A Kubernetes node in a QEMU guest: a real kubelet, containerd and runc, with no control plane.

The guest has no disk and no network card. Its clock counts instructions, so probes and grace periods
mean the same on a slow or busy machine.
"""

import json
import shutil
import subprocess
from pathlib import Path

from tests.export.apiserver import programs
from tests.kubelet import images
from tests.numa.guest import KERNEL_OPTIONS, find_kernel, module_files, pack_cpio

PACKAGES = (
    "qemu-system-x86 linux-image-amd64 tiny-initramfs busybox-static libnuma1 libgomp1 "
    "containerd runc containernetworking-plugins"
)
SECONDS = 5400
_RUNTIME = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
_PLUGINS = [Path("/usr/lib/cni", name) for name in ("loopback", "ptp", "host-local")]

# runc can't pivot away from the kernel's first root, so that is mounted over itself.
_INIT = """#!/busybox sh
/busybox mount --bind / /mnt && cd /mnt && /busybox mount --move . / && exec /busybox chroot . /start
"""
_START = """#!/busybox sh
/busybox --install -s /bin
export PATH=/usr/local/bin:/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs dev /dev
for folder in /run /var /tmp; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /
for module in {modules}; do insmod /modules/$module; done
hostname node
ip link set lo up
ip address add 10.0.0.1/32 dev lo
python3 /observe.py > /dev/ttyS1
poweroff -f
"""
_CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
cni = {{bin_dir = "/usr/local/bin", conf_dir = "/etc/cni"}}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": "/run/pods",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "address": "127.0.0.1",
    "readOnlyPort": 10255,
    "enableServer": False,
    # With no API server to ask.
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
}


def observe_on_node(pod, folder):
    """What `observe.py` sees of this pod there."""
    kernel = find_kernel([*_RUNTIME, *_PLUGINS], PACKAGES)
    kubelet = programs(folder / "tools", ["kubernetes-node=1.34"], ["kubelet"]) / "kubelet"
    initrd = _pack_initrd(folder, kernel, kubelet, pod)
    console, output = folder / "console.log", folder / "output.json"
    argv = [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"),
        *("-accel", "tcg,tb-size=1024", "-cpu", "Nehalem", "-smp", "1", "-m", "6G"),
        *("-icount", "shift=0,sleep=off", "-rtc", "clock=vm"),
        *("-kernel", kernel, "-initrd", initrd, "-append", f"{KERNEL_OPTIONS} quiet"),
        *("-serial", f"file:{console}", "-serial", f"file:{output}"),
    ]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    assert output.read_text().strip(), console.read_text(errors="replace")[-8000:]
    return json.loads(output.read_text())


def _pack_initrd(folder, kernel, kubelet, pod):
    tree = folder / "initrd"
    for name in (
        "proc",
        "sys",
        "dev",
        "run",
        "var",
        "tmp",
        "mnt",
        "bin",
        "root",
        "etc/cni",
        "etc/containerd",
    ):
        (tree / name).mkdir(parents=True)
    images.make_archive(folder / "images", tree / "images.tar")
    images.add_python(tree)
    tools = [kubelet, *map(shutil.which, _RUNTIME), *_PLUGINS]
    for tool in tools:
        images.copy(tool, tree / "usr/local/bin" / Path(tool).name)
    images.copy_libraries(tools, tree)
    modules = module_files(kernel, ("overlay", "veth"))
    for module in modules:
        images.copy(module, tree / "modules" / module.name)
    shutil.copy(shutil.which("busybox"), tree)
    shutil.copy(Path(__file__).with_name("observe.py"), tree)
    files = {
        "init": _INIT,
        "start": _START.format(modules=" ".join(module.name for module in modules)),
        "pod.json": json.dumps(pod),
        "etc/kubelet.json": json.dumps(_KUBELET),
        "etc/containerd/config.toml": _CONTAINERD,
        "etc/cni/pods.conflist": json.dumps(_NETWORK),
        "etc/hosts": "127.0.0.1 localhost\n10.0.0.1 node\n",
        "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
        "etc/resolv.conf": "",
    }
    for name, text in files.items():
        (tree / name).write_text(text)
    for script in ("init", "start"):
        (tree / script).chmod(0o755)
    return pack_cpio(tree)
