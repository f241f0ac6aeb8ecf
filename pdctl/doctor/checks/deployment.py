"""pdctl's own inputs, and running deployments."""

from collections.abc import Iterator, Mapping
from typing import Any

from pdctl.doctor.checks.registry import Seen, check
from pdctl.doctor.facts import Facts
from pdctl.doctor.wording import Fragment
from pdctl.units import format_cpu_list, format_size

Status = Mapping[str, Any]


def _refusal(facts: Facts, subject: str) -> Seen | None:
    if subject not in facts.refusals:
        return None
    message, fix = facts.refusals[subject]
    return Seen(message, {"advice": Fragment(fix)})


@check
def no_engine(facts: Facts) -> Seen | None:
    return _refusal(facts, "engine")


@check
def topology_impossible(facts: Facts) -> Seen | None:
    return _refusal(facts, "topology")


@check
def topology_warning(facts: Facts) -> Seen | None:
    return Seen("\n".join(facts.intent.warnings)) if facts.intent.warnings else None


def _instances(facts: Facts) -> Iterator[tuple[Status, Status, dict[str, str]]]:
    for status in facts.deployments:
        for instance in status["instances"]:
            yield status, instance, {"name": status["name"], "instance": instance["name"]}


def _pairs(facts: Facts) -> Iterator[tuple[Status, Status]]:
    """Deployments that serve and are meant to transfer, with their transfers."""
    for status in facts.deployments:
        if status["state"] in ("ready", "degraded") and status["transfer"]["connector"] != "none":
            yield status, status["transfer"]


@check
def instance_down(facts: Facts) -> Seen | None:
    for _, instance, values in _instances(facts):
        if instance["state"] in ("failed", "restarting"):
            evidence = f"{instance['name']} is {instance['state']}: {instance['last_error']}"
            return Seen(evidence, {**values, "log": instance["log"]})
    return None


@check
def kv_not_moving(facts: Facts) -> Seen | None:
    for status, transfer in _pairs(facts):
        if not transfer["verified"]:
            return Seen(
                f"{status['name']}: no {transfer['connector']} transfer was proven", {"name": status["name"]}
            )
    return None


@check
def kv_loads_failing(facts: Facts) -> Seen | None:
    for status, transfer in _pairs(facts):
        if transfer["failed_loads"] or transfer["fallbacks"]:
            counts = f"{transfer['failed_loads']} failed loads, {transfer['fallbacks']} fallbacks"
            return Seen(f"{status['name']}: {counts}", {"name": status["name"]})
    return None


@check
def kv_moving(facts: Facts) -> Seen | None:
    lines = []
    for status, transfer in _pairs(facts):
        if transfer["verified"]:
            over = transfer["connector"] + (
                f" (UCX_TLS={transfer['ucx_tls']})" if transfer["ucx_tls"] else ""
            )
            rate = (
                f" at {transfer['bytes_per_second'] / 1e9:.2f} GB/s" if transfer["bytes_per_second"] else ""
            )
            lines.append(f"{status['name']}: {format_size(transfer['bytes'])} over {over}{rate}")
    return Seen("\n".join(lines)) if lines else None


@check
def threads_astray(facts: Facts) -> Seen | None:
    for _, instance, values in _instances(facts):
        if instance["stray_threads"]:
            cpus = format_cpu_list(instance["cpus"])
            return Seen(
                f"{instance['name']} has {instance['stray_threads']} threads outside CPUs {cpus}", values
            )
    return None


@check
def threads_stacked(facts: Facts) -> Seen | None:
    for _, instance, values in _instances(facts):
        lines = []
        if stacked := instance.get("stacked_threads"):
            lines.append(f"{instance['name']} has {stacked} compute threads that share a core")
        if idle := instance.get("idle_cpus"):
            lines.append(f"{instance['name']} has no compute thread on planned CPUs {format_cpu_list(idle)}")
        if lines:
            return Seen("\n".join(lines), values)
    return None


@check
def memory_astray(facts: Facts) -> Seen | None:
    for _, instance, values in _instances(facts):
        if by_rank := instance.get("misplaced_memory"):
            sizes = (f"{rank} has {format_size(size)} off its node" for rank, size in by_rank.items())
            return Seen(f"{instance['name']}: {', '.join(sizes)}", values)
        by_node, own = instance["memory_by_node"], instance["memory_nodes"]
        away = sum(size for node, size in by_node.items() if int(node) not in own)
        if own and away > sum(by_node.values()) / 4:
            return Seen(
                f"{instance['name']} has {format_size(away)} outside nodes {format_cpu_list(own)}", values
            )
    return None
