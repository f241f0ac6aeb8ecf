"""The `kubernetes` section of the topology file, which only `pdctl export kubernetes` reads."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pdctl.topology.binding import ReadWith, read_mapping, read_texts
from pdctl.topology.section import LIST, Seconds, Section, Size

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = rf"(?=[^/]{{1,253}}(?:/|$)){_LABEL}(?:\.{_LABEL})*"
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_IMAGE = r"[a-z0-9][a-z0-9._:/-]{0,254}(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?"


def _shaped(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


Image = Annotated[str, _shaped(_IMAGE, "an image, such as registry.example.com/team/pdctl:1")]
Namespace = Annotated[str, _shaped(_LABEL, "up to 63 lower-case letters, digits or '-'")]
ObjectName = Annotated[str, _shaped(_DOMAIN, "a Kubernetes name of lower-case letters, digits, '-' or '.'")]
Resource = Annotated[str, _shaped(f"{_DOMAIN}/{_WORD}", "a resource with its domain, such as nvidia.com/gpu")]
Key = Annotated[str, _shaped(f"(?:{_DOMAIN}/)?{_WORD}", "a key such as example.com/team")]
LabelValue = Annotated[str, _shaped(f"(?:{_WORD})?", "up to 63 letters, digits, '-', '_' or '.'")]
Labels = Annotated[dict[Key, LabelValue], ReadWith(read_mapping)]
Id = Annotated[int, Field(ge=0, lt=2**31)]


class ContainerSpec(Section):
    cpus: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Whole CPUs for each container; a hardware thread counts as one. Unset: pdctl chooses."""
    memory: Size | None = None
    """Memory for each container. Unset: pdctl sizes it."""


class DevicesSpec(Section):
    mode: Literal["plugin", "dra"] = "plugin"
    """Ask for accelerators as a device plugin's resource, or by DRA claims (Kubernetes 1.34)."""
    resource: Resource | None = None
    """The device plugin's resource. Unset: the platform's usual one."""
    device_class: ObjectName | None = None
    """The DeviceClass for DRA. Unset: the platform's usual one."""
    selector: Annotated[str, Field(min_length=1, max_length=10240)] | None = None
    """A CEL expression that each claimed device must meet."""


class ModelCacheSpec(Section):
    claim: ObjectName | None = None
    """An existing PersistentVolumeClaim for downloaded models. Unset: each pod downloads its own."""
    size: Size | None = None
    """Create the claim, with this size."""
    storage_class: ObjectName | None = None
    """The class of a created claim. Unset: the cluster's default."""


class DiskCacheSpec(Section):
    claim: ObjectName | None = None
    """An existing PersistentVolumeClaim. Unset: the export creates one that holds `cache.disk`."""
    storage_class: ObjectName | None = None
    """The class of a created claim. Unset: the cluster's default."""


class UsageSpec(Section):
    claim: ObjectName | None = None
    """An existing PersistentVolumeClaim."""
    storage_class: ObjectName | None = None
    """Create the claim, of this class. With neither key, the figures end with the proxy's pod."""


class KubernetesSpec(Section):
    layout: Literal["pod", "split"] = "pod"
    """`pod` puts engines and proxy in one pod; `split` gives each role its own Deployment."""
    pdctl_image: Image | None = None
    """An image built from pdctl's Dockerfile. Export needs it."""
    engine_image: Image | None = None
    """An image with vLLM. Unset: the platform's official one, at a pinned version."""
    pull_secrets: Annotated[tuple[ObjectName, ...], LIST] = ()
    """Secrets that hold registry logins."""
    namespace: Namespace | None = None
    """The objects' namespace. Unset: kubectl's."""
    replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """Copies of the pod in the `pod` layout, or of the proxy in `split`."""
    secret: ObjectName | None = None
    """The Secret with `HF_TOKEN`, `PDCTL_API_KEY` and other secret values. Unset: `NAME-secrets`."""
    prefill: ContainerSpec = ContainerSpec()
    """What each prefill engine is granted."""
    decode: ContainerSpec = ContainerSpec()
    """What each decode engine is granted."""
    unified: ContainerSpec = ContainerSpec()
    """What each unified engine is granted."""
    proxy: ContainerSpec = ContainerSpec()
    """What the proxy is granted."""
    devices: DevicesSpec = DevicesSpec()
    """How accelerators are asked for."""
    rdma: Resource | None = None
    """In `split`, the resource that grants an RDMA device, such as `rdma/ib`. Unset: KV goes by TCP."""
    dns_ttl: Seconds = 30
    """In `split`, how long the cluster's DNS keeps an answer. An engine that is going stays that long."""
    model_cache: ModelCacheSpec = ModelCacheSpec()
    """Where models are kept."""
    disk_cache: DiskCacheSpec = DiskCacheSpec()
    """Where KV on disk is kept."""
    usage: UsageSpec = UsageSpec()
    """Where the record of usage is kept."""
    shm: Size | None = None
    """The size of /dev/shm in each pod with engines. Unset: pdctl sizes it."""
    user: Id | None = None
    """The engines' user id. Unset: 2000, or root on Ascend and with RDMA."""
    groups: Annotated[tuple[Id, ...], LIST] = ()
    """More group ids for the engines, such as the nodes' `render` group."""
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The type of the Service in front of the proxy."""
    node_selector: Labels = Field(default={})
    """Labels that a node must have to run engines."""
    tolerations: Annotated[tuple[Key, ...], LIST] = ()
    """The keys of node taints that engines tolerate."""
    labels: Labels = Field(default={})
    """More labels for every object."""
    annotations: Annotated[dict[Key, str], ReadWith(read_texts)] = Field(default={})
    """Annotations for the pods with engines, such as a second network."""
