"""The scheduler class that vLLM loads for a prefill, so that a short prompt need not wait out a long one.

vLLM serves running prompts before waiting ones, whatever their priority. So this sorts both, and hides
from one step the running prompts that rank below a waiting one. They keep their blocks meanwhile.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from .ordering import PromptOrder
from .transfers import Request

# A step that serves no prompt may have started a load. After two, the waiting one is taken to be stuck.
_MOST_EMPTY_STEPS = 2


class ShortestFirstScheduler(Scheduler):
    running: list[Request]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._order = PromptOrder()
        self._held_tokens: dict[str, int | None] = {}  # by request, what the host's caches had when it came
        self._empty_steps = 0

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        remaining = self._remaining()
        ranks = {name: rank for rank, name in enumerate(self._order.order(remaining))}

        def rank(request: Request) -> int:
            return ranks.get(request.request_id, -1)  # a stream's one token goes ahead of every prompt

        waiting = sorted(self.waiting, key=rank)
        self.waiting.remove_requests(waiting)
        for request in waiting:
            self.waiting.add_request(request)
        self.running.sort(key=rank)

        running = {request.request_id for request in self.running}
        best_waiting = min((rank for name, rank in ranks.items() if name not in running), default=len(ranks))
        # vLLM would not count hidden prompts against max-num-seqs or max-loras.
        has_room = len(self.requests) <= self.max_num_running_reqs
        adapters = {each.lora_request.lora_int_id for each in self.requests.values() if each.lora_request}
        has_room &= not adapters or len(adapters) <= self.lora_config.max_loras
        may_yield = has_room and self._empty_steps < _MOST_EMPTY_STEPS
        yielding = [request for request in self.running if may_yield and rank(request) > best_waiting]
        del self.running[len(self.running) - len(yielding) :]
        output = super().schedule(*args, **kwargs)
        self.running += yielding

        served = {name: count for name, count in output.num_scheduled_tokens.items() if name in ranks}
        self._empty_steps = self._empty_steps + 1 if yielding and not served else 0
        self._order.record(served)
        return output

    def _remaining(self) -> dict[str, int]:
        prompts = {
            name: request
            for name, request in self.requests.items()
            if not request.is_finished() and not request.num_output_tokens
        }
        self._held_tokens = {
            name: self._held_tokens[name]
            if self._held_tokens.get(name) is not None
            else self.connector.held_tokens(request)
            for name, request in prompts.items()
        }
        return {
            name: request.num_tokens - (request.num_computed_tokens or self._held_tokens[name] or 0)
            for name, request in prompts.items()
        }
