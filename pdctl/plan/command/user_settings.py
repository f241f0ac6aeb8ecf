"""The vLLM flags and variables in a topology, read once for the planner."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pdctl.errors import BadInputError
from pdctl.masking import mask_text
from pdctl.plan.command.owned import OWNED_FLAGS, OWNED_VARIABLES, Claim, canonical
from pdctl.plan.command.raw_connectors import (
    FLAG,
    OFFLOAD_BACKEND,
    OFFLOAD_SIZE,
    RawConnectors,
    merged,
    read_connectors,
)
from pdctl.topology.schema import Role, Topology
from pdctl.topology.script_settings import vllm_number

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "auto": None}
_SET_ONCE = "Set it once, under `engine.args`: both roles need the same."

# The plan has a value for each of these, which one role alone may repeat.
_PLANNED_FLAGS = ("dtype", "block-size", "max-model-len", "served-model-name")
# Each of these changes the tokens of a prompt, the meaning of a KV block, or what a request may ask.
MATCHING_FLAGS = (
    *_PLANNED_FLAGS,
    *("kv-cache-dtype", "quantization", "revision", "tokenizer", "tokenizer-mode", "tokenizer-revision"),
    *("chat-template", "hf-overrides", "attention-backend", "disable-sliding-window"),
    *("enable-lora", "lora-modules"),
)
_SCHEDULER_FLAGS = (
    *("max-num-batched-tokens", "max-num-scheduled-tokens", "max-num-seqs", "enable-chunked-prefill"),
    *("long-prefill-token-threshold", "prefix-match-unit", "speculative-config"),
    *("scheduler-cls", "scheduling-policy", "async-scheduling", "enable-prefix-caching"),
)
_CONNECTOR_FLAGS = (FLAG, OFFLOAD_SIZE, OFFLOAD_BACKEND)
_PARALLEL_FLAGS = ("data-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size", "nnodes")
_KNOWN_FLAGS = (*OWNED_FLAGS, *_PARALLEL_FLAGS, *_CONNECTOR_FLAGS, *MATCHING_FLAGS, *_SCHEDULER_FLAGS)
_MERGED_FLAGS = (FLAG, "additional-config")  # pdctl adds keys to these


@dataclass(frozen=True)
class UserSettings:
    args: Mapping[Role, Mapping[str, Any]]
    env: Mapping[Role, Mapping[str, str]]
    claims: Mapping[Role, tuple[Claim, ...]]  # not in `args` or `env`
    connectors: RawConnectors  # nor are these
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
    args = {role: role_flags(topology, role) for role in topology.roles}
    env = {role: {**topology.engine.env, **spec.env} for role, spec in topology.roles.items()}
    connectors = read_connectors(topology, args)
    claims = {role: list(_claims(topology, role, args[role], env[role])) for role in args}
    if topology.unified is None:
        for role, claim in _one_sided(args):
            claims[role].append(claim)
    for role in args:
        taken = {*_CONNECTOR_FLAGS, "model", *(claim.name for claim in claims[role])}
        args[role] = {flag: value for flag, value in args[role].items() if flag not in taken}
        env[role] = {name: value for name, value in env[role].items() if name not in taken}
    first = next(iter(args.values()))
    names = first.get("served-model-name") or topology.model
    return UserSettings(
        args=args,
        env=env,
        claims={role: tuple(own) for role, own in claims.items()},
        connectors=connectors,
        dtype=_dtype(first.get("dtype")),
        max_model_len=token_count(first, "max-model-len"),
        block_size=token_count(first, "block-size"),
        served_model=str(names[0] if isinstance(names, list | tuple) else names),
    )


def role_flags(topology: Topology, role: Role) -> dict[str, Any]:
    """A role's flags over the engine's, each under its full name."""
    given = (*topology.engine.args.items(), *topology.roles[role].args.items())
    flags = _with_parts_joined({_spelled_out(key): value for key, value in given})
    return {flag: value for flag, value in flags.items() if not (flag in OWNED_FLAGS and _is_off(value))}


def json_flag(flags: Mapping[str, Any], flag: str) -> Any:
    """The whole value of a JSON flag, be it a mapping, text, or parts such as `flag.key`."""
    value = flags.get(flag)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    for key, part in flags.items():
        stem, *path = key.split(".")
        if stem == flag and path:
            for name in reversed(path):
                part = {name: part}
            value = merged(value if isinstance(value, Mapping) else {}, part)
    return value


def token_count(args: Mapping[str, Any], flag: str) -> int | None:
    """A count as vLLM reads it, where 8k is 8,000 and 8K is 8,192. None if it is left open."""
    value = args.get(flag)
    if value is None or (flag == "max-model-len" and str(value) in ("auto", "-1")):
        return None
    if not (number := vllm_number(value)):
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


def _is_off(value: Any) -> bool:
    return value is None or value is False


def _spelled_out(key: str) -> str:
    """vLLM also takes any unambiguous start of a flag."""
    stem, dot, rest = key.partition(".")
    flags = [flag for flag in _KNOWN_FLAGS if flag.startswith(stem)]
    return flags[0] + dot + rest if len(flags) == 1 else key


def _with_parts_joined(flags: dict[str, Any]) -> dict[str, Any]:
    """Given both `flag` and `flag.key`, vLLM would keep only the second."""
    stems = {key.partition(".")[0] for key in flags if "." in key and not key.endswith("+")}
    for flag in sorted({*_MERGED_FLAGS, *stems.intersection(flags)}):
        if isinstance(value := json_flag(flags, flag), Mapping):
            flags = {key: each for key, each in flags.items() if not key.startswith(f"{flag}.")}
            flags[flag] = value
    return flags


def _claims(
    topology: Topology, role: Role, flags: Mapping[str, Any], env: Mapping[str, str]
) -> Iterator[Claim]:
    spec = topology.roles[role]
    own_flags = set(map(_spelled_out, spec.args))
    harmless = (("distributed-executor-backend", "mp"), ("model", topology.model))
    for flag, value in flags.items():
        if flag in OWNED_FLAGS and (flag, value) not in harmless:
            yield Claim(f"{role if flag in own_flags else 'engine'}.args", flag, value, OWNED_FLAGS[flag])
    for name, text in env.items():
        if name in OWNED_VARIABLES:
            yield Claim(f"{role if name in spec.env else 'engine'}.env", name, text, OWNED_VARIABLES[name])


def _one_sided(args: Mapping[Role, Mapping[str, Any]]) -> Iterator[tuple[Role, Claim]]:
    """Planned flags that only one role sets. Refuses any other difference in MATCHING_FLAGS."""
    for flag in MATCHING_FLAGS:
        values = {
            role: json_flag(a, flag) if flag == "hf-overrides" else a.get(flag) for role, a in args.items()
        }
        given = {role: value for role, value in values.items() if value and value not in ("auto", -1)}
        if canonical(given.get("prefill")) == canonical(given.get("decode")):
            continue
        if flag not in _PLANNED_FLAGS or len(given) > 1:
            prefill, decode = (mask_text(str(given.get(role, "none")))[:200] for role in args)
            raise BadInputError(
                f"`{flag}` must be the same for both roles, but prefill has {prefill} "
                f"and decode has {decode}",
                "Set it once, under `engine.args`.",
            )
        ((role, value),) = given.items()
        yield role, Claim(f"{role}.args", flag, value, _SET_ONCE)


def _dtype(value: Any) -> str | None:
    name = None if value is None else _DTYPE_ALIASES.get(str(value), str(value))
    if name is not None and name not in DTYPE_BYTES:
        raise BadInputError(f"`dtype` can't be {value!r}", f"Use auto, {', '.join(DTYPE_BYTES)}.")
    return name
