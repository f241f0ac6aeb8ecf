"""A vLLM plugin for a seeded request whose prompt takes several steps, in the V1 model runner for CPUs.

vLLM draws a token after each step, and winds the request's generator back if the prompt has not ended.
A CPU's generator can't be wound back, so the engine would die.
"""

import sys
from functools import cache
from typing import Any

from vllm.platforms import current_platform


def register() -> None:
    """Only a worker imports the runner, and it does so after its plugins."""
    if not current_platform.is_cpu():
        return
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    def init_device_and_mend(worker: Any) -> None:
        init_device(worker)
        keep_seeds_from_unfinished_prompts()

    WorkerWrapperBase.init_device = init_device_and_mend


@cache
def keep_seeds_from_unfinished_prompts() -> None:
    if not (module := sys.modules.get("vllm.v1.worker.cpu_model_runner")):  # another runner is in use
        return
    sample_tokens = module.CPUModelRunner.sample_tokens

    def sample_without_them(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators  # by row. The sampler has the same dict.
        kept = {row: generators.pop(row) for row in [*generators] if runner.discard_request_mask.np[row]}
        try:
            return sample_tokens(runner, *args, **kwargs)
        finally:
            generators.update(kept)

    module.CPUModelRunner.sample_tokens = sample_without_them
