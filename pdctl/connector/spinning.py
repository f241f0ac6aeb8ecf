"""vLLM's scheduler and worker spin for a second after each message, on cores that may be lent by then."""

import time
from functools import cache
from typing import Any

from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

_SPIN_SECONDS = 0.001
_VLLM_SPIN_SECONDS = 1.0
_RECHECK_MS = 10  # ZeroMQ may drop a wake-up that closely follows another


@cache
def shorten_spin_waits() -> None:
    wait = SpinCondition.wait

    def wait_asleep(condition: Any, timeout_ms: int | None = None) -> None:
        condition.busy_loop_s = _SPIN_SECONDS
        is_recent = time.monotonic() - condition.last_read < _VLLM_SPIN_SECONDS
        wait(condition, _RECHECK_MS if is_recent else timeout_ms)

    SpinCondition.wait = wait_asleep
