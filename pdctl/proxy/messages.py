"""What the supervisor and its proxy tell each other. Each travels as a JSON object of its fields.

    PUT /engines      an EngineTable. The first one lets clients in.
    PUT /credentials  the fields of Credentials: clients' keys, the engines' key and the certificate.
    PUT /settings     the object that `--settings` takes. The address, and whether there is TLS, can't change.
    POST /drain       refuses new requests.
    GET /state

Each is answered with a ProxyReport once it holds, also on connections that are already open. A 400 means
that nothing has changed. A dismissed proxy serves its open connections, so it needs each PUT too.

`pdctl top` reads GET /activity?since=SLOT on the same socket.

A proxy is dismissed with SIGTERM, and ends with its last request. A second SIGTERM, or one after /drain,
cuts its requests. Proxies whose control sockets share a folder add up each other's counters through it.
"""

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
    partners: tuple[str, ...] | None = None  # the decodes that a prefill may hand over to; None for all


@dataclass(frozen=True)
class EngineTable:
    """PUT /engines."""

    engines: tuple[EngineEntry, ...]
    min_split_tokens: int | None = None
    degraded: bool = False
    # True throughout a planned change: a role then serves whole requests even with `fallback: false`.
    upgrading: bool = False
    # While a planned change leaves no usable engine, requests wait this much longer than for a first token.
    restart_seconds: float = 0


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
    """GET /state. A supervisor of release 0.1 may be the reader, and would stop at a new field."""

    in_flight: int = 0
    queued: int = 0
    missing_handles: int = 0
    fallbacks: int = 0
    engines: tuple[EngineReport, ...] = ()
