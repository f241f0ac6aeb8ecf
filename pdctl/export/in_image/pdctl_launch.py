"""Binds an engine to what the kubelet granted, and then becomes it.

The engine image's Python runs this file, so it uses only the standard library and the files beside it:
  pdctl_launch.py [OPTIONS] -- ARGUMENTS_FOR_PYTHON
"""

import argparse
import importlib.util
import os
import sys
from collections import defaultdict
from pathlib import Path

if __package__:
    from pdctl.plan.placement.teams import deal, team_size
else:  # in the image, where a copy lies beside this file
    from pdctl_teams import deal, team_size  # type: ignore[import-not-found,no-redef]

POLL_CPUS = "PDCTL_POLL_CPUS"  # read by pdctl_nixl_plugin
_UNMAP_SECONDS = 30


def cores_by_node(cpus: set[int], root: Path) -> list[tuple[int, ...]]:
    """One CPU of each physical core, grouped by NUMA node. The largest group is first."""
    nodes: dict[str, dict[str, int]] = defaultdict(dict)
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((path.name for path in folder.glob("node[0-9]*")), "")
        nodes[node].setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return sorted((tuple(cores.values()) for cores in nodes.values()), key=len, reverse=True)


def _cores_of_ranks(granted: set[int], ranks: int, root: Path) -> list[tuple[int, ...]]:
    """Ranks keep to one node each, unless that would leave the slowest with too few cores."""
    nodes = cores_by_node(granted, root)
    cores = tuple(cpu for node in nodes for cpu in node)
    if len(cores) < ranks:
        return deal([tuple(sorted(granted))], ranks)
    within, across = deal(nodes, ranks), deal([cores], ranks)
    return within if min(map(len, within)) > 0.75 * min(map(len, across)) else across


def thread_env(granted: set[int], asked: int, ranks: int, polls: bool, root: Path) -> dict[str, str]:
    """The variables that bind each rank's OpenMP team."""
    if len(granted) > asked or len(granted) < ranks:
        # The node's shared pool, where every container would pick the same cores.
        threads, _ = team_size([max(1, min(asked, len(granted)) // ranks)] * ranks, polls)
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    groups = _cores_of_ranks(granted, ranks, root)
    threads, has_poll_core = team_size([len(group) for group in groups], polls)
    env = {"VLLM_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, group[:threads])) for group in groups)}
    if has_poll_core:
        env[POLL_CPUS] = ",".join(str(group[-1]) for group in groups)
    return env


def closed_device(root: Path) -> Path | None:
    """A granted GPU that this user can't open. Its group is the node's, and differs between nodes."""
    devices = [*root.glob("dev/dri/renderD*"), *root.glob("dev/kfd")]
    return next((path for path in devices if not os.access(path, os.R_OK | os.W_OK)), None)


def free_old_pools(folder: Path) -> None:
    """A killed engine's pool outlives its container, and stays charged to the pod while another maps it."""
    pool = importlib.import_module("pdctl_connector.pool")
    if not pool.free_dead_pools(folder, _UNMAP_SECONDS):
        print("pdctl: warning: an engine still maps an old pool, so memory may run short.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, help="bind threads; this many CPUs were asked for")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--nixl", action="store_true", help="the engine uses NIXL")
    parser.add_argument("--render-node", action="store_true", help="the engine opens /dev/dri")
    parser.add_argument("--kv-dir", type=Path, help="free the pools that dead engines left here")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()

    if options.nixl and not any(map(importlib.util.find_spec, ("nixl", "nixl_rocm", "rixl"))):
        sys.exit(
            "pdctl: this image has no NIXL. Set kubernetes.engine_image to one that has; "
            "for CPUs, build the target engine-cpu of pdctl's Dockerfile."
        )
    if options.render_node and (device := closed_device(Path("/"))):
        sys.exit(f"pdctl: this user can't open {device}. Add {device.stat().st_gid} to kubernetes.groups.")

    if options.kv_dir:
        free_old_pools(options.kv_dir)

    # Set in the manifest, it would replace the image's own.
    paths = [str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if options.cpus:
        granted = os.sched_getaffinity(0)
        binding = thread_env(granted, options.cpus, options.ranks, options.nixl, Path("/"))
        os.environ.update(binding)
        print("pdctl:", *(f"{name}={value}" for name, value in binding.items()), file=sys.stderr)
        if "OMP_NUM_THREADS" in binding:
            print(
                f"pdctl: warning: this container sees {len(granted)} CPUs, not {options.cpus} of its own, "
                "so threads are not bound. Give the kubelet the CPU manager policy `static`.",
                file=sys.stderr,
            )
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, *options.arguments])


if __name__ == "__main__":
    main()
