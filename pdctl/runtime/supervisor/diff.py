"""What a reload changes, and whether that can be done under load."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pdctl.errors import BadInputError
from pdctl.masking import mask_env, mask_text
from pdctl.plan.command import adapters
from pdctl.plan.command.user_settings import MATCHING_FLAGS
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
    sections = ("engine", "prefill", "decode", "unified")
    fixed |= {
        f"{section}.args.{flag}": "old and new engines could not read each other's KV"
        for section in sections
        for flag in MATCHING_FLAGS
        if flag != adapters.FLAG
    }
    before, after = _settings(old), _settings(new)
    for key, reason in fixed.items():
        if before.get(key) != after.get(key):
            raise _refusal(key, reason, old.name)
    if old.roles.keys() != new.roles.keys():
        raise _refusal("the set of roles", "split and unified engines can't share requests", old.name)


def check_plans(old: Plan, new: Plan) -> None:
    for subject, before in _shared(old).items():
        if before != _shared(new)[subject]:
            raise _refusal(subject, "old and new engines must agree on it", old.name)
    loaded = {adapter.name: adapter for adapter in adapters.adapters_of(old.instances[0])}
    for adapter in sorted(adapters.adapters_of(new.instances[0])):
        if loaded.get(adapter.name, adapter) != adapter:
            raise BadInputError(
                f"the adapter {adapter.name} can't get other weights under load: KV that the old ones made "
                "would be taken for theirs. Nothing was changed",
                "Give the new version a name of its own, and remove the old one when clients have moved.",
            )


def _shared(plan: Plan) -> dict[str, Any]:
    sizes = {instance.tensor_parallel for instance in plan.instances}
    return {
        "the served model's name": plan.served_model,
        "the platform": plan.platform,
        "the dtype": plan.dtype,
        "the block size": plan.block_size,
        "the transfer": replace(plan.transfer, reason="", has_fallback=False),
        "the tensor-parallel size": sizes
        if CONNECTORS[plan.transfer.connector].fixes_parallel_sizes
        else None,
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
