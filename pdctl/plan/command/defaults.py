"""A role's flags and variables: pdctl's defaults, with the topology's on top."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.engine.settings import EngineSettings
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.command.disk_cache import hash_seed
from pdctl.plan.command.model_defaults import model_args, model_env, speculation_args
from pdctl.plan.inputs.engine_key import KEY_VARIABLE
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.result import Sized
from pdctl.plan.memory.steps import scheduler_defaults
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.topology.schema import Role

QUIET_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # vLLM's 5 s would close connections under the proxy as it reuses them.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
}
STEP_TIMEOUT, VLLM_STEP_SECONDS = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300
COLON_LISTS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")  # ours, then the user's


def role_flags(sized: Sized, role: Role, notes: Notes) -> EngineSettings:
    candidate, inputs, own = sized.candidate, sized.candidate.inputs, sized.candidate.settings[role]
    user, model, shape = inputs.user, inputs.model, candidate.shapes[role]
    ours: dict[str, Any] = {"model": model.path or model.name, "disable-uvicorn-access-log": True}
    ours["enable-prompt-tokens-details"] = True  # else no answer's usage has its cached tokens
    scheduling = scheduler_defaults(sized.placed, role, sized.max_model_len)
    defaults = (*inputs.platform.args(role), *scheduling, *model_args(sized, role, notes))
    for default in {default.name: default for default in defaults}.values():
        if default.name not in own:
            shown = json.dumps(default.value) if isinstance(default.value, dict) else default.value
            notes.choose(
                default.name, "on" if shown is True else "off" if shown is False else shown, default.reason
            )
        if default.name not in own or isinstance(default.value, dict):
            ours[default.name] = default.value
    planned = {
        "served-model-name": user.common("served-model-name") or inputs.topology.model,
        # On a device, vLLM's own choice also allows for cards that lack bfloat16.
        "dtype": candidate.dtype if inputs.on_cpu else user.dtype,
        "max-model-len": _max_model_len(sized),
        "block-size": user.block_size or inputs.platform.block_size(model),
        "tensor-parallel-size": shape.tensor_parallel,
        "data-parallel-size": shape.data_parallel if shape.data_parallel > 1 else None,
        "data-parallel-address": None,
        "kv-cache-memory-bytes": sized.kv_cache_bytes[role] or None,
        "host": inputs.site.listen_host,
    }
    if inputs.on_cpu and shape.engine_ranks > 1 and own.get("enable-expert-parallel"):
        planned["enable-expert-parallel"] = None
        notes.warn(
            "`enable-expert-parallel` is left out, since vLLM's CPU kernels would take one rank's experts "
            "for all of them. Each rank holds a slice of every expert, which takes the same memory"
        )
    return EngineSettings(own.flags).over(EngineSettings(ours)).with_flags(planned)


def _max_model_len(sized: Sized) -> int | str | None:
    inputs = sized.candidate.inputs
    # A pooling model's tokenizer may allow less than its config does, and vLLM refuses more.
    is_whole = not inputs.user.max_model_len and sized.max_model_len == inputs.model.max_positions
    if inputs.is_pooling and is_whole:
        return None
    return "auto" if sized.candidate.leaves_length_to_vllm else sized.max_model_len


def role_env(candidate: Candidate, role: Role, addresses: Sequence[str], notes: Notes) -> dict[str, str]:
    inputs, connector = candidate.inputs, candidate.connector
    site, own = inputs.site, inputs.user.settings[role].env
    inherited = {**site.inherited_env, **own}
    tls = inputs.topology.transfer.ucx_tls
    env = {"UCX_TLS": tls} if inputs.user.connectors.stacks[role].caches and tls != "auto" else {}
    env |= QUIET_ENV
    if site.side_channel_host:
        env |= dict.fromkeys(addresses, site.side_channel_host)
    if site.interface:
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", *inputs.platform.interface_variables), site.interface)
    env |= connector.role_env(inputs, role)
    has_own_classes = candidate.shapes[role].data_parallel > 1 or speculation_args(inputs, role)
    if connector.transfer.kv_dir or has_own_classes or KEY_VARIABLE in own:
        env["PYTHONPATH"] = site.connector_dir
    if inputs.engine.library_dirs:
        env["LD_LIBRARY_PATH"] = ":".join(inputs.engine.library_dirs)
    eager = inputs.user.settings[role].get("enforce-eager") is not False
    for default in (
        *inputs.platform.env(inputs.engine, inherited),
        *(inputs.platform.eager_env if eager else ()),
        *(inputs.platform.prefill_env if role == "prefill" else ()),
        *connector.env_defaults(inputs, role),
        *model_env(inputs, connector, own),
        *_step_timeout(inputs, inherited),
        *hash_seed(candidate),
    ):
        if default.name not in own:
            env[default.name] = default.value
            shown = " ".join(path.rpartition("/")[2] for path in default.value.split(":"))
            notes.choose(default.name, shown, default.reason)
    extended = {
        name: f"{env[name]}:{inherited[name]}" for name in COLON_LISTS if name in env and inherited.get(name)
    }
    return {**env, **own, **extended}


def _step_timeout(inputs: Inputs, inherited: Mapping[str, str]) -> list[Default]:
    seconds = math.ceil(inputs.topology.supervisor.freeze_timeout)
    if seconds <= VLLM_STEP_SECONDS or STEP_TIMEOUT in inherited:
        return []
    return [Default(STEP_TIMEOUT, str(seconds), "else vLLM ends a slow step before freeze_timeout does")]
