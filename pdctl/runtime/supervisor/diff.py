"""What a reload changes, and whether old and new engines may work together."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pdctl.engine.setting_table import SETTINGS
from pdctl.errors import BadInputError
from pdctl.masking import mask_env, mask_text
from pdctl.plan.command import adapters
from pdctl.plan.result import Plan
from pdctl.topology.schema import Topology


def differences(old: Topology, new: Topology) -> list[str]:
    before, after = _settings(old), _settings(new)
    changed = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    shown = [mask_env(settings) for settings in (before, after)]
    return [
        mask_text(f"{key}: {shown[0].get(key, 'unset')} -> {shown[1].get(key, 'unset')}") for key in changed
    ]


def consequences(old: Plan, new: Plan) -> Iterator[str]:
    """These may follow from files on disk, with no change to the topology."""
    before, after = old.instances[0], new.instances[0]
    if before.checkpoint != after.checkpoint:
        yield f"checkpoint: {before.checkpoint} -> {after.checkpoint}"
    if before.fingerprint != after.fingerprint:
        yield "Upgrading: every engine is replaced, and old and new ones share no KV"
    names = _served_names(new)
    if dropped := [name for name in _served_names(old) if name not in names]:
        yield f"The new engines answer to {', '.join(names)}, and no longer to {', '.join(dropped)}"


def check_fixed(old: Plan, new: Plan) -> None:
    connected = "clients are connected to the listening socket"
    for subject, before, after, reason in (
        ("name", old.name, new.name, "a running deployment is known by its name"),
        ("proxy.host", old.proxy.host, new.proxy.host, connected),
        ("proxy.port", old.proxy.port, new.proxy.port, connected),
        ("whether the proxy has TLS", old.proxy.settings.scheme, new.proxy.settings.scheme, connected),
    ):
        if before != after:
            raise BadInputError(
                f"{subject} can't change under load: {reason}. Nothing was changed",
                f"Run `pdctl down {old.name}`, then `pdctl up`.",
            )


def must_keep_apart(old: Plan, new: Plan, loaded: Iterable[adapters.Adapter]) -> bool:
    """Whether it takes an upgrade even though the plans have one fingerprint.

    Engines know an adapter's KV by its name alone. And a pair must agree on what a request may ask.
    """
    wanted = {adapter.name: adapter for adapter in adapters.adapters_of(new.instances[0])}
    has_new_weights = any(wanted.get(adapter.name, adapter) != adapter for adapter in loaded)
    return has_new_weights or _limits(old) != _limits(new)


def _served_names(plan: Plan) -> list[str]:
    names = plan.instances[0].settings.flags.get("served-model-name") or plan.served_model
    return list(map(str, names if isinstance(names, list | tuple) else [names]))


def _limits(plan: Plan) -> list[Any]:
    names = [name for name, row in SETTINGS.items() if row.must_match and name != adapters.FLAG]
    return [plan.served_model, plan.block_size, *map(plan.instances[0].settings.meaning, names)]


def _settings(topology: Topology) -> dict[str, str]:
    def flatten(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from flatten(f"{prefix}{key}.", inner)
        elif value is not None:
            yield prefix[:-1], str(value)

    return dict(flatten("", topology.model_dump(mode="json")))
