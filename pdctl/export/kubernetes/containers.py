"""The three kinds of container: engine, proxy, and the one that brings pdctl's files to the engines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdctl.connector import guard
from pdctl.errors import refuse_all
from pdctl.export.in_image.pdctl_hooks import WRITES_VARIABLE
from pdctl.export.kubernetes.blueprint import ANY_ADDRESS, CACHE_DIR, FILES_DIR, HOME_DIR, TLS_DIR, Blueprint
from pdctl.export.kubernetes.portable import DISK_DIR
from pdctl.export.kubernetes.resources import engine_cpus, engine_resources, proxy_resources
from pdctl.export.kubernetes.text import Object, present
from pdctl.export.stage import HOOKS, LAUNCHER
from pdctl.plan.command.canary import prove_flags, ranks_flag, step_to_cross
from pdctl.plan.command.fingerprint import with_alias
from pdctl.plan.command.proxy import proxy_flags, proxy_settings
from pdctl.plan.command.result import EngineConfig
from pdctl.plan.inputs.engine_key import GUARD, KEY_VARIABLE
from pdctl.plan.inputs.owned import conflicts
from pdctl.proxy.settings import API_KEY_VARIABLE
from pdctl.proxy.usage import store
from pdctl.topology.schema import Role

PROXY_PORT = 8000
USAGE_DIR = "/var/lib/pdctl"
USER = 2000  # `vllm` in the images that have such a user
DISK_MOUNT: Object = {"name": "disk-cache", "mountPath": DISK_DIR}

_ENDPOINT_SECONDS = 5  # for the nodes to stop sending new connections to a pod that is going
_LOOKUP_SECONDS = 5  # for the proxy to look names up again
_EXIT_SECONDS = 30  # the hook's wait for the disk cache comes out of these


@dataclass(frozen=True)
class PodEngine:
    """One engine's place in its pod."""

    name: str
    config: EngineConfig
    port: int
    side_ports: Sequence[int]


def engine_user(blueprint: Blueprint) -> int:
    # An added capability does nothing for other users.
    return blueprint.spec.user if blueprint.spec.user is not None else 0 if _capabilities(blueprint) else USER


def _capabilities(blueprint: Blueprint) -> list[str]:
    """RDMA pins memory, and an NPU's device files belong to the driver's own user."""
    return ["IPC_LOCK"] * bool(blueprint.rdma) + ["DAC_OVERRIDE"] * (blueprint.config.platform == "ascend")


def _security(user: int, added: Sequence[str] = (), *, read_only: bool = True) -> Object:
    return {
        "runAsNonRoot": user != 0,
        "runAsUser": user,
        "runAsGroup": user,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": read_only,
        "capabilities": present({"drop": ["ALL"], "add": [*added] if user == 0 else []}),
    }


def _drain_seconds(blueprint: Blueprint) -> tuple[int, int]:
    """The least and the most that an engine stays: new work comes until the proxy has heard that it goes."""
    least = math.ceil(blueprint.spec.dns_ttl) + _LOOKUP_SECONDS if blueprint.is_split else _ENDPOINT_SECONDS
    return least, least + math.ceil(blueprint.topology.supervisor.drain_timeout)


def grace_seconds(blueprint: Blueprint) -> int:
    return _drain_seconds(blueprint)[1] + _EXIT_SECONDS


def _probes(ready: Object, live: Object, start_seconds: float) -> Object:
    def probe(action: Object, period: int, failures: int) -> Object:
        return {**action, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}

    return {
        "startupProbe": probe(live, 5, math.ceil(start_seconds / 5)),
        "readinessProbe": probe(ready, 5, 3),
        "livenessProbe": probe(live, 15, 4),
    }


def _progress_probe(port: int, seconds: int) -> Object:
    """The hook itself waits out a slow step, so one failure is enough."""
    limits = {"periodSeconds": 60, "timeoutSeconds": seconds + 60, "failureThreshold": 1}
    return {**_hook("progress", port, seconds), **limits}


def _http(path: str, *, has_tls: bool = False) -> Object:
    return {"httpGet": {"path": path, "port": "http", **({"scheme": "HTTPS"} if has_tls else {})}}


def _hook(*words: object) -> Object:
    return {"exec": {"command": ["python3", "-IS", f"{FILES_DIR}/{HOOKS}", *map(str, words)]}}


def files_container(blueprint: Blueprint) -> Object:
    plugin = ["--nixl-plugin"] if blueprint.on_cpu and blueprint.connector.uses_nixl else []
    return {
        "name": "pdctl-files",
        "image": blueprint.pdctl_image,
        "command": ["python3", "-m", "pdctl.export.stage", FILES_DIR, *plugin],
        "resources": proxy_resources(blueprint),
        "volumeMounts": [{"name": "pdctl", "mountPath": FILES_DIR}],
        "securityContext": _security(blueprint.spec.user or USER),
    }


