"""Runs in the guest: brings each case up, and prints where the kernel has put everything.

python -m tests.numa.observe CASES_FILE
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.deployment import Deployment


def look_at(process):
    return {
        "name": process.name(),
        "threads": [sorted(os.sched_getaffinity(thread.id)) for thread in process.threads()],
        "numa_maps": Path(f"/proc/{process.pid}/numa_maps").read_text().splitlines(),
    }


def observe(python, topology, tools):
    folder = Path(tempfile.mkdtemp())
    for tool in tools:
        (folder / tool).symlink_to(shutil.which(tool))
    deployment = Deployment(folder, python, topology)
    deployment.env["PATH"] = str(folder)
    print(deployment.up().up_output, file=sys.stderr)
    deployment.text(list(range(1000)))
    seen = {"status": deployment.status(), "mounts": Path("/proc/mounts").read_text(), "processes": {}}
    for instance in seen["status"]["instances"]:
        server = deployment.process(instance["name"])
        seen["processes"][instance["role"]] = list(map(look_at, (server, *server.children(recursive=True))))
    deployment.down()
    return {**seen, "leftovers": deployment.leftovers(), "mounts_after": Path("/proc/mounts").read_text()}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: observe(**case) for name, case in cases.items()}))
