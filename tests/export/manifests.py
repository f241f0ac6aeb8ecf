"""Exports for tests, and ways to look into them."""

import json
from dataclasses import dataclass, replace
from functools import cache

import yaml

from pdctl.engine.model import Model
from pdctl.export.kubernetes.render import export_kubernetes
from pdctl.topology.load import load_topology, shipped_configs
from tests.export.cluster import resolve

IMAGE = "registry.example.com/pdctl:1"
LAYOUTS = ("pod", "split")
AWKWARD = 'it\'s "q" $HOME $(HOME) $$ ${X} 100% %h `id` \\n ; #\nsecond: line\u2028é'

SHIPPED = {f"{path.stem}-{layout}": (path.stem, layout) for path in shipped_configs() for layout in LAYOUTS}
_EVERYTHING = (
    *("namespace=default", "replicas=2", "pull_secrets=[login]", "rdma=rdma/ib", "service_type=NodePort"),
    *("model_cache={size: 100GiB, storage_class: fast}", "groups=[992]", "tolerations=[nvidia.com/gpu]"),
    *("node_selector={pool: y}", "labels={team: 1e3}", f"annotations={json.dumps({'a.io/note': AWKWARD})}"),
)
_SELECTOR = 'device.attributes["gpu.intel.com"].pciId == "0xe211"'
_VARIANTS = {
    "xpu-dra": ("xpu-pair", "kubernetes.devices.mode=dra", f"kubernetes.devices.selector={_SELECTOR}"),
    "cuda-dra": ("cuda-pair", "kubernetes.devices.mode=dra"),
    "rocm-dra": ("rocm-pair", "kubernetes.devices.mode=dra"),
    "ascend-dra": ("ascend-pair", "kubernetes.devices={mode: dra, device_class: npu.example.com}"),
    "everything": ("cuda-pair", *(f"kubernetes.{setting}" for setting in _EVERYTHING)),
    "awkward": (
        "2p2d",
        f"name=8B_{'Long.' * 11}",
        "model=/data/it's $(a) 100%",
        f"engine.env.NOTE={AWKWARD}",
    ),
    "tls": ("one-socket", "proxy={tls_cert_file: /etc/tls.pem, allowed_origins: ['https://a.example']}"),
    "disk-cache": ("one-socket", "cache.disk=50GiB"),
    "secrets": ("one-socket", "engine.args.hf-token=abc", "proxy.api_key_file=/etc/key"),
}
CASES = SHIPPED | {
    f"{name}-{layout}": (config, layout, *settings)
    for name, (config, *settings) in _VARIANTS.items()
    for layout in LAYOUTS
}


@dataclass
class Exported:
    text: str
    warnings: str
    notes: str

    def __post_init__(self):
        self.objects = list(yaml.load_all(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))

    def of_kind(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    @property
    def templates(self):
        return [deployment["spec"]["template"] for deployment in self.of_kind("Deployment")]

    @property
    def containers(self):
        return {item["name"]: item for template in self.templates for item in template["spec"]["containers"]}

    def flag(self, container, name, secrets=None):
        argv, _ = resolve(self.containers[container], secrets=secrets)
        return argv[argv.index(name) + 1]

    def env(self, container, secrets=None):
        return resolve(self.containers[container], secrets=secrets)[1]

    def kv_config(self, container):
        return json.loads(self.flag(container, "--kv-transfer-config"))

    def volumes(self):
        return {volume["name"]: volume for volume in self.templates[0]["spec"]["volumes"]}


def export(config, layout="pod", *settings, **model_changes):
    """For a model of a billion parameters, whatever its name, so with no network."""
    topology = load_topology(
        config, None, [f"kubernetes={{layout: {layout}, pdctl_image: '{IMAGE}'}}", *settings]
    )
    model = Model(
        topology.model, None, "LlamaForCausalLM", 10**9, "bfloat16", 16, 32, 8, 64, 8192, 2048, 32000
    )
    result = export_kubernetes(topology, replace(model, **model_changes))
    return Exported(result.text, "\n".join(result.warnings), "\n".join(result.notes))


@cache
def export_case(name):
    """Shared between tests, so not to be changed."""
    return export(*CASES[name])
