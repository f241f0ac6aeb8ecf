"""How much memory one rank of a role needs, worked out from the model's config and the role's flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pdctl.engine.model import Attention, State
from pdctl.plan.command.model_defaults import caches_prefixes
from pdctl.plan.command.scheduling import DECODE_SEQUENCES, tokens_in_flight
from pdctl.plan.command.user_settings import DTYPE_BYTES, token_count
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.cache import CacheLayout, Pages, States, lay_out
from pdctl.plan.memory.sizes import Footprint, RoleShape, block_size, longest_context, weight_bytes
from pdctl.plan.notes import Notes
from pdctl.plan.placement.layout import Placement
from pdctl.plan.speculation import Speculation, read_speculation
from pdctl.topology.schema import Role

_LIVE_ACTIVATIONS = 12  # hidden-sized vectors for each token of a step, most of them in the MLP
_LIVE_EXPERT_ACTIVATIONS = 3
_LOGIT_BYTES = 8  # a logit and a probability, in float32
_FEWEST_REQUESTS, _USUAL_REQUESTS, _MOST_REQUESTS = 6, 16, 64
_LATENT_STATE_BLOCK = 128  # vLLM's least for a model with both


def footprints(
    inputs: PlanInputs,
    dtype: str,
    shapes: Mapping[Role, RoleShape],
    connector: KvConnector,
    placements: Sequence[Placement],
    notes: Notes,
) -> dict[Role, Footprint]:
    """There are no `placements` where the host is not known."""
    needs = {}
    for role, shape in shapes.items():
        own = [placement for placement in placements if placement.role == role]
        cores = min((placement.threads for placement in own), default=None)
        cards = [rank.device.memory_bytes for placement in own for rank in placement.ranks if rank.device]
        step = tokens_in_flight(inputs, role, connector, shape.tensor_parallel, cores, cards)
        speculation = read_speculation(inputs.user.args[role], inputs.model)
        cache = _cache(inputs, role, dtype, shape.tensor_parallel, connector, speculation, step)
        alone = _footprint(inputs, role, dtype, shape.tensor_parallel, cache, cores)
        needs[role] = _with_speculation(inputs, role, alone, speculation, DTYPE_BYTES[dtype], shape, notes)
    return needs


def _with_speculation(
    inputs: PlanInputs,
    role: Role,
    needs: Footprint,
    speculation: Speculation,
    width: int,
    shape: RoleShape,
    notes: Notes,
) -> Footprint:
    headroom, draft = dict(needs.headroom), speculation.draft
    weights = draft.weight_bytes(width) // shape.tensor_parallel if draft else 0
    if speculation.tokens:
        sequences = token_count(inputs.user.args[role], "max-num-seqs") or DECODE_SEQUENCES
        rows = sequences * speculation.tokens
        headroom["checking draft tokens"] = rows * inputs.model.vocab_size * _LOGIT_BYTES
    if draft and draft.assumed:
        headroom["the draft model"], weights = weights, 0
        notes.assume(
            f"the config of the draft model {draft.name} could not be read, so its size is a guess "
            f"({draft.parameters / 1e9:.2g} billion parameters)"
        )
    return replace(needs, weights=needs.weights + weights, headroom=headroom)


def _footprint(
    inputs: PlanInputs, role: Role, dtype: str, ranks: int, cache: CacheLayout, cores: int | None
) -> Footprint:
    model, width, args = inputs.model, DTYPE_BYTES[dtype], inputs.user.args[role]
    hidden = model.hidden_size or model.attention_heads * model.head_size
    step = max(inputs.platform.prefill_tokens, inputs.whole_prompt_tokens or 0)
    token_bytes = hidden * width * _LIVE_ACTIVATIONS
    headroom = {
        "the experts' activations": step * model.expert_width * width * _LIVE_EXPERT_ACTIVATIONS // ranks,
        "a step's images": 0 if args.get("language-model-only") else _encoder_peak(inputs, step, width),
    }
    if inputs.has_basic_latent_kernel:
        headroom["a whole prompt in one step"] = max(0, longest_context(inputs) - step) * token_bytes
    # Past one stream for each core, decode on a CPU gains little from more.
    requests = min(max(cores or _USUAL_REQUESTS, _FEWEST_REQUESTS), _MOST_REQUESTS)
    return Footprint(
        weights=weight_bytes(inputs, dtype, ranks),
        activations=step * token_bytes,
        headroom={purpose: size for purpose, size in headroom.items() if size},
        cache=cache,
        requests=min(requests, token_count(args, "max-num-seqs") or requests),
    )


def _encoder_peak(inputs: PlanInputs, step: int, width: int) -> int:
    """vLLM would measure it, but not once it is given a cache's size."""
    peaks = (
        max(step, encoder.largest_item_tokens) * encoder.patches_per_token * encoder.hidden_size
        for encoder in inputs.model.encoders
    )
    return max(peaks, default=0) * width * _LIVE_ACTIVATIONS


def _cache(
    inputs: PlanInputs,
    role: Role,
    dtype: str,
    ranks: int,
    connector: KvConnector,
    speculation: Speculation,
    step: int,
) -> CacheLayout:
    model, user = inputs.model, inputs.user
    width = 1 if str(user.common("kv-cache-dtype")).startswith(("fp8", "int8")) else DTYPE_BYTES[dtype]
    keeps_all = any(map(user.anywhere, ("disable-sliding-window", "disable-hybrid-kv-cache-manager")))
    keeps_all = keeps_all or not connector.keeps_windows(inputs)

    def pages(kind: Attention) -> Pages:
        return Pages(kind.layers, kind.token_bytes(width, ranks), None if keeps_all else kind.window)

    states, tokens = None, block_size(inputs)
    if state := model.state:
        # With a prefix cache, the state before the running one; in Mamba2, also one from mid-step.
        saved = (1 + (state.kind == "Mamba2")) * caches_prefixes(inputs, role)
        size = _state_bytes(inputs, user.args[role], state, dtype, ranks, speculation.tokens)
        states = States(state.layers, size, 1 + saved + speculation.tokens)
        tokens = max(tokens, _LATENT_STATE_BLOCK) if model.latent_size else tokens
    return lay_out([*map(pages, (*model.attention_layers, *speculation.attention))], states, tokens, step)


def _state_bytes(
    inputs: PlanInputs, args: Mapping[str, Any], state: State, dtype: str, ranks: int, draft_tokens: int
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
