"""How much memory one rank of a role needs, worked out from the model's config and the role's flags."""

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.model import Attention, State
from pdctl.engine.settings import EngineSettings
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.inputs.model_sizes import weight_bytes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.speculation import Speculation, read_speculation
from pdctl.plan.memory.cache import CacheLayout, Pages, States, lay_out
from pdctl.plan.memory.result import Footprint
from pdctl.plan.memory.steps import DECODE_SEQUENCES, tokens_in_flight
from pdctl.plan.notes import Notes
from pdctl.plan.placement.result import Placed
from pdctl.plan.platforms.cpu import CPU_BLOCK_SIZE
from pdctl.topology.schema import Role
from pdctl.units import MIB

_LIVE_ACTIVATIONS = 12  # hidden-sized vectors for each token of a step, most of them in the MLP
_LIVE_EXPERT_ACTIVATIONS = 3
_LOGIT_BYTES = 8  # a logit and a probability, in float32
_FEWEST_REQUESTS, _USUAL_REQUESTS, _MOST_REQUESTS = 6, 16, 64
_LATENT_STATE_BLOCK = 128  # vLLM's least for a model with both
_VLLM_BLOCK_SIZE = 16
_WRITER_BYTES, _DISK_BUFFERS = 32 * MIB, 6  # the disk cache's process, and the blocks on their way in or out


def footprint(placed: Placed, role: Role, notes: Notes) -> Footprint:
    candidate = placed.candidate
    inputs, args, ranks = candidate.inputs, candidate.settings[role], candidate.shapes[role].tensor_parallel
    model, width = inputs.model, DTYPE_BYTES[candidate.dtype]
    speculation = read_speculation(args, model)
    step = max(inputs.platform.prefill_tokens, candidate.whole_prompt_tokens or 0)
    token_bytes = (model.hidden_size or model.attention_heads * model.head_size) * width * _LIVE_ACTIVATIONS
    weights, sequences = (
        weight_bytes(inputs, candidate.dtype, candidate.shapes[role]),
        args.get("max-num-seqs"),
    )
    headroom = {
        # With data parallelism, a rank's part of the experts sees that many more tokens.
        "the experts' activations": step * model.expert_width * width * _LIVE_EXPERT_ACTIVATIONS // ranks,
        "a step's images": 0 if args.get("language-model-only") else _encoder_peak(inputs, step, width),
    }
    if inputs.has_basic_latent_kernel:
        headroom["a whole prompt in one step"] = max(0, candidate.longest_context - step) * token_bytes
    rows = (sequences or DECODE_SEQUENCES) * speculation.tokens
    headroom["checking draft tokens"] = rows * model.vocab_size * _LOGIT_BYTES
    if (draft := speculation.draft) and draft.assumed:
        headroom["the draft model"] = draft.weight_bytes(width) // ranks
        notes.assume(
            f"the config of the draft model {draft.name} could not be read, so its size is a guess "
            f"({draft.parameters / 1e9:.2g} billion parameters)"
        )
    elif draft:
        weights += draft.weight_bytes(width) // ranks
    cache = _cache(candidate, role, speculation, tokens_in_flight(placed, role))
    if inputs.topology.cache.disk and not candidate.connector.disk_obstacle(inputs, candidate.shapes):
        headroom["the disk cache's writer and buffers"] = _WRITER_BYTES + _DISK_BUFFERS * cache.block_bytes
    # Past one stream for each core, decode on a CPU gains little from more.
    requests = min(max(placed.cores(role) or _USUAL_REQUESTS, _FEWEST_REQUESTS), _MOST_REQUESTS)
    return Footprint(
        weights=weights,
        activations=step * token_bytes,
        headroom={purpose: size for purpose, size in headroom.items() if size},
        cache=cache,
        requests=min(requests, sequences or requests),
    )


def _encoder_peak(inputs: Inputs, step: int, width: int) -> int:
    """vLLM would measure it, but not once it is given a cache's size."""
    peaks = (
        max(step, encoder.largest_item_tokens) * encoder.patches_per_token * encoder.hidden_size
        for encoder in inputs.model.encoders
    )
    return max(peaks, default=0) * width * _LIVE_ACTIVATIONS


def _block_size(inputs: Inputs) -> int:
    """Before any state layer raises it."""
    if inputs.has_basic_latent_kernel:  # it takes no other
        return _VLLM_BLOCK_SIZE
    if inputs.on_cpu:
        return inputs.user.block_size or CPU_BLOCK_SIZE
    return inputs.user.block_size or inputs.platform.block_size(inputs.model) or _VLLM_BLOCK_SIZE


def _cache(candidate: Candidate, role: Role, speculation: Speculation, step: int) -> CacheLayout:
    inputs, args, ranks = candidate.inputs, candidate.settings[role], candidate.shapes[role].tensor_parallel
    model, user, dtype = inputs.model, inputs.user, candidate.dtype
    width = 1 if str(user.common("kv-cache-dtype")).startswith(("fp8", "int8")) else DTYPE_BYTES[dtype]
    keeps_all = any(map(user.anywhere, ("disable-sliding-window", "disable-hybrid-kv-cache-manager")))
    keeps_all = keeps_all or not candidate.connector.keeps_windows(inputs)

    def pages(kind: Attention) -> Pages:
        return Pages(kind.layers, kind.token_bytes(width, ranks), None if keeps_all else kind.window)

    states, tokens = None, _block_size(inputs)
    if state := model.state:
        caches_prefixes = args.get("enable-prefix-caching")
        if caches_prefixes is None or candidate.prefix_cache_fault:
            caches_prefixes = model.attention_layers and not candidate.prefix_cache_fault
        # With a prefix cache, the state before the running one; in Mamba2, also one from mid-step.
        saved = (1 + (state.kind == "Mamba2")) * bool(caches_prefixes)
        size = _state_bytes(inputs, args, state, dtype, ranks, speculation.tokens)
        states = States(state.layers, size, 1 + saved + speculation.tokens)
        tokens = max(tokens, _LATENT_STATE_BLOCK) if model.latent_size else tokens
    return lay_out([*map(pages, (*model.attention_layers, *speculation.attention))], states, tokens, step)


def _state_bytes(
    inputs: Inputs, args: EngineSettings, state: State, dtype: str, ranks: int, draft_tokens: int
) -> int:
    conv_width = DTYPE_BYTES.get(str(args.get("mamba-cache-dtype")), DTYPE_BYTES[dtype])
    given = DTYPE_BYTES.get(str(args.get("mamba-ssm-cache-dtype")))
    recurrent_width = given or DTYPE_BYTES.get(str(state.recurrent_dtype))
    may_be_narrow = recurrent_width and state.kind == "gated delta net"
    # vLLM's kernels for AVX-512 widen it. An unknown CPU may have them.
    if inputs.on_cpu and not may_be_narrow and ("avx512_bf16" in inputs.cpu_flags or not inputs.cpu_flags):
        recurrent_width = DTYPE_BYTES["float32"]
    groups = ranks if state.groups % ranks else state.groups
    conv = (state.conv_width + groups * state.group_width) * (state.conv_rows + draft_tokens)
    return max(1, (conv * conv_width + state.recurrent_size * (recurrent_width or conv_width)) // ranks)
