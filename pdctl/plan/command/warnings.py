"""Warnings of flags and variables that run, but may not do what their writer meant."""

import re
from collections.abc import Mapping, Sequence

from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import LOOPBACK

_RISKS = {
    "layout": "lay their KV out differently",
    "values": "compute different KV for one prompt",
    "tokens": "make different tokens of one request",
    "hashes": "hash blocks differently, and share none",
}
_OWN_WARNINGS = {
    "speculative-config": "the roles differ in speculative decoding, so their KV layers may differ, and a "
    "pair may fail its canary: give both the same `speculative-config`; only the number of "
    "tokens may differ",
}
_XPU_SELECTOR = "ONEAPI_DEVICE_SELECTOR"


def warn_of_settings(candidate: Candidate, address_variables: Sequence[str], notes: Notes) -> None:
    inputs, settings = candidate.inputs, candidate.settings
    for own in settings.values():
        for name, row in SETTINGS.items():
            if row.no_effect and own.get(name):
                notes.warn(f"`{name}` has no effect: {row.no_effect}")
        for name, text in own.env.items():
            if re.search(r"(?:^|[:/= ])\$(?:\{|[A-Z_]{3})", text):
                notes.warn(f"{name} is passed as it is written, with its `$`: write the value out")
        if own.get("VLLM_API_KEY") and not inputs.topology.proxy.api_key_file:
            notes.warn(
                "the engines' API key is for the proxy alone: clients need a key only if you set "
                "`proxy.api_key_file` or PDCTL_API_KEY"
            )
        _check_addresses(inputs, own.env, address_variables, notes)
        if inputs.platform.name == "xpu" and re.search(r":.*[1-9]", own.env.get(_XPU_SELECTOR, "")):
            notes.warn(
                f"{_XPU_SELECTOR} counts from 0 among an engine's planned cards, and may hide them all: "
                "remove it, and use the role's `devices`"
            )
        if inputs.on_cpu and own.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
            notes.warn("with VLLM_ENABLE_V1_MULTIPROCESSING=0, vLLM binds no thread to its planned core")
    if len(settings) > 1:
        _compare_roles(inputs, settings["prefill"], settings["decode"], notes)
    _warn_of_unused_keys(inputs, candidate.connector, notes)


def _check_addresses(inputs: Inputs, env: Mapping[str, str], names: Sequence[str], notes: Notes) -> None:
    """A script for several hosts has these. Any address of this host runs, so it is no refusal."""
    planned = inputs.site.side_channel_host
    for name in names:
        if planned and env.get(name, planned).replace("localhost", LOOPBACK) not in (planned, "0.0.0.0"):
            notes.warn(
                f"{name} must be an address of this host, which runs every engine of this plan: "
                "remove it, and for several hosts use `pdctl plan --shell --role ROLE --address IP`"
            )


def _compare_roles(inputs: Inputs, prefill: EngineSettings, decode: EngineSettings, notes: Notes) -> None:
    """A difference in what must match has been refused already."""
    differing = {
        name: row.shapes
        for name, row in SETTINGS.items()
        if row.shapes and not row.must_match and prefill.meaning(name) != decode.meaning(name)
    }
    if inputs.model.has_state_layers and prefill.get("enable-prefix-caching") != decode.get(
        "enable-prefix-caching"
    ):
        differing["enable-prefix-caching"] = "layout"
    for name, aspect in differing.items():
        section = "engine.env" if name.isupper() else "engine.args"
        usual = f"the roles differ in `{name}`, so they may {_RISKS[aspect]}: set it once, under `{section}`"
        notes.warn(_OWN_WARNINGS.get(name, usual))


def _warn_of_unused_keys(inputs: Inputs, connector: KvConnector, notes: Notes) -> None:
    spec, raw = inputs.topology.transfer, inputs.user.connectors
    unused = {
        "connector": not connector.transfers_kv
        and isinstance(spec.connector, str)
        and spec.connector != "auto",
        "tmpfs.path": spec.tmpfs.path and not connector.keeps_pools,
        "tmpfs.staging": spec.tmpfs.staging and not connector.keeps_pools,
        "ucx_tls": spec.ucx_tls != "auto" and not (connector.transfer.ucx_tls or raw.has_caches),
        "lease_seconds": "lease_seconds" in spec.model_fields_set and not connector.has_leases,
    }
    cause = f"with the {connector.name} connector" if connector.transfers_kv else "on a unified engine"
    for key in filter(unused.get, unused):
        notes.warn(f"transfer.{key} has no effect {cause}")


def warn_of_unused_buffer(inputs: Inputs, connector: KvConnector, notes: Notes) -> None:
    wanted = inputs.topology.transfer.buffer
    through_host = inputs.on_cpu or connector.has_host_buffer or connector.keeps_pools
    if wanted != "auto" and (not connector.transfers_kv or through_host != (wanted == "host")):
        notes.warn(f"`transfer.buffer: {wanted}` has no effect with this platform and connector")
