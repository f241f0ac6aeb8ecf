"""A request with a seed whose prompt takes several steps, in vLLM's V1 model runner for CPUs.

vLLM draws a token after each step, and winds the request's generator back if the prompt has not ended.
A CPU's generator can't be wound back, so the engine would die.
"""

import sys
from functools import cache
from typing import Any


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
