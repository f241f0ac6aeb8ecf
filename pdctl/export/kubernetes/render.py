"""Puts the objects together, and tells what their user should know."""

import shlex

from pdctl.engine.model import Model
from pdctl.export.kubernetes import network, workloads
from pdctl.export.kubernetes.blueprint import Blueprint, draw_blueprint
from pdctl.export.kubernetes.containers import engine_user
from pdctl.export.kubernetes.resources import engine_cpus, engine_memory, review_memory, with_shared_cache
from pdctl.export.kubernetes.text import dump
from pdctl.export.result import Export
from pdctl.masking import mask_text
from pdctl.plan.notes import Notes, count
from pdctl.topology.schema import Topology
from pdctl.units import format_size


def export_kubernetes(topology: Topology, model: Model) -> Export:
    """Pure: nothing of this machine goes in."""
    notes = Notes()
    blueprint = with_shared_cache(draw_blueprint(topology, model, notes), notes)
    # What pods depend on comes before them, so that none starts unprotected.
    objects = [
        *network.policies(blueprint),
        *workloads.cache_claims(blueprint),
        *workloads.device_claims(blueprint),
        *network.services(blueprint),
        *workloads.workloads(blueprint),
    ]
    review_memory(blueprint, notes)
    _review(blueprint, notes)
    config = blueprint.config
    assumed = [f"assumed: {text}" for text in (*config.notes.assumptions, *notes.assumptions)]
    warnings = map(mask_text, dict.fromkeys((*notes.warnings, *config.notes.warnings, *config.unpinned)))
    return Export(dump(objects), tuple(warnings), (*map(mask_text, assumed), *_summary(blueprint)))


def _review(blueprint: Blueprint, notes: Notes) -> None:
    spec, transfer = blueprint.spec, blueprint.connector.transfer
    if (
        blueprint.on_cpu
        and blueprint.connector.uses_nixl
        and "vllm/vllm-openai-cpu:" in blueprint.engine_image
    ):
        notes.warn(
            "vLLM's CPU image has no NIXL, so these engines will not start: build the target engine-cpu of "
            "pdctl's Dockerfile, and set kubernetes.engine_image to it"
        )
    if spec.rdma and not blueprint.is_split:
        notes.warn("kubernetes.rdma has no effect in the pod layout")
    if blueprint.rdma and engine_user(blueprint):
        notes.warn("only root may pin memory for RDMA, unless the container runtime lifts the memlock limit")
    if blueprint.is_split and not spec.rdma and transfer.ucx_tls and transfer.ucx_tls.startswith("ib,"):
        notes.warn(f"UCX_TLS={transfer.ucx_tls} needs an RDMA device: set kubernetes.rdma")
    if blueprint.on_cpu and spec.devices.model_fields_set:
        notes.warn("kubernetes.devices has no effect on CPUs")
    elif spec.devices.mode == "plugin" and (spec.devices.selector or spec.devices.device_class):
        notes.warn("a device class and a selector have no effect without `kubernetes.devices.mode: dra`")
    if blueprint.vendor.render_groups and not spec.groups:
        group = blueprint.vendor.render_groups[0]
        notes.assume(f"group {group} owns the GPUs' device files on the nodes; else set kubernetes.groups")
    if keys := blueprint.secrets.required_keys:
        files = " ".join(f"--from-file={key}" for key in keys)
        notes.warn(
            "secret values are left out. Put each in a file of its name, and run: "
            f"{_kubectl(blueprint)} create secret generic {blueprint.secrets.name} {files}"
        )
    if blueprint.tls_secret:
        proxy = blueprint.topology.proxy
        paths = [f"--cert={proxy.tls_cert_file}", f"--key={proxy.tls_key_file or proxy.tls_cert_file}"]
        notes.warn(
            "the proxy's certificate comes from a Secret. Run: "
            f"{_kubectl(blueprint)} create secret tls {blueprint.tls_secret} {shlex.join(paths)}"
        )
    if spec.service_type != "ClusterIP" and not blueprint.topology.proxy.api_key_file:
        notes.warn(
            f"the Service is open to all who reach it until {blueprint.secrets.name} has PDCTL_API_KEY"
        )


def _summary(blueprint: Blueprint) -> list[str]:
    lines = []
    for name, role in blueprint.config.roles.items():
        grants = [count(engine_cpus(blueprint, role), "CPU"), format_size(engine_memory(blueprint, role))]
        devices = [] if blueprint.on_cpu else [count(role.shape.engine_ranks, "device")]
        lines.append(
            f"{name}: {count(role.shape.replicas, 'engine')}, each with {', '.join(devices + grants)}"
        )
    if not blueprint.model.assumed:
        choices = (choice for choice in blueprint.config.notes.choices if choice.subject == "max-model-len")
        lines += [f"{choice.subject}: {choice.value} ({choice.reason})" for choice in choices]
    transfer = blueprint.connector.transfer
    if blueprint.connector.transfers_kv:
        lines.append(
            f"transfer: {transfer.connector}" + (f", UCX_TLS={transfer.ucx_tls}" if transfer.ucx_tls else "")
        )
    port = network.service_port(blueprint)
    return [*lines, f"once it is ready: {_kubectl(blueprint)} port-forward service/{blueprint.name} {port}"]


def _kubectl(blueprint: Blueprint) -> str:
    namespace = blueprint.spec.namespace
    return shlex.join(["kubectl", *(["-n", namespace] if namespace else [])])
