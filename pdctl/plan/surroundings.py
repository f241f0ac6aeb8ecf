"""What a recipe needs to know of the place where it will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"
DEFAULT_TMPFS = "/dev/shm"


@dataclass(frozen=True)
class Surroundings:
    """The defaults keep everything on one host's loopback."""

    listen_host: str = LOOPBACK
    side_channel_host: str | None = LOOPBACK  # None: the caller sets Recipe.address_variables itself
    interface: str | None = "lo"  # None: any network device
    same_host: bool = True  # the roles share memory: one host, or one pod
    kv_dir: str = f"{DEFAULT_TMPFS}/pdctl"
    connector_dir: str = "/opt/pdctl/connector"
    host_buffer: bool = False  # plan the fallback transfer
    inherited_env: Mapping[str, str] = field(default_factory=dict)
