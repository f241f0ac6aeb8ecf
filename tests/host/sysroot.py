"""Builds small /sys and /proc trees."""

from pdctl.host.detect import detect
from pdctl.units import format_cpu_list

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"


class Sysroot:
    def __init__(self, path):
        self.path = path

    def write(self, folder, files):
        for name, content in files.items():
            file = self.path / folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")
        return self

    def machine(self, sockets=2, cores=2, threads=2):
        """One node of 8 GiB a socket. As on a Xeon, every core's first thread comes before any second."""
        self.write("proc", {"cpuinfo": "processor : 0\nmodel name : Test  CPU\nflags : fpu avx2"})
        for socket in range(sockets):
            firsts = range(socket * cores, (socket + 1) * cores)
            siblings = [[first + thread * sockets * cores for thread in range(threads)] for first in firsts]
            self.socket(socket, siblings)
            distances = [10 if other == socket else 21 for other in range(sockets)]
            self.node(socket, [cpu for core in siblings for cpu in core], distances)
        return self

    def socket(self, package_id, cores):
        everyone = format_cpu_list(cpu for core in cores for cpu in core)
        for core in cores:
            for cpu in core:
                files = {
                    "physical_package_id": package_id,
                    "thread_siblings_list": format_cpu_list(core),
                    "core_siblings_list": everyone,
                }
                self.write(f"{CPU}/cpu{cpu}/topology", files)
        return self

    def node(self, node, cpus, distances=(), gibibytes=8):
        sizes = {"MemTotal": gibibytes, "MemFree": gibibytes / 2, "Inactive(file)": gibibytes / 8}
        files = {
            "cpulist": format_cpu_list(cpus),
            "distance": " ".join(map(str, distances)),
            "meminfo": "\n".join(
                f"Node {node} {name}: {int(size * 2**20)} kB" for name, size in sizes.items()
            ),
        }
        return self.write(f"{NODE}/node{node}", files)

    def pci(self, address, ids, driver, node=0, pci_class="0x030000", files=()):
        vendor, device = ids.split(":")
        facts = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": pci_class, "numa_node": node}
        return self.write(
            f"sys/bus/pci/devices/{address}", {**facts, "uevent": f"DRIVER={driver}", **dict(files)}
        )

    def detect(self):
        return detect(self.path)
