"""Whether engines get spares, and how many of a spare's processes need imports of their own."""

from collections.abc import Iterable, Mapping

from pdctl.engine.versions import has_known_insides
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.shape import RoleShape


def spare_obstacle(inputs: Inputs) -> str | None:
    if not inputs.topology.supervisor.spare:
        return "supervisor.spare is false"
    if not has_known_insides(inputs.engine.version):
        return f"pdctl was not checked against the insides of vLLM {inputs.engine.version}"
    return None


def rebinds_at_fork(inputs: Inputs, env: Mapping[str, str]) -> bool:
    """GNU's OpenMP reads a worker's cores only as it loads. Intel's and LLVM's do again at a fork."""
    loaded = {**inputs.site.inherited_env, **env}.get("LD_PRELOAD", "")
    will_be_installed = not inputs.engine.packages and inputs.arch == "x86_64"
    is_added = "libgomp" not in loaded and bool(inputs.engine.libiomp or will_be_installed)
    return inputs.on_cpu and ("libiomp" in loaded or "libomp" in loaded or is_added)


def forks_workers(inputs: Inputs, env: Mapping[str, str], rank_nodes: Iterable[int | None]) -> bool:
    """Forks share the pages of their imports, which can't be local to workers on different nodes."""
    return rebinds_at_fork(inputs, env) and len(set(rank_nodes)) == 1


def has_workers(inputs: Inputs, shape: RoleShape) -> bool:
    """On accelerators, an engine's only rank computes in the engine core's process."""
    return inputs.on_cpu or shape.tensor_parallel * shape.data_parallel > 1


def unforked_processes(
    inputs: Inputs, shape: RoleShape, env: Mapping[str, str], rank_nodes: Iterable[int | None]
) -> int:
    if spare_obstacle(inputs) or forks_workers(inputs, env, rank_nodes):
        return 0
    workers = shape.data_parallel * shape.tensor_parallel * has_workers(inputs, shape)
    return workers + (0 if inputs.on_cpu else 1 + shape.data_parallel + (shape.data_parallel > 1))
