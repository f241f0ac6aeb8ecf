"""The Deployments of both layouts, with their volumes and claims."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import PurePosixPath

from pdctl.errors import BadInputError
from pdctl.export.kubernetes import containers
from pdctl.export.kubernetes.blueprint import CACHE_DIR, FILES_DIR, HOME_DIR, MODEL_DIR, Blueprint
from pdctl.export.kubernetes.containers import PodEngine
from pdctl.export.kubernetes.resources import shm_bytes
from pdctl.export.kubernetes.text import Object, present, quantity
from pdctl.plan.command.result import EngineConfig
from pdctl.topology.schema import Role
from pdctl.units import GIB

ENGINE_PORT = 8100
ALL_IN_ONE = "server"  # the pod layout's component
_PULL_SECONDS = 1800
_DISK_MARGIN = 1.15  # a filesystem takes some of a volume, and the cache leaves some free


def workloads(blueprint: Blueprint) -> list[Object]:
    roles = blueprint.config.roles
    if not blueprint.is_split:
        replicas = {
            f"{name}-{index}": role for name, role in roles.items() for index in range(role.shape.replicas)
        }
        pod_engines = _pod_engines(blueprint, replicas)
        urls = {
            name: [f"http://127.0.0.1:{m.port}" for m in pod_engines if m.config.role == name]
            for name in roles
        }
        pod = _engine_pod(blueprint, pod_engines, urls) | {"shareProcessNamespace": True}
        return [_deployment(blueprint, ALL_IN_ONE, blueprint.spec.replicas, pod)]
    engines = [
        _deployment(
            blueprint,
            name,
            role.shape.replicas,
            _engine_pod(blueprint, _pod_engines(blueprint, {name: role})),
        )
        for name, role in roles.items()
    ]
    urls = {name: [f"dns+http://{blueprint.name}-{name}:{ENGINE_PORT}"] for name in roles}
    proxy = {
        "containers": [containers.proxy_container(blueprint, urls)],
        "volumes": containers.proxy_volumes(blueprint),
        "securityContext": {"fsGroup": containers.USER} if blueprint.usage_claim else {},
    }
    return [*engines, _deployment(blueprint, "proxy", blueprint.spec.replicas, proxy)]


def _pod_engines(blueprint: Blueprint, engines: Mapping[str, EngineConfig]) -> list[PodEngine]:
    side_ports = count(blueprint.connector.pod_side_port)
    return [
        PodEngine(name, role, port, tuple(islice(side_ports, role.side_port_count)))
        for port, (name, role) in enumerate(engines.items(), ENGINE_PORT)
    ]


def _deployment(blueprint: Blueprint, component: str, replicas: int, pod: Object) -> Object:
    has_engines = component != "proxy"
    pod = {
        "automountServiceAccountToken": False,
        # A Service named `vllm` would set VLLM_PORT.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": containers.grace_seconds(blueprint),
        "imagePullSecrets": [{"name": name} for name in blueprint.spec.pull_secrets],
        **pod,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, **pod.get("securityContext", {})},
    }
    # A new engine needs the CPUs and the devices of the one that it replaces.
    update = {"maxSurge": 0, "maxUnavailable": 1} if has_engines else {"maxSurge": 1, "maxUnavailable": 0}
    annotations = blueprint.spec.annotations if has_engines else {}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": blueprint.selector(component)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": update},
        "progressDeadlineSeconds": math.ceil(blueprint.topology.supervisor.start_timeout) + _PULL_SECONDS,
        "template": {
            "metadata": present({"labels": blueprint.labels(component), "annotations": annotations}),
            "spec": present(pod),
        },
    }
    name = blueprint.name if component == ALL_IN_ONE else f"{blueprint.name}-{component}"
    return blueprint.object("apps/v1", "Deployment", name, component, spec)


def _engine_pod(
    blueprint: Blueprint, pod_engines: Sequence[PodEngine], urls: Mapping[Role, Sequence[str]] | None = None
) -> Object:
    """With `urls`, the pod has the proxy too."""
    spec, claims = blueprint.spec, _uses_claims(blueprint)
    volumes = list(_volumes(blueprint, pod_engines))
    mounts = [mount for mount, _ in volumes]
    engines = [
        containers.engine_container(blueprint, m, mounts, m.name if claims else None) for m in pod_engines
    ]
    security = {
        "fsGroup": containers.engine_user(blueprint) or containers.USER,
        "fsGroupChangePolicy": "OnRootMismatch",
        "supplementalGroups": [*(spec.groups or blueprint.vendor.render_groups)],
    }
    return {
        "nodeSelector": blueprint.node_selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in spec.tolerations],
        "securityContext": present(security),
        "resourceClaims": [
            {"name": engine.name, "resourceClaimTemplateName": f"{blueprint.name}-{engine.config.role}"}
            for engine in pod_engines
            if claims
        ],
        "initContainers": [containers.files_container(blueprint)],
        "containers": engines + ([containers.proxy_container(blueprint, urls)] if urls else []),
        "volumes": [{"name": mount["name"], **source} for mount, source in volumes]
        + (containers.proxy_volumes(blueprint) if urls else []),
    }


def _volumes(blueprint: Blueprint, pod_engines: Sequence[PodEngine]) -> Iterator[tuple[Object, Object]]:
    """Each volume's mount and source."""

    def mount(name: str, path: str, *, read_only: bool | None = None) -> Object:
        return present({"name": name, "mountPath": path, "readOnly": read_only})

    scratch: Object = {"emptyDir": {}}
    shm = quantity(shm_bytes(blueprint, [engine.config for engine in pod_engines]))
    claim = blueprint.cache_claim
    yield mount("pdctl", FILES_DIR, read_only=True), scratch
    yield mount("shm", "/dev/shm"), {"emptyDir": {"medium": "Memory", "sizeLimit": shm}}
    yield (
        mount("model-cache", CACHE_DIR),
        {"persistentVolumeClaim": {"claimName": claim}} if claim else scratch,
    )
    if claim := blueprint.disk_claim:
        yield containers.DISK_MOUNT, {"persistentVolumeClaim": {"claimName": claim}}
    yield mount("home", HOME_DIR), scratch
    yield mount("tmp", "/tmp"), scratch
    if blueprint.model.path == MODEL_DIR:
        folder = {"path": blueprint.topology.model, "type": "Directory"}
        yield mount("model", MODEL_DIR, read_only=True), {"hostPath": folder}
    for path in blueprint.connector.node_files:
        yield (
            mount(PurePosixPath(path).stem, path, read_only=True),
            {"hostPath": {"path": path, "type": "File"}},
        )


