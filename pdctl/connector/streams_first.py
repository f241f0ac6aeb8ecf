"""The scheduler class that vLLM loads for a decode, so that its streams keep an even pace.

A prompt that decode computes itself is cut into small steps while streams run. While prefill has work, the
streams pause between steps, and their cores are lent. And a load of KV starts in a step without them.
"""

import time
from collections.abc import Container
from functools import cache
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc

from .pacing import Pacer
from .transfers import Request, has_flag

_POLL_SECONDS = 0.01
_HANDED_OVER_TOKENS = 2  # that a request computes after its load: the prompt's last, and prefill's first


class StreamsFirstScheduler(Scheduler):
    running: list[Request]
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pacer, self._budget = Pacer(), self.max_num_scheduled_tokens
        self._is_paused, self._prompt_tokens = False, 0
        self._has_held_streams = False
        # A step that is too small for a whole prompt, image or block of states would never take it.
        steps = self.scheduler_config
        needs_room = steps.disable_chunked_mm_input or self.need_mamba_block_aligned_split
        self._cuts_prompts = steps.enable_chunked_prefill and not needs_room
        _pause_between_steps()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        streams, held = self._streams(), []
        self._pacer.begin_step()
        self.max_num_scheduled_tokens = self._budget
        if 0 < len(streams) < len(self.requests):
            if self._waits_for_loads(streams):
                held, self.running = self.running, []
            if self._cuts_prompts:
                self.running.sort(key=lambda request: request.request_id not in streams)
                self.max_num_scheduled_tokens = min(self._budget, sum(streams.values()) + self._room())
        output = super().schedule(*args, **kwargs)
        self.running[:0] = held
        self._has_held_streams = bool(held)
        self._is_paused &= bool(held)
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

    def _room(self) -> int:
        """The tokens that other requests may have in this step."""
        least = max(1, len(self.finished_recving_kv_req_ids)) * (_HANDED_OVER_TOKENS + self.num_spec_tokens)
        return max(least, self._pacer.prompt_tokens(after_pause=self._is_paused))

    def _waits_for_loads(self, streams: Container[str]) -> bool:
        """Whether this step only loads KV. It is brief, and saves the new requests a whole step's wait."""
        others = [each for name, each in self.requests.items() if name not in streams]
        # vLLM would not count the streams against max-num-seqs or max-loras, if a load could not start.
        has_room = len(self.requests) <= self.max_num_running_reqs and not self.lora_config
        steps_alone = self.parallel_config.data_parallel_size == 1
        are_new = all(has_flag(each, "do_remote_prefill") for each in others)
        return are_new and has_room and steps_alone and not self._has_held_streams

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
