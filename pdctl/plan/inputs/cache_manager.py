"""vLLM turns its hybrid KV cache manager off for a cache that lacks it. The roles must not differ in that."""

from collections.abc import Mapping

from pdctl.engine.model import Model
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError
from pdctl.plan.inputs.raw_connectors import NAME, RawConnectors
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role

_NO_HYBRID = "disable-hybrid-kv-cache-manager"
# Whether each cache works with vLLM's hybrid KV cache manager, where its source is vLLM's own.
_TAKES_HYBRID = {
    **dict.fromkeys(("LMCacheConnectorV1", "FlexKVConnectorV1", "HF3FSKVConnector"), False),
    **dict.fromkeys(("OffloadingConnector", "SimpleCPUOffloadConnector", "MooncakeStoreConnector"), True),
    **dict.fromkeys(("HiSparseConnector", "UMBPStoreConnector"), True),
}


def cache_manager_flags(
    raw: RawConnectors, given: Mapping[Role, EngineSettings], model: Model, notes: Notes
) -> dict[str, bool]:
    """What all roles need, to have one kind of manager."""
    names = [{cache[NAME] for cache in stack.caches} for stack in raw.stacks.values()]
    lacking = sorted(name for name in set.union(*names) if _TAKES_HYBRID.get(name) is False)
    unknown = sorted(set.union(*names) - set.intersection(*names) - _TAKES_HYBRID.keys())
    if lacking and model.has_state_layers:
        raise BadInputError(
            f"{lacking[0]} can't hold the state of this model's layers", "Remove that connector."
        )
    if unknown and not lacking and (model.has_state_layers or model.sliding_window):
        notes.warn(f"if {unknown[0]} lacks vLLM's hybrid KV cache manager, the roles' KV layouts will differ")
        return {}
    if not (lacking or unknown) or any(settings.get(_NO_HYBRID) for settings in given.values()):
        return {}
    reason = f"{lacking[0]} lacks that manager" if lacking else f"{unknown[0]} may lack that manager"
    notes.choose(_NO_HYBRID, "on", reason + ", and both roles must lay KV out alike" * (len(names) > 1))
    return {_NO_HYBRID: True}
