"""Warnings of flags and variables that run, but may not do what their writer meant."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.plan.command.owned import canonical
from pdctl.plan.command.user_settings import json_flag
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes

_LAYOUT, _CONTENT = "lay their KV out differently", "compute different KV for one prompt"
_TOKENS, _HASHES = "make different tokens of one request", "hash blocks differently, and share none"
# What may follow if the roles differ in each. Flags that must be equal are in MATCHING_FLAGS.
_RISKS = {
    **dict.fromkeys(("attention-config", "kv-cache-dtype-skip-layers", "model-impl"), _LAYOUT),
    **dict.fromkeys(("disable-hybrid-kv-cache-manager", "kv-sharing-fast-prefill"), _LAYOUT),
    **dict.fromkeys(("mamba-block-size", "mamba-cache-mode"), _LAYOUT),
    **dict.fromkeys(("mamba-cache-dtype", "mamba-ssm-cache-dtype"), _LAYOUT),
    **dict.fromkeys(("decode-context-parallel-size", "cp-kv-cache-interleave-size"), _LAYOUT),
    **dict.fromkeys(("VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_MLA_DISABLE"), _LAYOUT),
    **dict.fromkeys(("VLLM_ATTENTION_BACKEND", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"), _LAYOUT),
    **dict.fromkeys(("hf-config-path", "code-revision", "config-format", "model-class-overrides"), _CONTENT),
    **dict.fromkeys(("rope-scaling", "rope-theta", "quantization-config", "default-mm-loras"), _CONTENT),
    **dict.fromkeys(("runner", "convert", "calculate-kv-scales", "lora-dtype"), _CONTENT),
    **dict.fromkeys(("default-chat-template-kwargs", "chat-template-content-format"), _TOKENS),
    **dict.fromkeys(("mm-processor-kwargs", "media-io-kwargs", "interleave-mm-strings"), _TOKENS),
    **dict.fromkeys(("language-model-only", "video-pruning-rate"), _TOKENS),
    **dict.fromkeys(("prefix-caching-hash-algo", "PYTHONHASHSEED"), _HASHES),
}
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_XPU_SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_FOR_CLIENTS = "clients talk to the proxy, and not to an engine"
_ORIGINS = f"{_FOR_CLIENTS}; use `proxy.allowed_origins`"
_NO_EFFECT = {
    **dict.fromkeys(("allowed-origins", "allowed-methods", "allowed-headers", "allow-credentials"), _ORIGINS),
    **dict.fromkeys(("root-path", "enable-request-id-headers"), _FOR_CLIENTS),
    **dict.fromkeys(("ssl-ca-certs", "ssl-cert-reqs", "ssl-ciphers"), _FOR_CLIENTS),
    "enable-ssl-refresh": f"{_FOR_CLIENTS}; use `proxy.tls_cert_file` and `proxy.tls_key_file`",
    "api-server-count": "each engine has one API server, so use `replicas` for more",
    "VLLM_NIXL_ABORT_REQUEST_TIMEOUT": "in today's vLLM, `transfer.lease_seconds` takes its place",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "the plan sets cores aside for the API server and the scheduler",
}


def warn_of_doubts(inputs: PlanInputs, address_variables: Sequence[str], notes: Notes) -> None:
    user = inputs.user
    settings = {role: {**user.args[role], **user.env[role]} for role in user.args}
    for role, own in settings.items():
        for name, reason in _NO_EFFECT.items():
            if own.get(name) and (name, own[name]) != ("api-server-count", 1):
                notes.warn(f"`{name}` has no effect: {reason}")
        for name, text in user.env[role].items():
            if re.search(r"(?:^|[:/= ])\$(?:\{|[A-Z_]{3})", text):
                notes.warn(f"{name} is passed as it is written, with its `$`: write the value out")
        _check_addresses(inputs, user.env[role], address_variables, notes)
        if inputs.platform.name == "xpu" and re.search(r":.*[1-9]", own.get(_XPU_SELECTOR, "")):
            notes.warn(
                f"{_XPU_SELECTOR} counts from 0 among an engine's planned cards, and may hide them all: "
                "remove it, and use the role's `devices`"
            )
        if inputs.on_cpu and own.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
            notes.warn("with VLLM_ENABLE_V1_MULTIPROCESSING=0, vLLM binds no thread to its planned core")
    if len(settings) > 1:
        _compare_roles(inputs, settings["prefill"], settings["decode"], notes)


def _check_addresses(inputs: PlanInputs, env: Mapping[str, str], names: Sequence[str], notes: Notes) -> None:
    """A script for several hosts has these. Any address of this host runs, so it is no refusal."""
    planned = inputs.site.side_channel_host
    for name in names:
        if planned and canonical(env.get(name, planned)) not in (planned, "0.0.0.0"):
            notes.warn(
                f"{name} must be an address of this host, which runs every engine of this plan: "
                "remove it, and for several hosts use `pdctl plan --shell --role ROLE --address IP`"
            )


def _compare_roles(
    inputs: PlanInputs, prefill: Mapping[str, Any], decode: Mapping[str, Any], notes: Notes
) -> None:
    risks = {**_RISKS, **({"enable-prefix-caching": _LAYOUT} if inputs.model.has_state_layers else {})}
    for name, risk in risks.items():
        if _meaning(prefill, name) != _meaning(decode, name):
            section = "engine.env" if name.isupper() else "engine.args"
            notes.warn(f"the roles differ in `{name}`, so they may {risk}: set it once, under `{section}`")
    if _draft(prefill) != _draft(decode):
        notes.warn(
            "the roles differ in speculative decoding, so their KV layers may differ, and a transfer may "
            "fail or corrupt answers: give both the same `speculative-config`; only the number of tokens "
            "may differ"
        )
    if (prefill.get("load-format") == "dummy") != (decode.get("load-format") == "dummy"):
        notes.warn("only one role has `load-format: dummy`, so the answers will be noise")
    if prefill.get("calculate-kv-scales") and decode.get("calculate-kv-scales"):
        notes.warn(
            "with `calculate-kv-scales`, each engine finds its own scales, and no transfer carries them"
        )


def _meaning(settings: Mapping[str, Any], name: str) -> Any:
    value = json_flag(settings, name)
    if name == "enable-prefix-caching":
        return value
    is_default = not value or value == "auto" or (name.endswith("-size") and value == 1)
    return str(value) if name == "PYTHONHASHSEED" else None if is_default else canonical(value)


def _draft(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide which KV layers a draft model adds."""
    config = json_flag(flags, "speculative-config")
    given = {"method": flags.get("spec-method"), "model": flags.get("spec-model")}
    given |= config if isinstance(config, Mapping) else {}
    if (given["method"] or given["model"]) in _DRAFTS_WITHOUT_KV:
        return {}
    keys = ("method", "model", "revision", "code_revision", "parallel_drafting", "kv_cache_dtype")
    return {key: given[key] for key in keys if given.get(key)}
