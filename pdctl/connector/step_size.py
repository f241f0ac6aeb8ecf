"""The scheduler of a benchmark's unsplit engines: vLLM's own, whose step size changes with no restart."""

import os
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from . import STEP_FILE_VARIABLE


def scheduler(vllm_config: Any, **options: Any) -> Any:
    """vLLM calls this as it would a class. Only then is it known which of its own it would have taken."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    own = kind(vllm_config=vllm_config, **options)
    most, add_request = own.max_num_scheduled_tokens, own.add_request
    file = Path(os.environ[STEP_FILE_VARIABLE])

    # It is read when a request arrives, so a step runs none of our code.
    def add(request: Any) -> None:
        own.max_num_scheduled_tokens = min(most, int(file.read_text() or most))
        add_request(request)

    own.add_request = add
    return own
