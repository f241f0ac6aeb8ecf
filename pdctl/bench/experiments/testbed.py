"""Trying variants of one topology on one machine."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from pdctl.bench.loadgen.server import BenchServer
from pdctl.host.machine import Host
from pdctl.plan.result import Plan
from pdctl.topology.schema import PLACEMENT_KEYS, LendingSpec, RoleSpec, Topology, TransferSpec


class Testbed(Protocol):
    @property
    def host(self) -> Host: ...

    def plan(self, topology: Topology) -> Plan:
        """Raises BadInputError for what this machine or this model does not allow."""

    def serve(self, topology: Topology) -> AbstractContextManager[BenchServer]:
        """Starts it, and takes it down on exit."""


def lone_engine(server: BenchServer) -> BenchServer:
    """Any engine serves whole requests, so one of them shows both costs, without the proxy's routing."""
    assert server.deployment
    return replace(server, url=server.deployment.instances[-1].url, headers={})


def placed(spec: RoleSpec, plan: Plan, ids: tuple[int, ...], replicas: int, ranks: int | None) -> RoleSpec:
    """`spec` on these devices, or on these CPUs if `plan` uses no device."""
    where = {"cpus" if plan.platform == "cpu" else "devices": tuple(sorted(set(ids)))}
    return spec.model_copy(
        update={**dict.fromkeys(PLACEMENT_KEYS), **where, "replicas": replicas, "tensor_parallel": ranks}
    )


def hardware(plan: Plan) -> tuple[int, ...]:
    """All the devices that the plan uses, or else all its CPUs."""
    on_cpu = plan.platform == "cpu"
    return tuple(sorted({unit for i in plan.instances for unit in (i.cpus if on_cpu else i.devices)}))


def unsplit(
    topology: Topology, plan: Plan, ids: tuple[int, ...], replicas: int, ranks: int | None
) -> Topology:
    """Keeps the settings that both roles share: one role's own would slow the other half of the work."""
    specs = list(topology.roles.values())
    first, last = specs[0], specs[-1]
    common = RoleSpec(
        args={key: value for key, value in first.args.items() if (key, value) in last.args.items()},
        env={key: value for key, value in first.env.items() if (key, value) in last.env.items()},
        kv_cache=last.kv_cache,
    )
    roles = {"prefill": None, "decode": None, "unified": placed(common, plan, ids, replicas, ranks)}
    return topology.model_copy(update={**roles, "transfer": TransferSpec(), "lending": LendingSpec()})
