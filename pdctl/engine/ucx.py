"""The transports of the UCX that NIXL uses. A system `ucx_info` may describe another library."""

import re

from pdctl.engine.probe import run_probe

_RESOURCE = re.compile(r"^#\s+resource\b.* (\w+)/\S+\s*$", re.MULTILINE)


def probe_transports(python: str) -> frozenset[str] | None:
    """Such as self, tcp, posix and ze_copy. None without NIXL, or if its UCX does not start."""
    reply = run_probe(python, "ucx_resources", timeout=20)
    return frozenset(_RESOURCE.findall(reply.output)) or None
