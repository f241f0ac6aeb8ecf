"""KV on disk: whether these engines can keep it, and whether the topology's size and folder can hold it."""

import math
from dataclasses import replace

from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.memory.result import REQUEST_TOKENS, Sized
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import DiskCache
from pdctl.topology.schema import Role
from pdctl.units import MIB, format_size

_SEED = "PYTHONHASHSEED"
_INDEX_SHARE = 0.01  # of the limit, at most, for a block's header and its rows in the index


def with_disk_cache(sized: Sized, notes: Notes) -> Sized:
    candidate, inputs = sized.candidate, sized.candidate.inputs
    spec = inputs.topology.cache
    if not spec.disk:
        if spec.path:
            notes.warn("cache.path has no effect without a size in cache.disk")
        return sized
    if obstacle := candidate.connector.disk_obstacle(inputs, candidate.shapes) or _obstacle(sized):
        notes.choose("disk cache", "off", obstacle)
        notes.warn(f"cache.disk has no effect, since {obstacle}")
        return sized
    cache = DiskCache(spec.path or f"{inputs.site.disk_caches}/{inputs.topology.name}", spec.disk)
    holder = inputs.host and inputs.host.filesystem_of(cache.path)
    if holder and holder.type in ("tmpfs", "ramfs"):
        raise BadInputError(
            f"{cache.path} is on a {holder.type}, so the disk cache would fill memory and end at a reboot",
            "Set cache.path to a folder on a disk.",
        )
    _check_size(sized, cache, notes)
    candidate = replace(candidate, connector=candidate.connector.with_disk_cache(inputs, cache))
    return replace(sized, placed=replace(sized.placed, candidate=candidate))


def hash_seed(candidate: Candidate) -> list[Default]:
    """vLLM starts each chain of block hashes from this variable, and older releases else from chance."""
    inputs = candidate.inputs
    may_vary = _SEED in inputs.site.inherited_env or not supports(
        inputs.engine.version, Feature.STABLE_HASHES
    )
    if not (candidate.connector.disk_cache and may_vary):
        return []
    return [Default(_SEED, "0", "blocks on disk are found by their hashes, so every start must hash alike")]


def _obstacle(sized: Sized) -> str | None:
    inputs = sized.candidate.inputs
    roles = inputs.user.settings.values()
    sizes = {groups.block_size for needs in sized.footprints.values() for groups in needs.cache.attention}
    obstacles = {
        "the model gives embeddings or scores": inputs.is_pooling,
        "nothing shows when weights in an object store have changed": "://" in inputs.model.name,
        "`calculate-kv-scales` finds other scales at each start": inputs.user.anywhere("calculate-kv-scales"),
        "the model's layers have blocks of different sizes": len(sizes) > 1,
        "`enable-prefix-caching` is off": any(own.get("enable-prefix-caching") is False for own in roles),
        "a block is spread over pipeline or context ranks": any(
            (own.get(f"{kind}-parallel-size") or 1) > 1
            for own in roles
            for kind in ("pipeline", "prefill-context")
        ),
        # A fixed seed would let one client make a prompt whose hash is that of another's.
        "vLLM seeds an xxhash anew at each start: remove `prefix-caching-hash-algo`": any(
            "xxhash" in str(own.get("prefix-caching-hash-algo")) and _SEED not in own.env for own in roles
        ),
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _check_size(sized: Sized, cache: DiskCache, notes: Notes) -> None:
    role: Role = next(iter(sized.footprints))
    layout, ranks = sized.footprints[role].cache, sized.candidate.shapes[role].tensor_parallel
    # A window's blocks are all kept, since a prompt may go on from any of them.
    block_bytes = (
        ranks * layout.block_bytes * sum(each.count for each in layout.attention) * (1 + _INDEX_SHARE)
    )
    held = int(cache.limit_bytes / max(block_bytes, 1)) * layout.block_size
    size = format_size(cache.limit_bytes)
    if (
        held < (usual := min(sized.max_model_len, REQUEST_TOKENS))
        and not sized.candidate.inputs.model.assumed
    ):
        needed = math.ceil(math.ceil(usual / layout.block_size) * block_bytes / MIB)
        raise BadInputError(
            f"cache.disk is {size}, too small for the KV of one prompt of {usual:,} tokens",
            f"Set it to {needed}MiB or more, or remove it.",
        )
    if held < sized.max_model_len:
        notes.warn(f"cache.disk holds {held:,} tokens, so only the start of a longer prompt is kept")
    notes.choose("disk cache", f"{size} in {cache.path}", f"it holds the KV of about {held:,} tokens")
