"""A Plan for programs to read: as JSON, or as a shell script. Secrets are masked in both."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from pdctl.connector import guard
from pdctl.connector.token_gap import GAP_FILE
from pdctl.engine.connector_copy import PACKAGE
from pdctl.masking import MASK, mask_argv, mask_env, mask_text
from pdctl.paths import cache_dir
from pdctl.plan.command.canary import flags_of_one_role, proxy_flags_for_engines
from pdctl.plan.command.fingerprint import with_alias
from pdctl.plan.command.proxy import proxy_flags
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.inputs.engine_key import GUARD, KEY_VARIABLE
from pdctl.plan.result import Instance, Plan
from pdctl.topology.section import Section
from pdctl.units import format_cpu_list

FORMAT_VERSION = 1
_COPY_CONNECTOR = "from pdctl.engine.connector_copy import install_connector; install_connector()"
_SHOW_CONNECTOR = "from pdctl.engine.connector_copy import install_connector; print(install_connector())"
# An earlier run's pool would count against the memory that vLLM checks for.
_FREE_POOLS = (
    "import pathlib, sys; from pdctl.connector.pool import free_dead_pools; "
    "free_dead_pools(pathlib.Path(sys.argv[1]), 30)"
)
# The engines and the proxy inherit it. A mask left in its place would be a key that anyone can guess.
_NEED_KEY = (
    f': "${{{KEY_VARIABLE}:?export the key that the topology gives its engines}}"',
    f'export {guard.KEY_VARIABLE}="${KEY_VARIABLE}"',
)
_CONTROLS = re.compile(r"[\x01-\x08\x0b-\x1f\x7f-\x9f]+")


def as_json(plan: Plan) -> dict[str, Any]:
    def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value.model_dump() if isinstance(value, Section) else value for name, value in fields}

    return {
        "version": FORMAT_VERSION,
        **asdict(replace(plan, instances=(), spares={}), dict_factory=plain),
        "spares": tuple(plan.spares),
        "instances": tuple(map(_instance_as_json, plan.instances)),
        "choices": tuple({**asdict(choice), "value": mask_text(choice.value)} for choice in plan.choices),
        "warnings": tuple(map(mask_text, plan.warnings)),
    }


def _instance_as_json(instance: Instance) -> dict[str, Any]:
    shown = {
        "launcher": ("argv", tuple(mask_argv(instance.argv))),
        "settings": ("env", mask_env(instance.env)),
    }
    return dict(shown.get(name, (name, value)) for name, value in vars(instance).items())


def as_shell(plan: Plan, python: str, *, for_terminal: bool = False) -> str:
    """What `up` would run, without its checks and supervision. `python` is the one that has pdctl.

    A terminal would act on control characters, so `for_terminal` has printf make them.
    """
    header, setup = ["#!/bin/sh", "set -e"], []
    header += [f"# {line}" for text in plan.unpinned for line in mask_text(text).splitlines()]
    named = (
        replace(each, settings=with_alias(each.settings, plan.fingerprint_alias)) for each in plan.instances
    )
    plan = replace(plan, instances=tuple(named))
    if KEY_VARIABLE in plan.instances[0].env:
        header += _NEED_KEY
        plan = replace(plan, instances=tuple(map(_with_inherited_key, plan.instances)))
    for mount in plan.mounts:
        if not mount.exists:
            path = shlex.quote(mount.path)
            setup += [f"sudo mkdir -p {path}", f"sudo mount -t tmpfs -o size={mount.size_bytes} tmpfs {path}"]
    if plan.transfer.kv_dir:
        setup.append(shlex.join(["mkdir", "-p", "-m", "700", plan.transfer.kv_dir]))
        if any(each.lender for each in plan.instances):
            setup.append(f"echo {plan.token_gap} > {shlex.quote(f'{plan.transfer.kv_dir}/{GAP_FILE}')}")
    if plan.disk_cache:
        setup.append(shlex.join(["mkdir", "-p", "-m", "700", plan.disk_cache.path]))
    if any(each.data_parallel > 1 or PACKAGE in str(each.argv) for each in plan.instances):
        setup.append(shlex.join([python, "-c", _COPY_CONNECTOR]))
    if plan.transfer.kv_dir:
        setup.append(shlex.join([python, "-c", _FREE_POOLS, plan.transfer.kv_dir]))
    if any(mask_argv(each.argv) != [*each.argv] or mask_env(each.env) != each.env for each in plan.instances):
        header.append(f"# Secrets are shown as {MASK}: fill them in before running this.")
    if plan.is_one_role:
        header.append(f"# Flags for pdctl proxy: {shlex.join(flags_of_one_role(plan))}")
        blocks = [header, setup, *_one_role(plan, python)]
    else:
        blocks = [header, setup, *map(_engine, plan.instances), _proxy(plan, python)]
    script = "\n\n".join("\n".join(block) for block in blocks if block)
    return _CONTROLS.sub(_by_printf, script) if for_terminal else script


def _with_inherited_key(instance: Instance) -> Instance:
    settings = instance.settings.without(KEY_VARIABLE)
    return replace(instance, launcher=(*instance.launcher, *GUARD), settings=settings)


def _by_printf(controls: re.Match[str]) -> str:
    """shlex has put them between single quotes."""
    escapes = "".join(f"\\{byte:03o}" for byte in controls[0].encode())
    return f"""'"$(printf '{escapes}')"'"""


def _proxy(plan: Plan, python: str) -> list[str]:
    settings = plan.proxy.settings.model_copy(update={"host": plan.proxy.host, "port": plan.proxy.port})
    has_taskset = "taskset" in plan.instances[0].launcher
    argv = ["taskset", "-c", format_cpu_list(plan.proxy.cpus)] if has_taskset else []
    argv += [python, "-m", "pdctl", "proxy"]
    argv += proxy_flags(settings, plan.transfer.connector, plan.supervisor.drain_timeout, plan.disk_cache)
    argv += proxy_flags_for_engines(plan)
    return ["# proxy", _continued(_by_flag(argv))]


def _engine(instance: Instance) -> list[str]:
    return [
        f"# {instance.name}",
        _continued([*_variables(instance), *_by_flag(mask_argv(instance.argv))]) + " &",
    ]


def _one_role(plan: Plan, python: str) -> list[list[str]]:
    """The script ends when an engine does, so that a service manager starts it again."""
    blocks, instances = [], plan.instances
    if plan.platform == "cpu" and CONNECTORS[plan.transfer.connector].uses_nixl:
        folder = str(cache_dir() / "nixl-plugin")
        stage = shlex.join([python, "-m", "pdctl.export.stage", folder, "--nixl-plugin"])
        blocks.append(["# This vLLM plugin keeps NIXL's polling thread off the cores that compute.", stage])
        instances = tuple(_with_nixl_plugin(instance, folder) for instance in instances)
    for instance in instances:
        lines, command = [_continued(["export", *_variables(instance)])], _by_flag(mask_argv(instance.argv))
        if (
            GUARD[1] not in instance.launcher
        ):  # it listens on the network, so it takes any key that it can get
            copy = shlex.join([python, "-c", _SHOW_CONNECTOR])
            path = f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}$({copy})"'
            lines.append(f'[ -z "${guard.KEY_VARIABLE}" ] || export {path}')
            command.append(f"${{{guard.KEY_VARIABLE}:+{shlex.join(GUARD)}}}")
        lines.append(f"exec {_continued(command)}")
        if len(instances) > 1:
            lines = ["{ (", *lines, ") || true; kill $$; } &"]
        blocks.append([f"# {instance.name}", *lines])
    return [*blocks, ["wait"]] if len(instances) > 1 else blocks


def _with_nixl_plugin(instance: Instance, folder: str) -> Instance:
    path = ":".join(filter(None, (folder, instance.env.get("PYTHONPATH"))))
    cpus = ",".join(map(str, instance.rank_poll_cpus))
    return replace(
        instance, settings=instance.settings.with_env({"PYTHONPATH": path, "PDCTL_POLL_CPUS": cpus})
    )


def _variables(instance: Instance) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in mask_env(instance.env).items()]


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
