"""The scheduler class that vLLM loads for a decode, so that its streams keep an even pace.

A prompt that decode computes itself is cut into small steps while streams run. And while prefill has work,
the streams pause between steps, and their cores are lent.
"""

import time
from functools import cache
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc

from .pacing import Pacer
from .transfers import Request

_POLL_SECONDS = 0.01


class StreamsFirstScheduler(Scheduler):
    running: list[Request]
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pacer, self._budget = Pacer(), self.max_num_scheduled_tokens
        self._is_paused, self._prompt_tokens = False, 0
        # A step that is too small for a whole prompt, image or block of states would never take it.
        config = self.scheduler_config
        needs_room = config.disable_chunked_mm_input or self.need_mamba_block_aligned_split
        self._cuts_prompts = config.enable_chunked_prefill and not needs_room
        _pause_between_steps()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        streams = self._streams()
        self.max_num_scheduled_tokens = self._budget
        if self._cuts_prompts and 0 < len(streams) < len(self.requests):
            self.running.sort(key=lambda request: request.request_id not in streams)
            prompts = max(self._pacer.prompt_tokens(), 1 + self.num_spec_tokens)
            self.max_num_scheduled_tokens = min(self._budget, sum(streams.values()) + prompts)
        self._is_paused = False
        self._pacer.begin_step()
        output = super().schedule(*args, **kwargs)
        counts = output.num_scheduled_tokens.items()
        self._prompt_tokens = sum(count for name, count in counts if name not in streams)
        return output

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._pacer.end_step(self._prompt_tokens)
        return super().update_from_output(scheduler_output, *args, **kwargs)

    def _streams(self) -> dict[str, int]:
        """The tokens that each needs in its next step. A preempted one computes a prompt again."""
        return {
            each.request_id: 1 + len(each.spec_token_ids)
            for each in self.running
            if each.num_output_tokens and each.num_tokens - each.num_computed_tokens == 1
        }

    def _pause(self, executor: Any) -> bool:
        """Sleeps a little, unless the next step is due or has more than streams to do."""
        if not (0 < len(self._streams()) == len(self.requests) and (left := self._pacer.pause_left())):
            return False
        if not self._is_paused:
            self._is_paused = True
            executor.collective_rpc("lend_cores")
        time.sleep(min(left, _POLL_SECONDS))
        return True


@cache
def _pause_between_steps() -> None:
    """The engine's loop goes on taking in requests meanwhile, so a new one ends the pause."""
    step = EngineCoreProc._process_engine_step

    def step_when_due(core: Any) -> bool:
        return not core.scheduler._pause(core.model_executor) and step(core)

    EngineCoreProc._process_engine_step = step_when_due
