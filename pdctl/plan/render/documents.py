"""A Plan for programs to read: as JSON, or as a shell script. Secrets are masked in both."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from pdctl.masking import MASK, mask_argv, mask_env, mask_text
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import Instance, Plan
from pdctl.topology.schema import ProxySpec
from pdctl.topology.section import Section

FORMAT_VERSION = 1
_COPY_CONNECTOR = "from pdctl.engine.connector_copy import install_connector; install_connector()"


def masked(plan: Plan) -> Plan:
    return replace(
        plan,
        instances=tuple(
            replace(i, argv=tuple(mask_argv(i.argv)), env=mask_env(i.env)) for i in plan.instances
        ),
        choices=tuple(replace(choice, value=mask_text(choice.value)) for choice in plan.choices),
        warnings=tuple(map(mask_text, plan.warnings)),
    )


def as_json(plan: Plan) -> dict[str, Any]:
    def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value.model_dump() if isinstance(value, Section) else value for name, value in fields}

    return {"version": FORMAT_VERSION, **asdict(masked(plan), dict_factory=plain)}


def as_shell(plan: Plan, settings: ProxySpec, python: str) -> str:
    """What `up` would run, without its checks and supervision. `python` is the one that has pdctl."""
    shown = masked(plan)
    setup = []
    for mount in plan.mounts:
        if not mount.exists:
            path = shlex.quote(mount.path)
            setup += [f"sudo mkdir -p {path}", f"sudo mount -t tmpfs -o size={mount.size_bytes} tmpfs {path}"]
    if plan.transfer.kv_dir:
        setup.append(shlex.join(["mkdir", "-p", "-m", "700", plan.transfer.kv_dir]))
        setup.append(shlex.join([python, "-c", _COPY_CONNECTOR]))
    header = ["#!/bin/sh", "set -e"]
    if shown.instances != plan.instances:
        header.append(f"# Secrets are shown as {MASK}: fill them in before running this.")
    blocks = [header, setup, *map(_engine, shown.instances), _proxy(plan, settings, python)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _proxy(plan: Plan, settings: ProxySpec, python: str) -> list[str]:
    options = settings.model_dump(exclude_defaults=True) | {"host": plan.proxy.host, "port": plan.proxy.port}
    options["connector"] = CONNECTORS[plan.transfer.connector].proxy_protocol
    argv = [python, "-m", "pdctl", "proxy"]
    for name, value in options.items():
        flag = name.replace("_", "-")
        argv += [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
    argv += [word for instance in plan.instances for word in (f"--{instance.role}", instance.url)]
    return ["# proxy", _continued(_by_flag(argv))]


def _engine(instance: Instance) -> list[str]:
    variables = [f"{name}={shlex.quote(value)}" for name, value in instance.env.items()]
    return [f"# {instance.name}", _continued([*variables, *_by_flag(instance.argv)]) + " &"]


def _by_flag(argv: Sequence[str]) -> list[str]:
    """The command, and then each of its long flags with its values."""
    lines: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--") and "-m" in lines[0]:
            lines.append([])
        lines[-1].append(word)
    return [shlex.join(line) for line in lines]


def _continued(lines: Sequence[str]) -> str:
    return " \\\n  ".join(lines)
