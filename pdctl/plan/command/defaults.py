"""A role's flags and variables, and the proxy's settings: pdctl's defaults, with the topology's on top."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.plan.command.model_defaults import model_args, model_env
from pdctl.plan.command.scheduling import scheduler_defaults
from pdctl.plan.command.user_settings import token_count
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.sizes import Sizes
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.topology.schema import ProxySpec, Role, Topology

QUIET_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # vLLM's 5 s would close connections under the proxy as it reuses them.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
}
STEP_TIMEOUT, VLLM_STEP_SECONDS = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300
COLON_LISTS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")  # ours, then the user's


def role_args(
    inputs: PlanInputs, role: Role, sizes: Sizes, connector: KvConnector, cores: int | None, notes: Notes
) -> dict[str, Any]:
    user, model = inputs.user, inputs.model
    args: dict[str, Any] = {"model": model.path or model.name, "disable-uvicorn-access-log": True}
    scheduling = scheduler_defaults(inputs, role, connector, sizes.max_model_len, cores)
    defaults = (*inputs.platform.args(role), *scheduling, *model_args(inputs, role, sizes, notes))
    for default in {default.name: default for default in defaults}.values():
        if default.name not in user.args[role]:
            args[default.name] = default.value
            shown = json.dumps(default.value) if isinstance(default.value, dict) else default.value
            notes.choose(
                default.name, "on" if shown is True else "off" if shown is False else shown, default.reason
            )
        elif isinstance(default.value, dict):
            args[default.name] = default.value
    for flag, value in user.args[role].items():
        both_json = isinstance(value, dict) and isinstance(args.get(flag), dict)
        args[flag] = {**args[flag], **value} if both_json else value
    return args | {
        "served-model-name": user.common("served-model-name") or user.served_model,
        # On a device, vLLM's own choice also allows for cards that lack bfloat16.
        "dtype": sizes.dtype if inputs.on_cpu else user.dtype,
        "max-model-len": _max_model_len(inputs, sizes),
        "block-size": user.block_size or inputs.platform.block_size(model),
        "tensor-parallel-size": sizes.shapes[role].tensor_parallel,
        "kv-cache-memory-bytes": sizes.kv_cache_bytes[role] or None,
        "host": inputs.site.listen_host,
    }


def _max_model_len(inputs: PlanInputs, sizes: Sizes) -> int | str | None:
    # A pooling model's tokenizer may allow less than its config does, and vLLM refuses more.
    if (
        inputs.is_pooling
        and not inputs.user.max_model_len
        and sizes.max_model_len == inputs.model.max_positions
    ):
        return None
    return "auto" if inputs.leaves_length_to_vllm else sizes.max_model_len


def proxy_settings(topology: Topology) -> ProxySpec:
    """Unless `max_active` is set, no more than decode runs at once: the rest would outwait their leases."""
    spec, decode = topology.proxy, topology.roles.get("decode")
    sequences = decode and token_count({**topology.engine.args, **decode.args}, "max-num-seqs")
    if not sequences or "max_active" in spec.model_fields_set:
        return spec
    return spec.model_copy(update={"max_active": min(spec.max_active, sequences)})


def proxy_flags(settings: ProxySpec, connector: str, drain_timeout: float) -> list[str]:
    """For `pdctl proxy`. Every setting is spelled out, since that command has defaults of its own."""
    values = settings.model_dump(exclude_none=True, exclude={"fallback"})
    values |= {"connector": CONNECTORS[connector].proxy_protocol, "drain_timeout": drain_timeout}
    flags = [
        f"--{name.replace('_', '-')}={item}"
        for name, value in values.items()
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return flags if settings.fallback else [*flags, "--no-fallback"]


def role_env(
    inputs: PlanInputs, role: Role, connector: KvConnector, addresses: Sequence[str], notes: Notes
) -> dict[str, str]:
    site, own = inputs.site, inputs.user.env[role]
    inherited = {**site.inherited_env, **own}
    env = dict(QUIET_ENV)
    if site.side_channel_host:
        env |= dict.fromkeys(addresses, site.side_channel_host)
    if site.interface:
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", *inputs.platform.interface_variables), site.interface)
    env |= connector.role_env(inputs, role)
    if inputs.engine.library_dirs:
        env["LD_LIBRARY_PATH"] = ":".join(inputs.engine.library_dirs)
    eager = inputs.user.args[role].get("enforce-eager") is not False
    for default in (
        *inputs.platform.env(inputs.engine, inherited),
        *(inputs.platform.eager_env if eager else ()),
        *(inputs.platform.prefill_env if role == "prefill" else ()),
        *connector.env_defaults(inputs, role),
        *model_env(inputs, connector, own),
        *_step_timeout(inputs, inherited),
    ):
        if default.name not in own:
            env[default.name] = default.value
            shown = " ".join(path.rpartition("/")[2] for path in default.value.split(":"))
            notes.choose(default.name, shown, default.reason)
    extended = {
        name: f"{env[name]}:{inherited[name]}" for name in COLON_LISTS if name in env and inherited.get(name)
    }
    return {**env, **own, **extended}


def _step_timeout(inputs: PlanInputs, inherited: Mapping[str, str]) -> list[Default]:
    seconds = math.ceil(inputs.topology.supervisor.freeze_timeout)
    if seconds <= VLLM_STEP_SECONDS or STEP_TIMEOUT in inherited:
        return []
    return [Default(STEP_TIMEOUT, str(seconds), "else vLLM ends a slow step before freeze_timeout does")]
