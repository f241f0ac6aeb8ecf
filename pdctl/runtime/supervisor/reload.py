"""Plan again for a running deployment."""

from dataclasses import replace

from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.result import Plan
from pdctl.proxy.credentials import read_credentials
from pdctl.runtime.handoff import Handoff
from pdctl.runtime.inputs import Inputs, survey
from pdctl.runtime.reconciler.events import PlanLoaded
from pdctl.runtime.supervisor import diff
from pdctl.runtime.system import storage


class Replanner:
    """It keeps the host as it was at the start: a fresh look would count our own memory as taken."""

    def __init__(self, handoff: Handoff) -> None:
        self._source, self._record = handoff.source, handoff.record
        # What each plan that the reconciler may hold was made from.
        self._origins: list[tuple[Plan, Inputs]] = [(handoff.plan, handoff.inputs)]

    def fallback(self) -> Plan | None:
        """The plan with a safer transfer, if there is one and it fits."""
        plan, inputs = self._origins[0]
        if not plan.transfer.has_fallback:
            return None
        inputs = replace(inputs, site=replace(inputs.site, host_buffer=True))
        try:
            self._origins.append((inputs.plan(), inputs))
        except PdctlError:
            return None
        return self._origins[-1][0]

    def load(self, current: Plan) -> PlanLoaded:
        if self._source is None or self._source.path is None:
            raise BadInputError(
                "this deployment was not started from a file", "Start it with `pdctl up -t FILE`."
            )
        old = next(inputs for plan, inputs in self._origins if plan is current)
        topology = self._source.load()
        diff.check_topologies(old.topology, topology)
        credentials, fresh = read_credentials(topology.proxy), survey(topology.name)
        # Ports that were passed over at the start still are, so that running engines keep theirs.
        site = replace(old.site, busy_ports=old.site.busy_ports | fresh.busy_ports | fresh.neighbour_ports)
        inputs = replace(old, topology=topology, site=site)
        plan = inputs.plan()
        diff.check_plans(current, plan)
        storage.grow(plan, self._record)
        self._origins = [(current, old), (plan, inputs)]
        return PlanLoaded(plan, credentials, tuple(diff.differences(old.topology, topology)))