def _uses_claims(blueprint: Blueprint) -> bool:
    return not blueprint.on_cpu and blueprint.spec.devices.mode == "dra"


def device_claims(blueprint: Blueprint) -> Iterator[Object]:
    if not _uses_claims(blueprint):
        return
    devices = blueprint.spec.devices
    device_class = devices.device_class or blueprint.vendor.device_class
    if not device_class:
        raise BadInputError(
            f"DRA drivers for {blueprint.config.platform} have no usual DeviceClass",
            "Set kubernetes.devices.device_class to one that `kubectl get deviceclasses` lists.",
        )
    selectors = [{"cel": {"expression": devices.selector}}] if devices.selector else []
    for name, role in blueprint.config.roles.items():
        exactly = present(
            {"deviceClassName": device_class, "count": role.shape.engine_ranks, "selectors": selectors}
        )
        spec = {"spec": {"devices": {"requests": [{"name": "accelerator", "exactly": exactly}]}}}
        yield blueprint.object(
            "resource.k8s.io/v1", "ResourceClaimTemplate", f"{blueprint.name}-{name}", name, spec
        )


def cache_claims(blueprint: Blueprint) -> Iterator[Object]:
    spec, cache = blueprint.spec, blueprint.connector.disk_cache
    models, disk, usage = spec.model_cache, spec.disk_cache, spec.usage
    is_shared = blueprint.is_split or spec.replicas > 1
    if blueprint.usage_claim and not usage.claim:  # in `split`, a new proxy starts beside the old one
        yield _claim(blueprint, blueprint.usage_claim, GIB, usage.storage_class, is_shared=is_shared)
    if models.size and blueprint.cache_claim:
        yield _claim(blueprint, blueprint.cache_claim, models.size, models.storage_class, is_shared=is_shared)
    if cache and blueprint.disk_claim and not disk.claim:
        size = math.ceil(cache.limit_bytes * _DISK_MARGIN / GIB) * GIB
        pods = blueprint.config.roles["unified"].shape.replicas if blueprint.is_split else spec.replicas
        yield _claim(blueprint, blueprint.disk_claim, size, disk.storage_class, is_shared=pods > 1)


def _claim(
    blueprint: Blueprint, name: str, size: int, storage_class: str | None, *, is_shared: bool
) -> Object:
    spec = {
        "accessModes": ["ReadWriteMany" if is_shared else "ReadWriteOnce"],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": quantity(size)}},
    }
    return blueprint.object("v1", "PersistentVolumeClaim", name, None, present(spec))
