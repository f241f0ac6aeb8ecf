"""The planner's config for a cluster, and what every object is built from."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from pdctl import __version__
from pdctl.engine.environment import Engine
from pdctl.engine.model import Model, Version
from pdctl.engine.versions import assumed_engine, default_release
from pdctl.errors import BadInputError
from pdctl.export.kubernetes.portable import cluster_platform, is_local, portable
from pdctl.export.kubernetes.secrets import Secrets
from pdctl.export.kubernetes.text import Object, object_name, present
from pdctl.export.kubernetes.vendors import VENDORS, Vendor
from pdctl.plan.command.result import DeploymentConfig
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.notes import Notes
from pdctl.plan.planner import plan_roles
from pdctl.plan.result import Site
from pdctl.topology.kubernetes import KubernetesSpec
from pdctl.topology.schema import PlatformName, Topology

# Inside the containers.
FILES_DIR = "/pdctl"
CACHE_DIR = "/model-cache"
MODEL_DIR = "/model"
HOME_DIR = "/home/engine"
KV_DIR = "/dev/shm/pdctl-kv"  # the connector makes it, with mode 700
TLS_DIR = "/etc/pdctl/tls"
ANY_ADDRESS = "0.0.0.0"

ARCH_LABEL = "kubernetes.io/arch"
COMPONENT = "app.kubernetes.io/component"


@dataclass(frozen=True)
class Blueprint:
    name: str
    topology: Topology
    model: Model
    config: DeploymentConfig
    pdctl_image: str
    engine_image: str
    node_selector: dict[str, str]  # for the engines' pods
    uses_pod_address: bool
    secrets: Secrets

    @property
    def spec(self) -> KubernetesSpec:
        return self.topology.kubernetes

    @property
    def connector(self) -> KvConnector:
        return self.config.connector

    @property
    def vendor(self) -> Vendor:
        return VENDORS[self.config.platform]

    @property
    def is_split(self) -> bool:
        return self.spec.layout == "split"

    @property
    def on_cpu(self) -> bool:
        return self.config.platform == "cpu"

    @property
    def rdma(self) -> str | None:
        return self.spec.rdma if self.is_split else None

    @property
    def cache_claim(self) -> str | None:
        cache = self.spec.model_cache
        return cache.claim or (f"{self.name}-models" if cache.size else None)

    @property
    def disk_claim(self) -> str | None:
        return (self.spec.disk_cache.claim or f"{self.name}-kv") if self.connector.disk_cache else None

    @property
    def usage_claim(self) -> str | None:
        """Only on request: in a cluster without a fit class, a claim would keep the proxy from starting."""
        usage = self.spec.usage
        return usage.claim or (f"{self.name}-usage" if usage.storage_class else None)

    @property
    def tls_secret(self) -> str | None:
        return f"{self.name}-tls" if self.topology.proxy.tls_cert_file else None

    def selector(self, component: str | None = None) -> dict[str, str]:
        return present(
            {"app.kubernetes.io/name": "pdctl", "app.kubernetes.io/instance": self.name, COMPONENT: component}
        )

    def labels(self, component: str | None = None) -> dict[str, str]:
        standard = {"app.kubernetes.io/version": __version__, "app.kubernetes.io/managed-by": "pdctl"}
        return {**standard, **self.spec.labels, **self.selector(component)}

    def object(self, api: str, kind: str, name: str, component: str | None, spec: Object) -> Object:
        metadata = present({"name": name, "namespace": self.spec.namespace, "labels": self.labels(component)})
        return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def require_image(topology: Topology) -> str:
    if not topology.kubernetes.pdctl_image:
        raise BadInputError(
            "kubernetes.pdctl_image is not set, and no registry has an image of pdctl",
            "In pdctl's source folder, run `docker build -t REGISTRY/pdctl:TAG .` and push it. "
            "Then pass --set kubernetes.pdctl_image=REGISTRY/pdctl:TAG.",
        )
    return topology.kubernetes.pdctl_image


def draw_blueprint(topology: Topology, model: Model, notes: Notes) -> Blueprint:
    spec, name = topology.kubernetes, object_name(topology.name)
    platform = cluster_platform(topology, notes)
    topology = portable(topology, platform, notes)
    arch = "aarch64" if spec.node_selector.get(ARCH_LABEL) == "arm64" else "x86_64"
    version = VENDORS[platform].version or default_release(platform, arch)
    image = spec.engine_image or f"{VENDORS[platform].repository}:v{version}"
    split = spec.layout == "split"

    site = Site(kv_dir=KV_DIR, connector_dir=FILES_DIR)
    if split:
        site = replace(site, listen_host=ANY_ADDRESS, side_channel_host=None, interface=None, same_host=False)
    if platform == "ascend":
        site = replace(site, side_channel_host=None, interface="eth0")
    # Only a commit means the same in a pod as on this machine.
    references = {each: Version(known.commit) for each, known in model.references.items()}
    path = _model_path(topology, notes)
    model = replace(model, path=path, version=Version(model.version.commit), references=references)
    config = plan_roles(topology, _engine(platform, image, version, notes), model, site, arch)
    return Blueprint(
        name=name,
        topology=topology,
        model=model,
        config=config,
        pdctl_image=require_image(topology),
        engine_image=image,
        node_selector=_node_selector(spec, platform, notes),
        uses_pod_address=site.side_channel_host is None,
        secrets=Secrets(spec.secret or f"{name}-secrets"),
    )


def _node_selector(spec: KubernetesSpec, platform: PlatformName, notes: Notes) -> dict[str, str]:
    """An image's tag covers both architectures, so a release that fails on Arm must be kept off it."""
    suits_both = default_release(platform, "x86_64") == default_release(platform, "aarch64")
    if suits_both or spec.engine_image or ARCH_LABEL in spec.node_selector:
        return dict(spec.node_selector)
    notes.assume(f"the nodes are x86; for Arm, put `{ARCH_LABEL}: arm64` under kubernetes.node_selector")
    return {**spec.node_selector, ARCH_LABEL: "amd64"}


def _engine(platform: PlatformName, image: str, usual_version: str, notes: Notes) -> Engine:
    """The tag of an official image tells its vLLM."""
    tag = re.search(r"(?:^|/)vllm-(?:openai(?:-cpu|-xpu|-rocm)?|ascend):v(\d+\.\d+\.\d+)", image)
    if not tag:
        notes.assume(f"kubernetes.engine_image has vLLM {usual_version}, and `python3` on its PATH runs it")
    return assumed_engine(platform, tag[1] if tag else usual_version)


def _model_path(topology: Topology, notes: Notes) -> str | None:
    if not is_local(topology.model):
        return None
    if claim := topology.kubernetes.model_cache.claim:
        folder = PurePosixPath(topology.model).name
        notes.warn(f"the model is a local folder: copy it to {folder!r} at the top of the claim {claim}")
        return f"{CACHE_DIR}/{folder}"
    notes.warn(
        "the model is a local folder, so every node needs it at the same path; "
        "or put it in a claim, and set kubernetes.model_cache.claim"
    )
    return MODEL_DIR
