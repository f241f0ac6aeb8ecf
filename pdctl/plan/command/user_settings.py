"""The vLLM flags and variables in a topology: refusing those that defeat the plan, and reading the rest."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pdctl.errors import BadInputError
from pdctl.plan.platforms import PLATFORMS
from pdctl.topology.schema import Role, Topology

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "auto": None}
_PARALLEL = "Use a role's `replicas` and `tensor_parallel`."
_PLACE = "Use a role's `socket`, `numa`, `cpus` or `devices`."
_KV_SIZE = "Use a role's `kv_cache`, such as 8GiB."
_API_KEY = "Use `proxy.api_key_file`: the engines listen on loopback only."
_TLS = "End TLS in a reverse proxy in front of pdctl's."
_REMOVE = "Remove it: pdctl talks HTTP to each engine, and reads its metrics."

OWNED_FLAGS = {
    "model": "Use the top-level `model`.",
    "config": "Put that file's flags under `engine.args`.",
    "host": "Use `proxy.host`.",
    "port": "Use `proxy.port`.",
    "api-key": _API_KEY,
    "distributed-executor-backend": "Remove it: only the default keeps the workers on their planned cores.",
    "kv-transfer-config": "Use `transfer.connector`, which also takes a raw config.",
    **dict.fromkeys(("ssl-keyfile", "ssl-certfile"), _TLS),
    **dict.fromkeys(("uds", "grpc", "headless", "disable-log-stats"), _REMOVE),
    **dict.fromkeys(("kv-cache-memory-bytes", "num-gpu-blocks-override"), _KV_SIZE),
    **dict.fromkeys(("kv-offloading-size", "kv-offloading-backend"), "Remove it: it replaces the connector."),
    **dict.fromkeys(("device-ids", "numa-bind", "numa-bind-nodes", "numa-bind-cpus"), _PLACE),
    **dict.fromkeys(("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"), _PARALLEL),
    **dict.fromkeys(("nnodes", "prefill-context-parallel-size"), _PARALLEL),
}
OWNED_VARIABLES = {
    "VLLM_API_KEY": _API_KEY,
    "VLLM_CPU_KVCACHE_SPACE": _KV_SIZE,
    "UCX_TLS": "Use `transfer.ucx_tls`.",
    **dict.fromkeys(("VLLM_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT"), "Remove it: each engine needs its own."),
    **dict.fromkeys(("VLLM_CPU_OMP_THREADS_BIND", "CPU_VISIBLE_MEMORY_NODES"), _PLACE),
    **dict.fromkeys(("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES"), _PLACE),
    **dict.fromkeys(("ROCR_VISIBLE_DEVICES", "ZE_ENABLE_PCI_ID_DEVICE_ORDER", "CUDA_DEVICE_ORDER"), _PLACE),
    **{platform.mask_variable: _PLACE for platform in PLATFORMS.values() if platform.mask_variable},
}
# Each of these changes the tokens of a prompt, the meaning of a KV block, or what a request may ask.
MATCHING_FLAGS = (
    *("dtype", "kv-cache-dtype", "block-size", "max-model-len", "served-model-name", "quantization"),
    *("revision", "tokenizer", "tokenizer-mode", "tokenizer-revision", "chat-template", "hf-overrides"),
    *("attention-backend", "disable-sliding-window", "enable-lora", "lora-modules"),
)
_SCHEDULER_FLAGS = (
    *("max-num-batched-tokens", "max-num-scheduled-tokens", "max-num-seqs", "enable-chunked-prefill"),
    *("long-prefill-token-threshold", "prefix-match-unit", "speculative-config"),
    *("scheduler-cls", "scheduling-policy", "async-scheduling", "enable-prefix-caching"),
)


@dataclass(frozen=True)
class UserSettings:
    args: Mapping[Role, Mapping[str, Any]]
    env: Mapping[Role, Mapping[str, str]]
    dtype: str | None
    max_model_len: int | None
    block_size: int | None
    served_model: str

    def common(self, flag: str) -> Any:
        """The value of one of MATCHING_FLAGS."""
        return next(iter(self.args.values())).get(flag)

    @property
    def speculates(self) -> bool:
        return any(map(self.anywhere, ("speculative-config", "spec-method", "spec-model", "spec-tokens")))

    def anywhere(self, flag: str) -> bool:
        return any(
            key.split(".")[0] == flag and value for a in self.args.values() for key, value in a.items()
        )


def read_user_settings(topology: Topology) -> UserSettings:
    shared = _checked_args(topology.engine.args, "engine.args")
    _check_env(topology.engine.env, "engine.env")
    args, env = {}, {}
    for role, spec in topology.roles.items():
        _check_env(spec.env, f"{role}.env")
        args[role] = {**shared, **_checked_args(spec.args, f"{role}.args")}
        env[role] = {**topology.engine.env, **spec.env}
    first, *others = args.values()
    for other in others:
        _check_match(first, other)
    names = first.get("served-model-name") or topology.model
    return UserSettings(
        args=args,
        env=env,
        dtype=_dtype(first.get("dtype")),
        max_model_len=token_count(first, "max-model-len"),
        block_size=token_count(first, "block-size"),
        served_model=str(names[0] if isinstance(names, list | tuple) else names),
    )


def token_count(args: Mapping[str, Any], flag: str) -> int | None:
    """A count as vLLM reads it, where 8k is 8,000 and 8K is 8,192. None if it is left open."""
    value = args.get(flag)
    if value is None or (flag == "max-model-len" and str(value) in ("auto", "-1")):
        return None
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,3})?)([kKmM]?)", str(value))
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    if not match or (number := int(float(match[1]) * units[match[2]])) < 1:
        raise BadInputError(
            f"`{flag}` must be a positive number, not {value!r}", f"Write `{flag}: 4096`, say."
        )
    return number


def device_fraction(args: Mapping[str, Any]) -> float | None:
    """`gpu-memory-utilization`, if it is set."""
    if (value := args.get("gpu-memory-utilization")) is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(value) <= 1:
            return float(value)
    raise BadInputError(f"`gpu-memory-utilization` can't be {value!r}", "Use a fraction, such as 0.9.")


def _checked_args(args: Mapping[str, Any], where: str) -> dict[str, Any]:
    checked = {}
    for key, value in args.items():
        # vLLM also takes any unambiguous start of a flag, and `flag.key` for a part of a JSON one.
        stem = key.split(".")[0]
        owned = stem if stem in OWNED_FLAGS else next((f for f in OWNED_FLAGS if f.startswith(stem)), None)
        if owned is None:
            checked[_spelled_out(key)] = value
        elif value is not None and value is not False:
            raise BadInputError(f"{where} has `{key}`, which would defeat the plan", OWNED_FLAGS[owned])
    return checked


def _spelled_out(key: str) -> str:
    flags = [flag for flag in (*MATCHING_FLAGS, *_SCHEDULER_FLAGS) if flag.startswith(key)]
    return flags[0] if len(flags) == 1 else key


def _check_env(env: Mapping[str, str], where: str) -> None:
    for name in env:
        if name in OWNED_VARIABLES:
            raise BadInputError(f"{where} has {name}, which would defeat the plan", OWNED_VARIABLES[name])


def _check_match(prefill: Mapping[str, Any], decode: Mapping[str, Any]) -> None:
    for flag in sorted({*prefill, *decode}):
        if flag.split(".")[0] in MATCHING_FLAGS and prefill.get(flag) != decode.get(flag):
            raise BadInputError(
                f"`{flag}` must be the same for both roles, but prefill has "
                f"{prefill.get(flag, 'none')} and decode has {decode.get(flag, 'none')}",
                "Set it once, under `engine.args`.",
            )


def _dtype(value: Any) -> str | None:
    name = None if value is None else _DTYPE_ALIASES.get(str(value), str(value))
    if name is not None and name not in DTYPE_BYTES:
        raise BadInputError(f"`dtype` can't be {value!r}", f"Use auto, {', '.join(DTYPE_BYTES)}.")
    return name
