"""How many tokens and sequences an engine takes in one step."""

import math
from collections.abc import Mapping
from typing import Any

from pdctl.plan.command.user_settings import token_count
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import count
from pdctl.plan.platforms.base import Default
from pdctl.topology.schema import Role

DECODE_SEQUENCES = 256
_TOKENS_PER_CORE = 64
_SMALLEST_STEP = 512
_STEP_LIMITS = ("max-num-batched-tokens", "max-num-scheduled-tokens", "long-prefill-token-threshold")


def scheduler_defaults(inputs: PlanInputs, role: Role, cores: int | None) -> list[Default]:
    """None where the topology's own flags would clash with them. An engine computes on `cores`."""
    args = inputs.user.args[role]
    budget, sequences = token_count(args, "max-num-batched-tokens"), token_count(args, "max-num-seqs")
    if role == "prefill" and args.get("enable-chunked-prefill") is not False:
        steps = (*_step_for_cores(inputs, cores), _large_step(inputs))
        return [step for step in steps if step.value >= (sequences or 0)][:1]
    if role == "decode" and (budget or DECODE_SEQUENCES) >= DECODE_SEQUENCES:
        return [
            Default("max-num-seqs", DECODE_SEQUENCES, "decode reads the weights once for all its streams")
        ]
    return []


def _large_step(inputs: PlanInputs) -> Default:
    reason = "prefill has no streams to stall: it takes large steps"
    return Default("max-num-batched-tokens", inputs.platform.prefill_tokens, reason)


def _step_for_cores(inputs: PlanInputs, cores: int | None) -> list[Default]:
    """A smaller step for few cores, unless a step must hold a whole image, state block or draft."""
    model, args = inputs.model, inputs.user.args["prefill"]
    needs_room = (
        model.has_state_layers
        or model.is_multimodal
        or not _chunks_prompts(inputs, args)
        or inputs.user.speculates
        or args.get("disable-chunked-mm-input")
        or args.get("max-num-scheduled-tokens")
    )
    if not cores or needs_room:
        return []
    tokens = max(_SMALLEST_STEP, 1 << round(math.log2(_TOKENS_PER_CORE * cores)))
    reason = f"sized for {count(cores, 'core')}, since vLLM ends a step that takes too long"
    return [Default("max-num-batched-tokens", tokens, reason)] * (tokens < inputs.platform.prefill_tokens)


def _chunks_prompts(inputs: PlanInputs, args: Mapping[str, Any]) -> bool:
    """vLLM turns chunked prefill off for an encoder-decoder, and for latent attention on most CPUs."""
    is_forced_off = inputs.model.is_encoder_decoder or (inputs.on_cpu and inputs.model.latent_size)
    return args.get("enable-chunked-prefill") is not False and not is_forced_off


def step_tokens(inputs: PlanInputs, args: Mapping[str, Any]) -> int | None:
    """The most tokens of a prompt that one step takes. None if prompts stay whole, or vLLM decides.

    vLLM holds to long-prefill-token-threshold only while it has more than one request.
    """
    limits = [token_count(args, flag) for flag in _STEP_LIMITS if str(args.get(flag)) != "0"]
    return min(filter(None, limits), default=None) if _chunks_prompts(inputs, args) else None
