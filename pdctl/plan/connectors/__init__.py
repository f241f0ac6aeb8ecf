"""One module a KV connector."""

from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.connectors.custom import Custom
from pdctl.plan.connectors.mooncake import Mooncake
from pdctl.plan.connectors.nixl import Nixl
from pdctl.plan.connectors.none import NoConnector
from pdctl.plan.connectors.tmpfs import Tmpfs

# `connector: auto` takes the first selectable one that can serve.
CONNECTORS: dict[str, type[KvConnector]] = {c.name: c for c in (Tmpfs, Nixl, Mooncake, Custom, NoConnector)}
SELECTABLE = tuple(name for name, connector in CONNECTORS.items() if connector.is_selectable)
