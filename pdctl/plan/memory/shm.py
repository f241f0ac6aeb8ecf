"""What vLLM itself needs in /dev/shm, whichever connector it has."""

from pdctl.plan.shape import RoleShape
from pdctl.units import MIB

# vLLM makes a message queue only if its whole size is free, but then touches little of it.
# The largest is a worker's for its replies: ten chunks of 24 MiB, and their flags.
LARGEST_QUEUE_BYTES = 241 * MIB
_TOUCHED_QUEUE_BYTES = 32 * MIB  # by all the queues of one scheduler
_COLLECTIVE_BYTES_PER_THREAD = 4 * MIB


def touched_queue_bytes(on_cpu: bool, shape: RoleShape) -> int:
    """An engine on one device has none: its worker runs inside the scheduler's process."""
    return shape.data_parallel * _TOUCHED_QUEUE_BYTES if on_cpu or shape.tensor_parallel > 1 else 0


def collective_bytes(on_cpu: bool, shape: RoleShape, threads: int) -> int:
    """Filled at start. `threads`: the OpenMP threads of all the engine's ranks."""
    return threads * _COLLECTIVE_BYTES_PER_THREAD if on_cpu and shape.tensor_parallel > 1 else 0
