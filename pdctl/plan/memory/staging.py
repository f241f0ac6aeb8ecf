"""The size of the file in which a prefill rank leaves finished prompts for decode."""

import math
from collections.abc import Sequence

from pdctl.plan.advice import Advice, AdvisedError, set_flag
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.cache import CacheLayout
from pdctl.plan.memory.result import KV_STEP, REQUEST_TOKENS
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Topology
from pdctl.units import MIB, format_size

_PROMPTS_IN_FLIGHT = 8  # each stays only until decode has copied it


def least_staging(inputs: Inputs, cache: CacheLayout, shortest: int) -> int:
    """Room for one prompt, of the shortest context that the plan may settle for."""
    given, needed = inputs.topology.transfer.tmpfs.staging, cache.bytes_for(shortest, at_rest=True)
    if not given:
        return needed
    wanted = inputs.user.max_model_len or min(shortest, cache.block_size)
    if (held := cache.longest_in(given, wanted, at_rest=True)) < wanted:
        raise AdvisedError(
            f"transfer.tmpfs.staging of {format_size(given)} holds {held:,} tokens, "
            f"and a prompt may have {wanted:,}",
            _set_staging(math.ceil(needed / MIB)),
            *([set_flag("max-model-len", held)] if held else []),
        )
    return given


def wanted_staging(cache: CacheLayout, context: int) -> int:
    usual = cache.bytes_for(min(context, REQUEST_TOKENS), _PROMPTS_IN_FLIGHT, at_rest=True)
    return math.ceil(max(usual, cache.bytes_for(context, at_rest=True)) / KV_STEP) * KV_STEP


def size_staging(
    inputs: Inputs, cache: CacheLayout, context: int, limits: Sequence[tuple[int, str]], notes: Notes
) -> int:
    """`limits`: the largest size that each budget allows, and its name."""
    if given := inputs.topology.transfer.tmpfs.staging:
        size, reason = given, "set in the topology"
    else:
        purpose = f"for {_PROMPTS_IN_FLIGHT} prompts of {min(context, REQUEST_TOKENS):,} tokens on their way"
        options = [(wanted_staging(cache, context), f"{purpose}, or one of full length")]
        size, reason = min(options + [(most, f"what {name} has room for") for most, name in limits])
    notes.choose("staging file", f"{format_size(size)} for each prefill rank", reason)
    return size


def _set_staging(mebibytes: int) -> Advice:
    def change(topology: Topology) -> Topology:
        tmpfs = topology.transfer.tmpfs.model_copy(update={"staging": mebibytes * MIB})
        return topology.model_copy(update={"transfer": topology.transfer.model_copy(update={"tmpfs": tmpfs})})

    return Advice(f"set `staging: {mebibytes}MiB` or more", change)
