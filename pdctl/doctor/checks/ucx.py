"""NIXL and UCX against their settings."""

from collections.abc import Iterator

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.wording import Fragment
from pdctl.units import GIB, format_size

_SHARED_MEMORY = ("posix", "sysv", "xpmem", "cma", "knem")
_ALIASES = {"sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": _SHARED_MEMORY[:3], "ib": ("rc", "ud", "dc")}
_LOCAL = ("self", "sm", "shm", "mm", *_SHARED_MEMORY)


def _asked(facts: Facts) -> list[str]:
    """The names in UCX_TLS. A list that starts with `^` only rules transports out."""
    value = facts.env.get("UCX_TLS", "")
    if value.startswith(("^", "$")):
        return []
    return [name.lstrip("\\").partition(":")[0] for name in value.split(",") if name not in ("", "all")]


def _is_offered(name: str, offered: frozenset[str]) -> bool:
    stems = _ALIASES.get(name, (name.removesuffix("_x").removesuffix("_v"),))
    return any(have == stem or have.startswith(f"{stem}_") for stem in stems for have in offered)


def transports(facts: Facts) -> Iterator[Hit]:
    if not (facts.intent.may_use_nixl and (asked := _asked(facts))):
        return
    evidence = f"UCX_TLS={facts.env['UCX_TLS']}"
    if all(name in _LOCAL or "_copy" in name for name in asked):
        yield seen("ucx-no-route", evidence, certain=False)
    if set(asked) - {"self"} == {"tcp"}:
        yield seen("ucx-tcp-only", evidence)
    offered = facts.installation.ucx_transports if facts.installation else None
    if offered is None:
        if "ze_ipc" in asked:
            yield seen("ze-ipc-requested", evidence)
        return
    evidence += f"\nNIXL's UCX offers {', '.join(sorted(offered))}"
    copiers = sorted(name for name in offered if name.endswith("_copy") or name == "cuda_ipc")
    usable = Fragment(",".join([*copiers, "sm", "self", "tcp"]))
    lacking = [name for name in asked if not _is_offered(name, offered)]
    certain = lacking == asked
    if "ze_ipc" in lacking:
        yield seen("ze-ipc-unavailable", evidence, {"transport": "ze_ipc", "usable": usable}, certain=certain)
    if others := ",".join(name for name in lacking if name != "ze_ipc"):
        values = {"transport": others, "usable": usable}
        yield seen("ucx-transport-unavailable", evidence, values, certain=certain)


def nixl_needs(facts: Facts) -> Iterator[Hit]:
    if not facts.intent.may_use_nixl:
        return
    has_nixl = any(name.startswith(("nixl", "rixl")) for name in facts.packages)
    if facts.installation and facts.intent.connector == "nixl" and not has_nixl:
        yield seen("nixl-missing", "the plan uses NixlConnector, and the environment has no nixl")
    torch = facts.targets.get("torch")
    builds = sorted(name for name in facts.packages if name in ("nixl-cu12", "nixl-cu13"))
    if torch and torch.cuda and builds and f"nixl-cu{torch.cuda}" not in builds:
        values = {"torch_cuda": str(torch.cuda)}
        yield seen("nixl-for-other-cuda", f"{builds[0]}\n{torch.evidence}", values, certain=False)
    limit = facts.machine.memlock_bytes
    if facts.machine.has_rdma and limit is not None and limit < GIB:
        evidence = f"an RDMA device is present, and `ulimit -l` is {format_size(limit)}"
        yield seen("memlock-limit", evidence, certain=False)
    # At scope 1, UCX lifts the restriction for cma by itself.
    if (scope := facts.machine.ptrace_scope or 0) >= (1 if "ze_ipc" in _asked(facts) else 2):
        yield seen("ptrace-restricted", f"kernel.yama.ptrace_scope = {scope}", certain=False)


CHECKS = (transports, nixl_needs)
