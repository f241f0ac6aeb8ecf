"""What each engine's spare imports, and the processes that it keeps waiting."""

from collections.abc import Sequence

from pdctl.connector.spare_tree import Process
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.spare import forks_workers, has_workers, rebinds_at_fork, spare_obstacle
from pdctl.plan.notes import Notes
from pdctl.plan.result import Instance
from pdctl.plan.shape import RoleShape

_EXECUTOR = "vllm.v1.executor.multiproc_executor"
_PLUGINS = "vllm.plugins:load_general_plugins"
_INSPECTION = "pdctl_connector.model_inspection:run_in_place"
# vLLM sets it for its children, and torch reads it as it is imported.
_CPU_ENV = {"TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1"}


def plan_spares(
    inputs: Inputs, engines: Sequence[tuple[Instance, RoleShape]], notes: Notes
) -> dict[str, Process]:
    """Each engine's keeper, by the engine's name."""
    if obstacle := spare_obstacle(inputs):
        notes.choose("spare", "none", obstacle)
        return {}
    notes.choose("spare", "one for each engine", "it has imported vLLM, so that a restart takes seconds")
    return {instance.name: _keeper(inputs, instance, shape) for instance, shape in engines}


def _keeper(inputs: Inputs, instance: Instance, shape: RoleShape) -> Process:
    # In the order of a plain start, since some of these modules patch others.
    server = (inputs.engine.server_module, _EXECUTOR, _PLUGINS)
    worker = (*server, *inputs.platform.worker_modules)
    given = {**inputs.site.inherited_env, **instance.env}
    if not inputs.on_cpu:  # a device's runtime may not survive a fork
        # vLLM shares the cores out for loading the weights, but torch reads that as it is imported.
        threads = max(1, len(instance.cpus) // (shape.tensor_parallel * shape.data_parallel))
        core = Process(worker, {"OMP_NUM_THREADS": given.get("OMP_NUM_THREADS", str(threads))})
        if has_workers(inputs, shape):
            core = Process(server, children=[core] * shape.tensor_parallel)
        cores = [core] * shape.data_parallel
        return Process(children=[Process(server, children=_after_coordinator(cores, server))])

    env = dict(_CPU_ENV)
    rank_cpus = list(map(sorted, instance.rank_cpus))  # as vLLM reads them
    imports = () if forks_workers(inputs, instance.env, instance.rank_nodes) else worker
    if rebinds_at_fork(inputs, instance.env):
        env["KMP_AFFINITY"] = "none"  # or Intel's OpenMP binds every fork to the first core
        ranks = [Process(imports, intel_binding(cpus)) for cpus in rank_cpus]
    else:
        ranks = [Process(imports, _gnu_binding(cpus)) for cpus in rank_cpus]
        loaded = given.get("LD_PRELOAD", "")
        if inputs.engine.libgomp and "libgomp" not in loaded:  # else vLLM adds it, too late for a fork
            env["LD_PRELOAD"] = ":".join(filter(None, [loaded, inputs.engine.libgomp]))
    size = len(ranks) // shape.data_parallel
    cores = [Process(children=ranks[rank * size :][:size]) for rank in range(shape.data_parallel)]
    return Process((*worker, _INSPECTION), env, [Process(children=_after_coordinator(cores, ()))])


def _after_coordinator(cores: list[Process], imports: Sequence[str]) -> list[Process]:
    return [Process(imports), *cores] if len(cores) > 1 else cores


def intel_binding(cpus: Sequence[int]) -> dict[str, str]:
    places = f"granularity=fine,explicit,proclist=[{','.join(map(str, cpus))}]"
    return {"KMP_AFFINITY": places, "OMP_NUM_THREADS": str(len(cpus))}


def _gnu_binding(cpus: Sequence[int]) -> dict[str, str]:
    return {"GOMP_CPU_AFFINITY": " ".join(map(str, cpus)), "OMP_NUM_THREADS": str(len(cpus))}
