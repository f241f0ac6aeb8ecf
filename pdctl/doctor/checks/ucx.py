"""NIXL and UCX against their settings."""

from pdctl.doctor.checks.registry import Seen, check
from pdctl.doctor.facts import Facts
from pdctl.doctor.wording import Fragment
from pdctl.units import GIB, format_size

_SHARED_MEMORY = ("posix", "sysv", "xpmem", "cma", "knem")
_ALIASES = {"sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": _SHARED_MEMORY[:3], "ib": ("rc", "ud", "dc")}


def _uses_nixl(facts: Facts) -> bool:
    return facts.intent.connector in ("", "nixl")


def _asked(facts: Facts) -> list[str]:
    """The names in UCX_TLS. A list that starts with `^` only rules transports out."""
    value = facts.env.get("UCX_TLS", "")
    if not _uses_nixl(facts) or value.startswith(("^", "$")):
        return []
    return [name.lstrip("\\").partition(":")[0] for name in value.split(",") if name not in ("", "all")]


def _offered(facts: Facts) -> frozenset[str] | None:
    return facts.installation.ucx_transports if facts.installation else None


def _is_offered(name: str, offered: frozenset[str]) -> bool:
    stems = _ALIASES.get(name, (name.removesuffix("_x").removesuffix("_v"),))
    return any(have == stem or have.startswith(f"{stem}_") for stem in stems for have in offered)


def _lacking(facts: Facts, names: list[str]) -> Seen | None:
    offered = _offered(facts)
    if offered is None or not (lacking := [name for name in names if not _is_offered(name, offered)]):
        return None
    copiers = sorted(name for name in offered if name.endswith("_copy") or name == "cuda_ipc")
    values = {"transport": ",".join(lacking), "usable": Fragment(",".join([*copiers, "sm", "self", "tcp"]))}
    evidence = f"UCX_TLS={facts.env['UCX_TLS']}\nNIXL's UCX offers {', '.join(sorted(offered))}"
    return Seen(evidence, values, certain=not any(_is_offered(name, offered) for name in _asked(facts)))


@check
def ze_ipc_unavailable(facts: Facts) -> Seen | None:
    return _lacking(facts, [name for name in _asked(facts) if name == "ze_ipc"])


@check
def ucx_transport_unavailable(facts: Facts) -> Seen | None:
    return _lacking(facts, [name for name in _asked(facts) if name != "ze_ipc"])


@check
def ze_ipc_requested(facts: Facts) -> Seen | None:
    if "ze_ipc" in _asked(facts) and _offered(facts) is None:
        return Seen(f"UCX_TLS={facts.env['UCX_TLS']}")
    return None


@check
def ucx_no_route(facts: Facts) -> Seen | None:
    asked = _asked(facts)
    if asked and all(
        name in ("self", "sm", "shm", "mm", *_SHARED_MEMORY) or "_copy" in name for name in asked
    ):
        return Seen(f"UCX_TLS={facts.env['UCX_TLS']}", certain=False)
    return None


@check
def ucx_tcp_only(facts: Facts) -> Seen | None:
    return Seen(f"UCX_TLS={facts.env['UCX_TLS']}") if set(_asked(facts)) - {"self"} == {"tcp"} else None


@check
def nixl_missing(facts: Facts) -> Seen | None:
    has_nixl = any(name.startswith(("nixl", "rixl")) for name in facts.packages)
    if facts.installation and facts.intent.connector == "nixl" and not has_nixl:
        return Seen("the plan uses NixlConnector, and the environment has no nixl")
    return None


@check
def nixl_for_other_cuda(facts: Facts) -> Seen | None:
    torch = facts.targets.get("torch")
    builds = sorted(name for name in facts.packages if name in ("nixl-cu12", "nixl-cu13"))
    if _uses_nixl(facts) and torch and torch.cuda and builds and f"nixl-cu{torch.cuda}" not in builds:
        return Seen(f"{builds[0]}\n{torch.evidence}", {"torch_cuda": str(torch.cuda)}, certain=False)
    return None


@check
def memlock_limit(facts: Facts) -> Seen | None:
    limit = facts.machine.memlock_bytes
    if _uses_nixl(facts) and facts.machine.has_rdma and limit is not None and limit < GIB:
        return Seen(f"an RDMA device is present, and `ulimit -l` is {format_size(limit)}", certain=False)
    return None


@check
def ptrace_restricted(facts: Facts) -> Seen | None:
    # At scope 1, UCX lifts the restriction for cma by itself.
    scope, limit = facts.machine.ptrace_scope or 0, 1 if "ze_ipc" in _asked(facts) else 2
    if _uses_nixl(facts) and scope >= limit:
        return Seen(f"kernel.yama.ptrace_scope = {scope}", certain=False)
    return None
