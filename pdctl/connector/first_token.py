"""Decode answers with the token that prefill has sampled, before it has loaded any KV or run a step.

The token leaves the engine's core as the request's first output, from the thread that receives requests.
vLLM's server thus makes the text, the stop checks and the usage as it does for any token. For the scheduler
and the model the token is the end of the prompt, so their first step gives the second one.
"""

import hashlib
import time
from contextlib import suppress
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreEvent, EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import RequestStatus

from .transfers import HAS_FIRST_TOKEN, Request, has_first_token, has_flag, prompt_digest

# An engine that has work and takes no step may hang, and a token would pass for progress.
STALL_SECONDS = 5.0

# Of vLLM's sampling parameters. These shape a draw, and treat the prompt and the answer alike.
_SHAPING = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "allowed_token_ids"),
    *("stop_token_ids", "ignore_eos"),  # which `min_tokens` forbids
)
# These are worked out anew, or only the server reads them. Any other may carry state, and must be off.
_HARMLESS = (
    *("max_tokens", "min_tokens", "extra_args", "stop", "include_stop_str_in_output", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens", "output_text_buffer_length", "output_kind"),
    *("stream_interval", "skip_clone"),
)


class FirstTokens:
    def __init__(self, config: Any, fingerprint: str) -> None:
        self.stepped_at = time.monotonic()
        self._model, self._fingerprint = config.model_config, fingerprint
        defaults = SamplingParams()
        names = (name for name in defaults.__struct_fields__ if not name.startswith("_"))
        self._off = {name: getattr(defaults, name) for name in names if name not in _SHAPING + _HARMLESS}

    def offer(self, request: Request) -> dict[str, Any]:
        """What prefill adds to the handle of a finished request."""
        if has_flag(request, "offer_first_token") and (draw := self._describe_draw(request)):
            return {"first_token": request.output_token_ids[0], "first_draw": draw}
        return {}

    def watch_arrivals(self) -> None:
        """A connector's own hooks all wait for the running step."""

        def preprocess(core: Any, message: Any) -> tuple[Request, int]:
            request, wave = EngineCore.preprocess_add_request(core, message)
            if not core.scheduler.requests and core.input_queue.empty():  # an idle engine owes no step
                self.stepped_at = time.monotonic()
            if time.monotonic() - self.stepped_at < STALL_SECONDS and self._accepts(request):
                outputs = EngineCoreOutputs(outputs=[self._take(request, core.scheduler)])
                core._attach_weight_version({request.client_index: outputs})
                core.output_queue.put_nowait((request.client_index, outputs))
            return request, wave

        EngineCoreProc.preprocess_add_request = preprocess

    def _accepts(self, request: Request) -> bool:
        """Which token it is must not matter: drawing again after some would make those rarer."""
        if not has_flag(request, "first_draw") or request.abort_immediately or request.max_tokens == 1:
            return False
        token, draw = map(request.kv_transfer_params.get, ("first_token", "first_draw"))
        is_token = type(token) is int and 0 <= token < self._model.get_vocab_size()
        return is_token and draw == self._describe_draw(request)

    def _describe_draw(self, request: Request) -> str:
        """Equal where two engines would draw the token alike. Empty if the rest can't follow from it."""
        params = request.sampling_params
        # An adapter's stamp is not known yet when a request arrives.
        is_unusual = request.lora_request or request.mm_features or request.prompt_embeds is not None
        if is_unusual or self._model.logits_processors:
            return ""
        for name, default in self._off.items():
            value = getattr(params, name)
            is_plain = isinstance(value, int | float | list)  # comparing an array would raise
            is_off = value is None or value is False or (is_plain and value in (default, []))
            if not is_off and not (name == "seed" and params.temperature == 0):  # greedy draws nothing
                return ""
        shape = [getattr(params, name) for name in _SHAPING]
        facts = (self._fingerprint, prompt_digest(request), shape, params.min_tokens > 0)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _take(self, request: Request, scheduler: Any) -> Any:
        """Moves the token into the prompt, and returns the output that reports it."""
        params, token = request.sampling_params, request.kv_transfer_params["first_token"]
        stages = (EngineCoreEventType.QUEUED, EngineCoreEventType.SCHEDULED)
        first = EngineCoreOutput(
            request.request_id,
            [token],
            events=[EngineCoreEvent.new_event(stage) for stage in stages],
            prefill_stats=_expected_sources(request, scheduler),
        )
        request.append_output_token_ids(token)
        if check_stop(request, self._model.max_model_len):
            first.finish_reason, first.stop_reason = request.get_finished_reason(), request.stop_reason
            request.status, request.abort_immediately = RequestStatus.WAITING, True  # which ends the lease
        request.prompt_token_ids.append(request._output_token_ids.pop())
        request.num_prompt_tokens += 1
        request.max_tokens = params.max_tokens = request.max_tokens - 1
        params.min_tokens = max(params.min_tokens - 1, 0)
        setattr(request, HAS_FIRST_TOKEN, True)
        return first


def forget_queueing(request: Request) -> None:
    """The first output has reported it. A later time would make vLLM's time in the queue negative."""
    if has_first_token(request):
        request.events = [event for event in request.events if event.type != EngineCoreEventType.QUEUED]


def _expected_sources(request: Request, scheduler: Any) -> Any:
    """vLLM counts a prompt's cached and loaded tokens only from its first output."""
    stats, leased, cached = request.take_prefill_stats(), request.num_prompt_tokens - 1, 0
    with suppress(RuntimeError, StopIteration):  # the scheduler's thread has changed the cache meanwhile
        cache = scheduler.kv_cache_manager.coordinator
        cached = cache.find_longest_cache_hit(request.block_hashes, leased)[1]
    stats.set(request.num_prompt_tokens, cached, leased - cached)
    return stats
