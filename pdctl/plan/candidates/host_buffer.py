"""Keeping NIXL's host buffer from sending stale KV.

vLLM copies a block from the device to the host buffer once, after the step that allocates it. What a later
step writes into that block never reaches decode, and nothing reports it. So a step must end either where
the prompt ends or where a block ends.
"""

import math
from collections.abc import Mapping
from typing import Any

from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.user_settings import RoleSettings
from pdctl.plan.notes import Notes

_LARGEST_BLOCK = 256  # a multiple of every block size that vLLM picks for plain attention
_DRAFT_ROOM = 256  # vLLM takes the slots of draft tokens out of a step's budget
_BUDGET, _CHUNKED = "max-num-batched-tokens", "enable-chunked-prefill"
# Each lets a step start or end inside a block.
_CUTTING_FLAGS = ("long-prefill-token-threshold", "max-num-scheduled-tokens", "prefix-match-unit")
_DANGER = "NIXL's host buffer sends stale KV if a step ends inside a block"


def guard_host_buffer(
    inputs: Inputs, connector: KvConnector, notes: Notes
) -> tuple[RoleSettings, int | None]:
    """Each role's settings, with the flags that make prefill's steps safe in place of the topology's.

    Where no prompt may be cut, also the longest that a step takes.
    """
    if inputs.on_cpu or not connector.copies_blocks_once:
        return inputs.user.settings, None
    user, model, own = inputs.user, inputs.model, inputs.user.settings["prefill"]
    budget = own.get(_BUDGET) or inputs.platform.prefill_tokens
    # vLLM cuts a prompt before an image that its encoder has no room for, and allocates ahead for drafts.
    cuts_anywhere = model.is_multimodal or model.is_encoder_decoder or user.speculates
    # Nor can we tell what a model of unknown kind needs, or where another scheduler would cut.
    cuts_anywhere = cuts_anywhere or model.assumed or bool(own.get("scheduler-cls"))
    context = user.max_model_len or model.max_positions
    whole_prompt_tokens = None
    flags: dict[str, Any] = dict.fromkeys(_CUTTING_FLAGS)
    if own.get(_CHUNKED) is False:
        flags[_CHUNKED] = False
        how = "takes each prompt whole"
    # A state layer keeps one block for the whole prompt, and rewrites it in every step.
    elif cuts_anywhere or model.has_state_layers or context <= budget:
        whole_prompt_tokens = max(budget, user.max_model_len or 0)
        flags |= {_CHUNKED: False, _BUDGET: whole_prompt_tokens + _DRAFT_ROOM * user.speculates}
        how = "takes each prompt whole"
    else:
        shards = own.get("decode-context-parallel-size") or 1  # these share each block
        multiple = math.lcm(_LARGEST_BLOCK, user.block_size or 1) * shards
        flags |= {_BUDGET: max(1, budget // multiple) * multiple, "max-num-seqs": 1}
        how = f"takes one prompt at a time, in steps of {flags[_BUDGET]:,} tokens"
    if cuts_anywhere:
        flags["max-num-seqs"] = 1
        how += ", one at a time"
    notes.choose("prefill's steps", f"it {how}", _DANGER)
    # vLLM's prefix cache for state layers cuts prompts. The roles' caches must be laid out alike.
    both = {"enable-prefix-caching": False} if model.has_state_layers or model.assumed else {}
    _warn_of_limits(inputs, {**flags, **both}, notes)
    settings = {role: given.without(*both).with_flags(both) for role, given in user.settings.items()}
    settings["prefill"] = settings["prefill"].without(*flags).with_flags(flags)
    return settings, whole_prompt_tokens


def _warn_of_limits(inputs: Inputs, flags: Mapping[str, Any], notes: Notes) -> None:
    own = inputs.user.settings["prefill"]
    for flag, value in flags.items():
        given = own.get(flag)
        if given not in (None, 0) and str(given) != str(value):
            change = "left out" if value is None else f"set to {str(value).lower()}"
            notes.warn(f"prefill's `{flag}` is {change}, since {_DANGER}")
