"""How many replicas and ranks to try within each role's share, each choice with its reason."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from pdctl.plan.candidates.connector import allowed_connectors
from pdctl.plan.candidates.cores import Cores, main_domains
from pdctl.plan.candidates.role_devices import Devices
from pdctl.plan.inputs.model_sizes import accelerator_dtype, parallel_sizes, weight_bytes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role
from pdctl.units import GIB, format_size

ASSUMED_DEVICE_BYTES = 24 * GIB  # only to pick a tensor-parallel size where the memory is unknown
_WEIGHT_SHARE = 0.75  # of a device; more would leave a KV cache for only a few requests

Options = Iterator[tuple[dict[Role, RoleShape], str]]


def shapes_on_cores(inputs: Inputs, owned: Mapping[Role, Cores]) -> Options:
    """The best shapes first, then those that need less memory, each with its reason."""
    specs, allowed = inputs.roles, parallel_sizes(inputs)
    runs = {role: main_domains(cores) for role, cores in owned.items()}
    data = {role: spec.data_parallel or 1 for role, spec in specs.items()}
    nodes = {role: max(1, len(runs[role]) // data[role]) for role in runs}  # for each data-parallel rank

    def largest(limit: int) -> int:
        return max(size for size in allowed if size <= max(limit, 1))

    def shapes(open_size: int, *, fill: bool) -> dict[Role, RoleShape]:
        sizes = {}
        for role, spec in specs.items():
            if spec.tensor_parallel:
                sizes[role] = spec.tensor_parallel
            elif spec.replicas and fill:
                sizes[role] = largest(nodes[role] // spec.replicas)
        # NIXL can only move KV between sizes of which one is a multiple of the other.
        if sizes and (_needs_equal_sizes(inputs) or max(sizes.values()) % min(sizes.values())):
            given = [spec.tensor_parallel for spec in specs.values() if spec.tensor_parallel]
            sizes = {role: specs[role].tensor_parallel or min(given or sizes.values()) for role in specs}
        result = {}
        for role, spec in specs.items():
            # An open role follows the other, since the tmpfs connector needs equal sizes.
            fitting = (size for size in sizes.values() if size * data[role] <= len(owned[role]))
            size = sizes.get(role) or next(fitting, open_size)
            result[role] = RoleShape(
                spec.replicas or (max(1, nodes[role] // size) if fill else 1), size, data[role]
            )
        return result

    per_socket = math.gcd(*(n for run in runs.values() for n in Counter(d[0].socket for d in run).values()))
    best = max(size for size in allowed if math.gcd(per_socket, *nodes.values()) % size == 0)
    homes = [{run[0].node for run in own} for own in runs.values()]
    if inputs.prefill_cores and set.intersection(*homes):
        best = 1  # only single ranks can lend each other a node's cores
    if max(nodes.values()) > 1:
        yield shapes(best, fill=True), "a rank or a replica on each NUMA node, as the head count allows"
    else:
        yield shapes(best, fill=True), "within one NUMA node, all threads share one copy of the weights"
    for size in allowed:
        if best < size <= min(nodes.values()):
            yield shapes(size, fill=True), "the model has to be spread over this many NUMA nodes to fit"
    for size in sorted({best, 1}, reverse=True):
        yield shapes(size, fill=False), "memory is too short for an engine on each NUMA node"


def _needs_equal_sizes(inputs: Inputs) -> bool:
    return not any(connector.pairs_unequal_sizes(inputs) for connector in allowed_connectors(inputs))


def shapes_on_devices(inputs: Inputs, owned: Mapping[Role, Devices]) -> Options:
    """The fewest ranks first: replicas scale better than tensor parallelism does."""
    specs, allowed = inputs.roles, parallel_sizes(inputs)
    reason = "the fewest ranks that hold the model with room for KV, and replicas on the other devices"
    memories = [device.memory_bytes for own in owned.values() for device in own]
    if None in memories:
        reason += f", if each has {format_size(ASSUMED_DEVICE_BYTES)}"
    room = _WEIGHT_SHARE * min(memory or ASSUMED_DEVICE_BYTES for memory in memories)
    dtype = inputs.user.dtype or accelerator_dtype(inputs.model)
    data = min(spec.data_parallel or 1 for spec in specs.values())
    sizes = [size for size in allowed if weight_bytes(inputs, dtype, RoleShape(1, size, data)) <= room]
    given = [spec.tensor_parallel for spec in specs.values() if spec.tensor_parallel]
    for wanted in sizes or allowed[-1:]:
        shapes: dict[Role, RoleShape] = {}
        for role, spec in specs.items():
            devices = len(owned[role]) // (spec.data_parallel or 1)
            most = max(1, devices // (spec.replicas or 1))
            # Devices that are listed for a fixed number of replicas are all meant to be used.
            limit = most if spec.devices and spec.replicas else min(most, max([wanted, *given]))
            if "prefill" in shapes and not inputs.platform.transports:  # Mooncake takes no larger decode
                limit = min(limit, shapes["prefill"].tensor_parallel)
            size = spec.tensor_parallel or max(size for size in allowed if size <= limit)
            shapes[role] = RoleShape(spec.replicas or max(1, devices // size), size, spec.data_parallel or 1)
        yield shapes, reason


def shapes_without_host(inputs: Inputs) -> Options:
    shapes = {}
    for role, spec in inputs.roles.items():
        devices = 0 if inputs.on_cpu else len(spec.devices or ()) // (spec.data_parallel or 1)
        size = spec.tensor_parallel or max(1, devices // (spec.replicas or devices or 1))
        shapes[role] = RoleShape(spec.replicas or max(1, devices // size), size, spec.data_parallel or 1)
    yield shapes, "the nodes are not known"
