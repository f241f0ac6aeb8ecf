"""A Plan for people to read: who gets which cores, and why."""

import textwrap
from itertools import groupby

from pdctl.host.machine import Core, Host
from pdctl.masking import mask_text
from pdctl.plan.candidates.cores import ordered
from pdctl.plan.command.canary import flags_of_one_role
from pdctl.plan.notes import count
from pdctl.plan.result import Forecast, Instance, Plan
from pdctl.units import format_cpu_list, format_size

WIDTH = 80
_LEGEND = {
    **{"P": "prefill", "D": "decode", "U": "unified"},
    **{"a": "API server", "n": "NIXL", "x": "proxy", "*": "shared", ".": "unused"},
}


def draw(plan: Plan, host: Host) -> list[str]:
    lines = [
        *_wrap(f"{plan.name}: {plan.model} on {plan.platform}", "", "  "),
        "",
        *_core_map(plan, host),
        "",
        *(line for instance in plan.instances for line in _instance(instance)),
        *_entry("proxy", _proxy(plan)),
        *_entry("transfer", f"{plan.transfer.connector}: {plan.transfer.reason}"),
    ]
    for mount in plan.mounts:
        verb = "in" if mount.exists else "to be mounted at"
        lines += _entry("tmpfs", f"{format_size(mount.size_bytes)} {verb} {mount.path}")
    if plan.forecast:
        lines += ["", "Forecast", *_forecast(plan.forecast, plan.warnings)]
    lines += ["", "Why"]
    for choice in plan.choices:
        lines += _wrap(f"{choice.subject}: {choice.value} ({choice.reason})", "  ", "      ")
    if plan.assumptions:
        lines += ["", "Assumed", *(line for text in plan.assumptions for line in _wrap(text, "  ", "      "))]
    return lines


def _forecast(forecast: Forecast, warnings: tuple[str, ...]) -> list[str]:
    rows = {"weights": format_size(forecast.weight_bytes)}
    if rate := forecast.prompt_tokens_per_second:
        rows["prompts"] = f"{rate:,g} tokens a second, for a lone prompt of {forecast.prompt_tokens:,}"
    if (gap := forecast.token_gap_seconds) and (full := forecast.full_batch_token_gap_seconds):
        streams = count(forecast.full_batch or 1, "stream")
        rows["token gap"] = f"{1000 * gap:,g} ms alone, {1000 * full:,g} ms at a full batch of {streams}"
    if forecast.users:
        rows["users"] = (
            f"about {forecast.users:,} who read answers of {forecast.answer_tokens:,} tokens "
            f"({forecast.requests_per_second:,g} requests a second)"
        )
    rows["basis" if rate or gap else "no speeds"] = forecast.basis
    if forecast.advice and forecast.advice not in warnings:
        rows["faster"] = forecast.advice
    return [line for label, text in rows.items() for line in _wrap(text, f"  {label:<10} ", " " * 13)]


def _proxy(plan: Plan) -> str:
    if plan.is_one_role:
        return f"on any host, with {' '.join(flags_of_one_role(plan))}"
    return f"{plan.proxy.host} port {plan.proxy.port}, CPUs {_ids(plan.proxy.cpus)}"


def _core_map(plan: Plan, host: Host) -> list[str]:
    """One character for each physical core, with a gap where the owner changes."""
    owners: dict[int, list[Instance]] = {}
    for instance in plan.instances:
        for cpu in instance.cpus:
            owners.setdefault(cpu, []).append(instance)
    hybrid = len({core.kind for core in host.cores}) > 1
    lines, seen = [], set()
    for (socket, node, kind), cores in groupby(ordered(host.cores), lambda c: (c.socket, c.node, c.kind)):
        marks = [_mark(core, owners, plan) for core in cores]
        seen |= {mark for _, mark in marks}
        runs = ("".join(mark for _, mark in run) for _, run in groupby(marks, lambda pair: pair[0]))
        label = f"socket {socket} node {node}" + (f" {kind[0].upper()}-cores" if hybrid else "")
        label = label.ljust(25 if hybrid else 18)
        lines += textwrap.wrap(
            " ".join(runs), WIDTH, initial_indent=label, subsequent_indent=" " * len(label)
        )
    legend = ", ".join(f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in seen)
    return [*lines, *_wrap(f"(one mark a core: {legend})", "", " ")]


def _mark(core: Core, owners: dict[int, list[Instance]], plan: Plan) -> tuple[str, str]:
    """The core's owner, and its mark."""
    users = {instance.name: instance for cpu in core.cpus for instance in owners.get(cpu, ())}
    if len(users) != 1:
        return "", "*" if users else "x" if set(core.cpus).intersection(plan.proxy.cpus) else "."
    (instance,) = users.values()
    for mark, cpus in (("a", instance.service_cpus), ("n", instance.poll_cpus)):
        if set(core.cpus).intersection(cpus):
            return instance.name, mark
    return instance.name, instance.role[0].upper()


def _instance(instance: Instance) -> list[str]:
    parts = [f"port {instance.port}"]
    if instance.devices:
        parts.append(f"device {format_cpu_list(instance.devices)}")
    parts.append(f"CPUs {_ids(instance.cpus)}")
    if instance.rank_cpus and instance.rank_cpus != (instance.cpus,):
        parts.append(f"OpenMP {' | '.join(map(_ids, instance.rank_cpus))}")
    if instance.borrow_cpus:
        parts.append(f"may borrow {_ids(instance.borrow_cpus)}")
    parts.append(f"node {format_cpu_list(instance.memory_nodes)}")
    if instance.kv_cache_bytes:
        ranks = f"{len(instance.rank_nodes)} x " if len(instance.rank_nodes) > 1 else ""
        parts.append(f"KV {ranks}{format_size(instance.kv_cache_bytes)}")
    return _entry(instance.name, ", ".join(parts))


def _ids(ids: tuple[int, ...]) -> str:
    """A long list gets spaces, so that no line breaks inside a number."""
    text = format_cpu_list(ids)
    return text if len(text) <= WIDTH // 2 else text.replace(",", ", ")


def _entry(label: str, text: str) -> list[str]:
    return _wrap(text, f"{label:<10} ", " " * 11)


def _wrap(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        mask_text(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
