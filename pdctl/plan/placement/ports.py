"""Ports. Each role counts up from its own base, so that one role's replicas never move another's."""

from pdctl.errors import BadInputError
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.result import Site
from pdctl.topology.schema import Role

PROXY_PORT = 8000
ENGINE_PORTS: dict[Role, int] = {"prefill": 8100, "decode": 8200, "unified": 8300}
_LAST_PORT = 65535


class Ports:
    def __init__(self, site: Site, proxy_port: int | None) -> None:
        self._taken = set(site.neighbour_ports)
        self.proxy = self._take(PROXY_PORT, 1)[0] if proxy_port is None else proxy_port
        self._taken |= {self.proxy, *site.busy_ports}

    def engine(self, role: Role) -> int:
        return self._take(ENGINE_PORTS[role], 1)[0]

    def side(self, role: Role, connector: KvConnector, number: int) -> tuple[int, ...]:
        return self._take(connector.side_ports[role], number) if number else ()

    def _take(self, base: int, number: int) -> tuple[int, ...]:
        for first in range(base, _LAST_PORT - number + 2):
            if self._taken.isdisjoint(run := range(first, first + number)):
                self._taken.update(run)
                return tuple(run)
        raise BadInputError(f"no port from {base} up is free", "Stop some servers.")
