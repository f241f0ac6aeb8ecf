"""How many tokens and sequences an engine takes in one step, and in which order prefill takes prompts."""

import math

from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import has_known_insides
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import count
from pdctl.plan.placement.result import Placed
from pdctl.plan.platforms.base import Default
from pdctl.topology.schema import Role
from pdctl.units import GIB

DECODE_SEQUENCES = 256
_BUDGET = "max-num-batched-tokens"
_TOKENS_PER_CORE = 64
_SMALLEST_STEP = 512
_SMALLEST_ORDERED_STEP = 256  # with shortest first, a step is all that a short prompt waits for
_VLLM_STEP = 2048  # vLLM's default; on CPUs, for each rank
_VLLM_STEPS_BY_CARD = {160 * GIB: 16384, 70 * GIB: 8192, 0: _VLLM_STEP}  # by the least memory


def scheduler_defaults(placed: Placed, role: Role, context: int) -> list[Default]:
    """None where the topology's own flags would clash with them."""
    args = placed.candidate.settings[role]
    if role == "prefill" and args.get("enable-chunked-prefill") is not False:
        return _prefill_defaults(placed.candidate, context, placed.cores(role))
    return _decode_defaults(placed.candidate) if role == "decode" else []


def _decode_defaults(candidate: Candidate) -> list[Default]:
    args, defaults = candidate.settings["decode"], []
    if (args.get(_BUDGET) or DECODE_SEQUENCES) >= DECODE_SEQUENCES:
        reason = "decode reads the weights once for all its streams"
        defaults.append(Default("max-num-seqs", DECODE_SEQUENCES, reason))
    if (scheduler := candidate.connector.decode_scheduler) and _may_replace_scheduler(candidate.inputs, args):
        reason = "decode cuts a prompt into small steps while its streams run"
        defaults.append(Default("scheduler-cls", scheduler, reason))
    return defaults


def _may_replace_scheduler(inputs: Inputs, args: EngineSettings) -> bool:
    """pdctl's classes extend vLLM's synchronous scheduler, which is not public. Devices run another."""
    is_chosen = args.get("scheduler-cls") or args.get("async-scheduling")
    return inputs.on_cpu and has_known_insides(inputs.engine.version) and not is_chosen


def _prefill_defaults(candidate: Candidate, context: int, cores: int | None) -> list[Default]:
    inputs, connector, args = candidate.inputs, candidate.connector, candidate.settings["prefill"]
    has_own_order = args.get("scheduler-cls") or args.get("scheduling-policy")
    if connector.prefill_scheduler and _may_replace_scheduler(inputs, args) and not has_own_order:
        reason = "a short prompt overtakes a long one after one step at most"
        order = Default("scheduler-cls", connector.prefill_scheduler, reason)
        return [*_step(candidate, cores, (_SMALLEST_ORDERED_STEP, _SMALLEST_STEP)), order]
    step = _step(candidate, cores, (_SMALLEST_STEP,))
    if has_own_order or not (step and connector.handles_chunked_prefill):
        return step
    return [*step, *_long_prompt_share(candidate, step[0].value, context)]


def _step(candidate: Candidate, cores: int | None, floors: tuple[int, ...]) -> list[Default]:
    """The smallest useful step that has a token for each of max-num-seqs, as vLLM demands."""
    steps, largest = [], candidate.inputs.platform.prefill_tokens
    if cores and candidate.inputs.on_cpu and not _needs_room(candidate):
        sizes = (max(floor, 1 << round(math.log2(_TOKENS_PER_CORE * cores))) for floor in floors)
        reason = f"sized for {count(cores, 'core')}, since a new prompt waits for the running step"
        steps = [Default(_BUDGET, tokens, reason) for tokens in sizes if tokens < largest]
    steps.append(Default(_BUDGET, largest, "prefill has no streams to stall: it takes large steps"))
    sequences = candidate.settings["prefill"].get("max-num-seqs") or 0
    return [step for step in steps if step.value >= sequences][:1]


def _long_prompt_share(candidate: Candidate, usual_budget: int, context: int) -> list[Default]:
    """vLLM serves running prompts first, so without a limit a long one fills every step until it ends."""
    inputs, args = candidate.inputs, candidate.settings["prefill"]
    budget = args.get(_BUDGET) or usual_budget
    if has_known_insides(inputs.engine.version):  # it lifts the limit for a lone prompt
        tokens = budget // 2
    elif budget >= usual_budget:  # a lone prompt may take a third more steps, which is cheap for large ones
        tokens = budget * 3 // 4
    else:
        return []
    # vLLM refuses a limit above the context.
    fits_context = 0 < tokens < context and not candidate.leaves_length_to_vllm
    if not fits_context or _needs_room(candidate) or args.get("max-num-seqs") == 1:
        return []
    reason = f"a long prompt leaves {budget - tokens:,} tokens of each step to short ones"
    return [Default("long-prefill-token-threshold", tokens, reason)]


def _needs_room(candidate: Candidate) -> bool:
    """Whether a step must hold a whole prompt, image, state block or draft."""
    inputs, model, args = candidate.inputs, candidate.inputs.model, candidate.settings["prefill"]
    return bool(
        model.has_state_layers
        or model.is_multimodal
        or not _chunks_prompts(inputs, args)
        or args.get("speculative-config")
        or args.get("disable-chunked-mm-input")
        or args.get("max-num-scheduled-tokens")
    )


def _chunks_prompts(inputs: Inputs, args: EngineSettings) -> bool:
    """vLLM turns chunked prefill off for an encoder-decoder, and for latent attention on most CPUs."""
    is_forced_off = inputs.model.is_encoder_decoder or (inputs.on_cpu and inputs.model.latent_size)
    return args.get("enable-chunked-prefill") is not False and not is_forced_off


def tokens_in_flight(placed: Placed, role: Role) -> int:
    """The most tokens that one scheduler has computed at once."""
    inputs, ranks = placed.candidate.inputs, placed.candidate.shapes[role].tensor_parallel
    ours = EngineSettings({each.name: each.value for each in scheduler_defaults(placed, role, 0)})
    args = placed.candidate.settings[role].over(ours)
    card_bytes = [rank.device.memory_bytes for each in placed.of(role) for rank in each.ranks if rank.device]
    if inputs.on_cpu:
        usual, steps = _VLLM_STEP * ranks, 1
    else:
        largest = max((size or math.inf for size in card_bytes), default=math.inf)
        usual = next(tokens for least, tokens in _VLLM_STEPS_BY_CARD.items() if largest >= least)
        steps = 1 if args.get("async-scheduling") is False else 2
    if not _chunks_prompts(inputs, args):
        usual = max(inputs.model.max_positions, inputs.user.max_model_len or 0)
    usual *= 2 if args.get("performance-mode") == "throughput" else 1
    return steps * (args.get(_BUDGET) or usual)


def step_tokens(inputs: Inputs, args: EngineSettings) -> int | None:
    """The most tokens of a prompt that one step takes. None if prompts stay whole, or vLLM decides.

    long-prefill-token-threshold does not count, since vLLM may lift it for a lone prompt.
    """
    limits = [args.get(_BUDGET), args.get("max-num-scheduled-tokens")]
    return min(filter(None, limits), default=None) if _chunks_prompts(inputs, args) else None