def engine_container(
    blueprint: Blueprint, engine: PodEngine, mounts: Sequence[Object], claim: str | None
) -> Object:
    settings = engine.config.on_ports(engine.port, engine.side_ports)
    refuse_all(conflicts(engine.config.owned, settings).values())
    settings = with_alias(settings, blueprint.config.fingerprint_alias)
    python, *argv = (*engine.config.launcher, *settings.argv())
    env = settings.without("PYTHONPATH").env  # the launcher puts its folder in front of the image's own
    # torch asks for the user's name, and an image may have none for this id.
    env = {"HOME": HOME_DIR, "USER": "vllm", "HF_HOME": CACHE_DIR, **env}
    args, variables = blueprint.secrets.argv(argv)
    variables += blueprint.secrets.env({name: text for name, text in env.items() if name != KEY_VARIABLE})
    if KEY_VARIABLE in env:
        args += GUARD
        variables += _engine_key(blueprint)
    if "HF_TOKEN" not in env:
        variables.append(blueprint.secrets.optional("HF_TOKEN"))
    if blueprint.connector.disk_cache:
        variables.append({"name": WRITES_VARIABLE, "value": blueprint.connector.transfer.kv_dir})
    if blueprint.uses_pod_address:
        address = {"fieldRef": {"fieldPath": "status.podIP"}}
        variables += [{"name": name, "valueFrom": address} for name in blueprint.config.address_variables]

    launcher = [python, f"{FILES_DIR}/{LAUNCHER}", *_launcher_options(blueprint, engine.config), "--"]
    on_ascend = blueprint.config.platform == "ascend"
    # In the pod layout, engines listen on loopback, which the kubelet's own requests can't reach.
    health = _http("/health") if blueprint.is_split else _hook("health", engine.port)
    drain = _hook(
        "drain", engine.port, *_drain_seconds(blueprint), *([] if blueprint.is_split else [PROXY_PORT])
    )
    return {
        "name": engine.name,
        "image": blueprint.engine_image,
        # Ascend's image keeps its entry point, so that CANN's environment is set up.
        **({"args": launcher + args} if on_ascend else {"command": launcher, "args": args}),
        "env": variables,
        **({"ports": [{"name": "http", "containerPort": engine.port}]} if blueprint.is_split else {}),
        "resources": engine_resources(blueprint, engine.config, claim),
        "volumeMounts": [*mounts],
        **_probes(health, health, blueprint.topology.supervisor.start_timeout),
        "livenessProbe": _progress_probe(
            engine.port, math.ceil(blueprint.topology.supervisor.freeze_timeout)
        ),
        "lifecycle": {"preStop": drain},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # CANN and ROCm compile kernels into their own folders.
        "securityContext": _security(
            engine_user(blueprint),
            _capabilities(blueprint),
            read_only=blueprint.config.platform not in ("ascend", "rocm"),
        ),
    }


def _engine_key(blueprint: Blueprint) -> list[Object]:
    """The variables with the key that the topology gives its engines, if it gives one."""
    key = next(iter(blueprint.config.roles.values())).settings.env.get(KEY_VARIABLE)
    names = (KEY_VARIABLE, guard.KEY_VARIABLE) if key else ()
    return [{**blueprint.secrets.required(KEY_VARIABLE, str(key)), "name": name} for name in names]


def _launcher_options(blueprint: Blueprint, role: EngineConfig) -> list[str]:
    options = ["--nixl"] if blueprint.connector.uses_nixl else []
    if role.pool_bytes:
        options.append(f"--kv-dir={blueprint.connector.transfer.kv_dir}")
    if blueprint.on_cpu:
        options += [f"--cpus={engine_cpus(blueprint, role)}", f"--ranks={role.shape.engine_ranks}"]
    return options + (["--render-node"] if blueprint.vendor.render_groups else [])


def proxy_container(blueprint: Blueprint, engines: Mapping[Role, Sequence[str]]) -> Object:
    spec, secrets = proxy_settings(blueprint.config), blueprint.secrets
    has_tls = bool(blueprint.tls_secret)
    files = {"tls_cert_file": f"{TLS_DIR}/tls.crt", "tls_key_file": f"{TLS_DIR}/tls.key"} if has_tls else {}
    in_pod = spec.model_copy(update={"host": ANY_ADDRESS, "port": PROXY_PORT, "api_key_file": None, **files})
    # In `split` its pod lacks the volume.
    disk = None if blueprint.is_split else blueprint.connector.disk_cache
    mounts = [{"name": "tls", "mountPath": TLS_DIR, "readOnly": True}] * has_tls + [DISK_MOUNT] * bool(disk)
    mounts.append({"name": "usage", "mountPath": USAGE_DIR})
    args = [
        *("proxy", "--usage-file", f"{USAGE_DIR}/{store.FILE_NAME}"),
        *proxy_flags(in_pod, blueprint.connector.name, blueprint.topology.supervisor.drain_timeout, disk),
        *_prove_flags(blueprint),
    ]
    args += [f"--{role}={url}" for role, urls in engines.items() for url in urls]
    key = secrets.required(API_KEY_VARIABLE, "") if spec.api_key_file else secrets.optional(API_KEY_VARIABLE)
    return {
        "name": "proxy",
        "image": blueprint.pdctl_image,
        "command": ["pdctl"],
        "args": args,
        "env": [key, *_engine_key(blueprint)],
        "ports": [{"name": "http", "containerPort": PROXY_PORT}],
        "resources": proxy_resources(blueprint),
        "volumeMounts": mounts,
        **_probes(_http("/health", has_tls=has_tls), _http("/livez", has_tls=has_tls), 120),
        "lifecycle": {"preStop": {"sleep": {"seconds": _ENDPOINT_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # Only the engines' user can open the disk cache.
        "securityContext": _security(engine_user(blueprint) if disk else blueprint.spec.user or USER),
    }


def proxy_volumes(blueprint: Blueprint) -> list[Object]:
    tls = [{"name": "tls", "secret": {"secretName": blueprint.tls_secret}}] if blueprint.tls_secret else []
    claim = blueprint.usage_claim
    source: Object = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    return [*tls, {"name": "usage", **source}]


def _prove_flags(blueprint: Blueprint) -> list[str]:
    config = blueprint.config
    if not config.connector.transfers_kv:
        return []
    step = step_to_cross(config.roles["prefill"].step_tokens, config.platform)
    ranks = ranks_flag(config.connector.transfer, config.roles["decode"].shape.tensor_parallel)
    candidate = config.sized.candidate
    return [*prove_flags(candidate.dtype, step, candidate.inputs.lease_seconds), ranks]
