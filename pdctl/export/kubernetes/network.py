"""The Services, and the policies that leave only the proxy reachable."""

from collections.abc import Iterator

from pdctl.export.kubernetes.blueprint import COMPONENT, Blueprint
from pdctl.export.kubernetes.containers import PROXY_PORT
from pdctl.export.kubernetes.text import Object
from pdctl.export.kubernetes.workloads import ALL_IN_ONE, ENGINE_PORT


def service_port(blueprint: Blueprint) -> int:
    return blueprint.topology.proxy.port or PROXY_PORT


def _front(blueprint: Blueprint) -> str:
    return "proxy" if blueprint.is_split else ALL_IN_ONE


def services(blueprint: Blueprint) -> Iterator[Object]:
    def service(name: str, component: str, port: int, **fields: str) -> Object:
        scheme = blueprint.topology.proxy.scheme if component == _front(blueprint) else "http"
        ports = [{"name": scheme, "port": port, "targetPort": "http", "appProtocol": scheme}]
        spec = {**fields, "selector": blueprint.selector(component), "ports": ports}
        return blueprint.object("v1", "Service", name, component, spec)

    yield service(
        blueprint.name, _front(blueprint), service_port(blueprint), type=blueprint.spec.service_type
    )
    if blueprint.is_split:
        for role in blueprint.config.roles:
            yield service(f"{blueprint.name}-{role}", role, ENGINE_PORT, clusterIP="None")


def policies(blueprint: Blueprint) -> Iterator[Object]:
    def policy(name: str, pods: Object, *rules: Object) -> Object:
        spec = {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [*rules]}
        return blueprint.object("networking.k8s.io/v1", "NetworkPolicy", name, None, spec)

    front = {"matchLabels": blueprint.selector(_front(blueprint))}
    yield policy(blueprint.name, front, {"ports": [{"protocol": "TCP", "port": PROXY_PORT}]})
    if blueprint.is_split:
        roles = {"key": COMPONENT, "operator": "In", "values": [*blueprint.config.roles]}
        engines = {"matchLabels": blueprint.selector(), "matchExpressions": [roles]}
        yield policy(
            f"{blueprint.name}-engines",
            engines,
            {"from": [{"podSelector": front}], "ports": [{"protocol": "TCP", "port": ENGINE_PORT}]},
            # UCX and Mooncake pick their ports at random.
            {"from": [{"podSelector": engines}]},
        )
