"""What a reload changes, and whether that can be done under load."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from pdctl.engine.setting_table import SETTINGS
from pdctl.errors import BadInputError
from pdctl.masking import mask_env, mask_text
from pdctl.plan.command import adapters
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import Plan
from pdctl.topology.schema import Topology


def differences(old: Topology, new: Topology) -> list[str]:
    before, after = _settings(old), _settings(new)
    changed = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    shown = [mask_env(settings) for settings in (before, after)]
    return [
        mask_text(f"{key}: {shown[0].get(key, 'unset')} -> {shown[1].get(key, 'unset')}") for key in changed
    ]


def check_topologies(old: Topology, new: Topology) -> None:
    fixed = {
        "name": "a running deployment is known by its name",
        "model": "KV from one model means nothing to another",
        "engine.python": "engines of two environments may not read each other's KV",
        "proxy.host": "clients are connected to the listening socket",
    }
    before, after = _settings(old), _settings(new)
    for key, reason in fixed.items():
        if before.get(key) != after.get(key):
            raise _refusal(key, reason, old.name)
    if old.roles.keys() != new.roles.keys():
        raise _refusal("the set of roles", "split and unified engines can't share requests", old.name)
    # These limit what a request may ask. What shapes KV is compared in the plans, which also choose some.
    limits = [name for name, row in SETTINGS.items() if row.must_match and not row.shapes]
    for role, name in product(old.roles, limits):
        if name != adapters.FLAG and old.settings(role).meaning(name) != new.settings(role).meaning(name):
            raise _refusal(f"`{name}`", "old and new engines must agree on it", old.name)


def check_plans(old: Plan, new: Plan) -> None:
    for subject, before in _shared(old).items():
        if before != _shared(new)[subject]:
            raise _refusal(subject, "old and new engines must agree on it", old.name)
    running = {each.role: each.settings.kv_identity() for each in old.instances}
    for instance in new.instances:
        one, other = running[instance.role], instance.settings.kv_identity()
        if changed := sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name)):
            raise _refusal(f"`{changed[0]}`", "old and new engines could not read each other's KV", old.name)
    loaded = {adapter.name: adapter for adapter in adapters.adapters_of(old.instances[0])}
    for adapter in sorted(adapters.adapters_of(new.instances[0])):
        if loaded.get(adapter.name, adapter) != adapter:
            raise BadInputError(
                f"the adapter {adapter.name} can't get other weights under load: KV that the old ones made "
                "would be taken for theirs. Nothing was changed",
                "Give the new version a name of its own, and remove the old one when clients have moved.",
            )


def _shared(plan: Plan) -> dict[str, Any]:
    sizes = {(each.role, each.tensor_parallel, each.data_parallel) for each in plan.instances}
    return {
        "the served model's name": plan.served_model,
        "the platform": plan.platform,
        "the dtype": plan.dtype,
        "the block size": plan.block_size,
        "the transfer": replace(plan.transfer, reason="", has_fallback=False),
        "a parallel size": sizes if CONNECTORS[plan.transfer.connector].fixes_parallel_sizes else None,
        "proxy.port": plan.proxy.port,
        "whether the proxy has TLS": plan.proxy.settings.scheme,
    }


def _settings(topology: Topology) -> dict[str, str]:
    def flatten(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from flatten(f"{prefix}{key}.", inner)
        elif value is not None:
            yield prefix[:-1], str(value)

    return dict(flatten("", topology.model_dump(mode="json")))


def _refusal(subject: str, reason: str, name: str) -> BadInputError:
    return BadInputError(
        f"{subject} can't change under load: {reason}. Nothing was changed",
        f"Run `pdctl down {name}`, then `pdctl up`.",
    )
