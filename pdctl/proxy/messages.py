"""What the supervisor and its proxy tell each other. Each travels as a JSON object of its fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineEntry:
    name: str
    role: str
    url: str
    epoch: int = 0  # rises each time that the engine is let in
    draining: bool = False  # it takes no new work, and its removal will be a planned one
    adapters: tuple[str, ...] = ()  # when these change, the proxy asks the engine for its models again
    # Engines pair, and resume each other's streams, only if this is equal. Among several, the one with the
    # most usable decodes (and then prefills) takes all new requests.
    fingerprint: str = ""
    connector: str = ""  # its connector's `proxy_protocol`; empty for the proxy's own setting


@dataclass(frozen=True)
class EngineTable:
    """PUT /engines."""

    engines: tuple[EngineEntry, ...]
    min_split_tokens: int | None = None
    degraded: bool = False
    # True throughout a planned change: a role then serves whole requests even with `fallback: false`.
    upgrading: bool = False


@dataclass(frozen=True)
class EngineReport:
    name: str
    epoch: int
    ejected: bool = False
    reason: str = ""
    in_flight: int = 0
    leases: int = 0  # those of `in_flight` for which it only holds blocks


@dataclass(frozen=True)
class ProxyReport:
    """GET /state."""

    in_flight: int = 0
    queued: int = 0
    missing_handles: int = 0
    fallbacks: int = 0
    engines: tuple[EngineReport, ...] = ()
