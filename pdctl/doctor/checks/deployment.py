"""pdctl's own inputs, and running deployments."""

from collections.abc import Iterator

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.wording import Fragment
from pdctl.units import format_cpu_list, format_size


def inputs(facts: Facts) -> Iterator[Hit]:
    for subject, (message, fix) in facts.refusals.items():
        rule_id = "no-engine" if subject == "engine" else "topology-impossible"
        yield seen(rule_id, message, {"advice": Fragment(fix)})
    if facts.intent.warnings:
        yield seen("topology-warning", "\n".join(facts.intent.warnings))
    for port in facts.intent.taken_ports:
        yield seen("port-taken", f"something listens on port {port}", {"port": str(port)})


def transfers(facts: Facts) -> Iterator[Hit]:
    moving = []
    for status in facts.deployments:
        name, transfer = status["name"], status["transfer"]
        if status["state"] not in ("ready", "degraded") or transfer["connector"] == "none":
            continue
        if transfer["failed_loads"] or transfer["fallbacks"]:
            counts = f"{transfer['failed_loads']} failed loads, {transfer['fallbacks']} fallbacks"
            yield seen("kv-loads-failing", f"{name}: {counts}", {"name": name})
        if transfer["verified"]:
            tls = f" (UCX_TLS={transfer['ucx_tls']})" if transfer["ucx_tls"] else ""
            rate = f" at {speed / 1e9:.2f} GB/s" if (speed := transfer["bytes_per_second"]) else ""
            moving.append(f"{name}: {format_size(transfer['bytes'])} over {transfer['connector']}{tls}{rate}")
        else:
            yield seen(
                "kv-not-moving", f"{name}: no {transfer['connector']} transfer was proven", {"name": name}
            )
    if moving:
        yield seen("kv-moving", "\n".join(moving))


def instances(facts: Facts) -> Iterator[Hit]:
    for status in facts.deployments:
        for instance in status["instances"]:
            name = instance["name"]
            values = {"name": status["name"], "instance": name, "log": instance["log"]}
            if instance["state"] in ("failed", "restarting"):
                yield seen(
                    "instance-down", f"{name} is {instance['state']}: {instance['last_error']}", values
                )
            if stray := instance["stray_threads"]:
                cpus = format_cpu_list(instance["cpus"])
                yield seen("threads-astray", f"{name} has {stray} threads outside CPUs {cpus}", values)
            lines = []
            if stacked := instance["stacked_threads"]:
                lines.append(f"{name} has {stacked} compute threads that share a core")
            if idle := instance["idle_cpus"]:
                lines.append(f"{name} has no compute thread on planned CPUs {format_cpu_list(idle)}")
            if lines:
                yield seen("threads-stacked", "\n".join(lines), values)
            if by_rank := instance["misplaced_memory"]:
                sizes = (f"{rank} has {format_size(size)} off its node" for rank, size in by_rank.items())
                yield seen("memory-astray", f"{name}: {', '.join(sizes)}", values)
            by_node, own = instance["memory_by_node"], instance["memory_nodes"]
            away = sum(size for node, size in by_node.items() if int(node) not in own)
            if own and away > sum(by_node.values()) / 4:
                evidence = f"{name} has {format_size(away)} outside nodes {format_cpu_list(own)}"
                yield seen("memory-astray", evidence, values)


CHECKS = (inputs, transfers, instances)
