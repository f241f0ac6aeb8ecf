"""Ports. Each role counts up from its own base, so that one role's replicas never move another's."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError
from pdctl.plan.command.result import EngineConfig
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.notes import Notes
from pdctl.plan.result import Site
from pdctl.topology.schema import Role, Topology

PROXY_PORT = 8000
ENGINE_PORTS: dict[Role, int] = {"prefill": 8100, "decode": 8200, "unified": 8300}
_LAST_PORT = 65535
_EVENTS, _EVENTS_ENDPOINT = "kv-events-config", "tcp://*:5557"


class Ports:
    def __init__(self, site: Site, topology: Topology, roles: Mapping[Role, EngineConfig]) -> None:
        given, proxy_port = _given_ports(site, topology, roles), topology.proxy.port
        self._given: dict[str, Iterator[int]] = {key: iter(run) for key, run in given.items()}
        self._taken = set(site.neighbour_ports).union(*given.values())
        self.proxy = self.take(PROXY_PORT, 1)[0] if proxy_port is None else proxy_port
        self._taken |= {self.proxy, *site.busy_ports}

    def engine(self, role: Role) -> int:
        return self._next(f"{role}.port", ENGINE_PORTS[role], 1)[0]

    def side(self, role: Role, connector: KvConnector, number: int) -> tuple[int, ...]:
        return self._next(f"{role}.side_port", connector.first_side_port(role), number) if number else ()

    def _next(self, key: str, base: int, number: int) -> tuple[int, ...]:
        return tuple(islice(self._given[key], number)) if key in self._given else self.take(base, number)

    def take(self, base: int, number: int) -> tuple[int, ...]:
        """The first run of free ones from `base` up."""
        for first in range(base, _LAST_PORT - number + 2):
            if self._taken.isdisjoint(run := range(first, first + number)):
                self._taken.update(run)
                return tuple(run)
        raise BadInputError(f"no port from {base} up is free", "Stop some servers.")


def _given_ports(site: Site, topology: Topology, roles: Mapping[Role, EngineConfig]) -> dict[str, range]:
    """By the topology's key. Firewalls and scrapers count on these, so a taken one is refused."""
    holders = dict.fromkeys(site.busy_ports - site.freed_ports, "another program")
    holders |= dict.fromkeys(site.neighbour_ports - site.freed_ports, "another deployment")
    holders[topology.proxy.port or 0] = "`proxy.port`"
    given = {}
    for role, config in roles.items():
        spec = topology.roles[role]
        for name, first, each in (
            ("port", spec.port, 1),
            ("side_port", spec.side_port, config.side_port_count),
        ):
            if first is None:
                continue
            key = f"{role}.{name}"
            given[key] = range(first, first + each * config.shape.replicas)
            for port in given[key]:
                if port in holders or port > _LAST_PORT:
                    fault = f"is taken by {holders[port]}" if port in holders else "does not exist"
                    raise BadInputError(
                        f"`{key}: {first}` needs port {port}, which {fault}",
                        f"Choose another `{key}`, or leave it out to get free ports.",
                    )
                holders[port] = f"`{key}`"
    return given


def event_ports(settings: EngineSettings) -> dict[str, int]:
    """The ports at which an engine with these flags listens for subscribers to its KV events, by key."""
    config = settings.get(_EVENTS)
    if not isinstance(config, Mapping) or not config.get("enable_kv_cache_events"):
        return {}
    endpoints = {
        "endpoint": config.get("endpoint", _EVENTS_ENDPOINT),
        "replay_endpoint": config.get("replay_endpoint"),
    }
    matches = {key: re.fullmatch(r"tcp://\*:([1-9]\d{0,4})", str(text)) for key, text in endpoints.items()}
    return {key: int(match[1]) for key, match in matches.items() if match}


def with_own_event_ports(
    settings: EngineSettings, engine: str, ports: Ports, notes: Notes
) -> tuple[EngineSettings, list[int]]:
    """Each data-parallel rank publishes on the named port plus its rank."""
    moved, taken = {}, list[int]()
    for key, wanted in event_ports(settings).items():
        first, *_ = run = ports.take(wanted, settings.get("data-parallel-size") or 1)
        taken += run
        if first != wanted:
            moved[key] = f"tcp://*:{first}"
            notes.warn(f"{engine} has its KV events on port {first}, since {wanted} is taken")
    return settings.with_flags({_EVENTS: settings.get(_EVENTS) | moved}) if moved else settings, taken
