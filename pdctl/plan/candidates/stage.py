"""Inputs in; Candidates out, the best first."""

from collections.abc import Iterator, Mapping
from itertools import product

from pdctl.errors import BadInputError
from pdctl.plan.candidates.connector import choose_connector
from pdctl.plan.candidates.host_buffer import guard_host_buffer
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.candidates.role_cores import RoleCores, divide_host
from pdctl.plan.candidates.role_devices import Devices, divide_devices
from pdctl.plan.candidates.shapes import Options, shapes_on_cores, shapes_on_devices, shapes_without_host
from pdctl.plan.connectors.base import Shapes
from pdctl.plan.forecast.formats import rank_dtypes
from pdctl.plan.inputs.model_sizes import accelerator_dtype
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes, count
from pdctl.topology.schema import Role


def list_candidates(inputs: Inputs, tmpfs_shortage: str | None = None) -> Iterator[Candidate]:
    """With `tmpfs_shortage`, those that do without the tmpfs, for that reason."""
    common = inputs.notes.copy()
    shares, options = _divide(inputs, common)
    tried = product(_dtypes(inputs, common), options)
    for index, ((dtype, dtype_reason), (shapes, shape_reason)) in enumerate(tried):
        notes = common.copy()
        notes.choose("dtype", dtype, dtype_reason)
        _explain_shapes(inputs, shapes, shape_reason, notes)
        try:
            connector = choose_connector(inputs, shapes, tmpfs_shortage, notes)
        except BadInputError:
            if index:  # only the first is the user's doing
                continue
            raise
        settings, whole_prompt_tokens = guard_host_buffer(inputs, connector, notes)
        yield Candidate(inputs, shares, dtype, shapes, connector, settings, whole_prompt_tokens, notes)


def _divide(inputs: Inputs, notes: Notes) -> tuple[RoleCores | Mapping[Role, Devices] | None, Options]:
    if inputs.host is None:
        return None, shapes_without_host(inputs)
    if inputs.on_cpu:
        cores = divide_host(inputs, inputs.host, notes)
        return cores, shapes_on_cores(inputs, cores.roles)
    devices = divide_devices(inputs, inputs.host, notes)
    return devices, shapes_on_devices(inputs, devices)


def _dtypes(inputs: Inputs, notes: Notes) -> list[tuple[str, str]]:
    if inputs.user.dtype:
        return [(inputs.user.dtype, "set in the topology")]
    if not inputs.on_cpu:
        return [(accelerator_dtype(inputs.model), "vLLM's choice for this checkpoint")]
    if inputs.host:
        return rank_dtypes(inputs)
    notes.assume("the CPUs have native bfloat16; for others, set `dtype: float32` under engine.args")
    return [("bfloat16", "the nodes are not known")]


def _explain_shapes(inputs: Inputs, shapes: Shapes, reason: str, notes: Notes) -> None:
    for role, shape in shapes.items():
        spec = inputs.roles[role]
        given = (spec.replicas or 1, spec.tensor_parallel or 1) == (shape.replicas, shape.tensor_parallel)
        given = given and bool(spec.replicas or spec.tensor_parallel or spec.data_parallel)
        value = f"{count(shape.replicas, 'replica')} of {count(shape.engine_ranks, 'rank')}"
        if shape.data_parallel > 1:
            value += f", {shape.data_parallel} data-parallel by {shape.tensor_parallel} tensor-parallel"
        notes.choose(role, value, "set in the topology" if given else reason)
        if shape.data_parallel > 1 and not (inputs.model.expert_share or inputs.model.assumed):
            notes.warn(
                f"{inputs.model.name} has no experts to share out, so `replicas` would do as much as "
                "`data_parallel`, and each could be restarted alone"
            )
