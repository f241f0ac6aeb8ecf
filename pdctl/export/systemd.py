"""A systemd unit that runs `pdctl up` in the foreground."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.engine.versions import assumed_engine
from pdctl.errors import BadInputError
from pdctl.export.result import Export
from pdctl.masking import is_secret, mask_text
from pdctl.plan.planner import check_before_boot
from pdctl.proxy.settings import API_KEY_VARIABLE
from pdctl.topology.schema import CacheSpec, Topology

# A service inherits nothing from the shell. These say where pdctl's state, engine and models are,
# and how to reach the model hub.
_FOLDERS = ("PDCTL_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
_CARRIED = (*_FOLDERS, "HF_HUB_OFFLINE", "HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
_SECRETS = ("HF_TOKEN", API_KEY_VARIABLE)
_DOWNLOAD_SECONDS = 3600
_EXIT_SECONDS = 60
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f"'\\\ud800-\udfff]""")


@dataclass(frozen=True)
class Invocation:
    """How the unit's `pdctl up` is to be called."""

    interpreter: str  # pdctl's own Python
    file: Path | None
    model: str | None
    overrides: Sequence[str]
    engine_python: str | None
    folder: Path  # what relative paths start from
    env: Mapping[str, str]
    account: str | None  # None for a unit of the user's own manager


def export_systemd(topology: Topology, invocation: Invocation, engine: Engine | None = None) -> Export:
    unit = f"pdctl-{topology.name}.service"
    system = invocation.account is not None
    secrets = f"{'/etc' if system else '%E'}/pdctl/{topology.name}.env"
    shown_secrets = secrets.replace("%E", "~/.config")
    _check(invocation, shown_secrets)
    check_before_boot(topology, engine or assumed_engine(None))
    carried = _carried(invocation)
    hidden = [name for name, value in carried.items() if mask_text(value) != value]
    left_out = [name for name in _SECRETS if invocation.env.get(name)] + hidden
    pdctl = _program(invocation.interpreter)
    timing = topology.supervisor
    start_seconds = 2 * timing.start_timeout + _DOWNLOAD_SECONDS  # a failed canary may start engines again

    lines = [
        "[Unit]",
        f"Description=pdctl deployment {topology.name}",
        *(["Wants=network-online.target", "After=network-online.target remote-fs.target"] if system else []),
        *_cache_mount(topology.cache),
        "",
        "[Service]",
        "# pdctl reports ready once its canary has proven the KV transfer.",
        "Type=notify",
        *([f"User={invocation.account}"] if system else []),
        *_working_directory(invocation),
        *(f"Environment={_word(f'{name}={carried[name]}')}" for name in carried if name not in hidden),
        f"EnvironmentFile=-{secrets}",
        f"ExecStart={pdctl} {_arguments(['up', *_up_options(invocation)])}",
        f"ExecReload={pdctl} {_arguments(['reload', topology.name])}",
        f"TimeoutStartSec={math.ceil(start_seconds)}",
        "# Only pdctl gets SIGTERM: it drains, and then stops the engines.",
        "KillMode=mixed",
        f"TimeoutStopSec={math.ceil(timing.drain_timeout) + _EXIT_SECONDS}",
        "Restart=on-failure",
        "RestartSec=10",
        "# Status 2 is a bad topology, which no restart mends.",
        "RestartPreventExitStatus=2",
        "# pdctl restarts an engine that ran out of memory, while the others go on serving.",
        "OOMPolicy=continue",
        "TasksMax=infinity",
        "LimitNOFILE=65536",
        "LimitMEMLOCK=infinity",
        f"SyslogIdentifier=pdctl-{topology.name}",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if system else 'default'}.target",
    ]
    warnings = [f"{name} is secret, so the unit lacks it: put it in {shown_secrets}" for name in left_out]
    if topology.transfer.tmpfs.path and invocation.account != "root":
        path = shlex.quote(topology.transfer.tmpfs.path)
        warnings.append(f"only root may mount a tmpfs at boot: give {path} a line in /etc/fstab")
    if topology.cache.disk and (folder := topology.cache.path) and invocation.account not in (None, "root"):
        command = shlex.join(["install", "-d", "-m", "700", "-o", str(invocation.account), folder])
        warnings.append(
            f"the service must own the disk cache's folder, or be able to make it: sudo {command}"
        )
    if invocation.env.get("LD_LIBRARY_PATH"):
        warnings.append(
            "the service will not inherit LD_LIBRARY_PATH: if the engine needs it, or what else a vendor's "
            f"set-up script exports, put that in {shown_secrets}"
        )
    return Export("\n".join(lines) + "\n", tuple(warnings), _install_notes(unit, invocation.account))


def _check(invocation: Invocation, secrets_file: str) -> None:
    if invocation.file and not invocation.file.is_file():
        raise BadInputError(
            f"{invocation.file} is not a regular file, so it will not be there at boot",
            "Save the topology, and pass its path.",
        )
    if invocation.account is not None and not re.fullmatch(r"\w[\w.@-]{0,63}", invocation.account, re.ASCII):
        raise BadInputError(f"{invocation.account!r} is not a user's name", "Name a user with --run-as.")
    for setting in invocation.overrides:
        key = setting.partition("=")[0]
        if key.strip() != "kubernetes.secret" and (is_secret(key) or mask_text(setting) != setting):
            raise BadInputError(
                f"--set {key} holds a secret, and every user can read a unit",
                f"Put it in the topology file, or as a variable in {secrets_file}.",
            )


def _carried(invocation: Invocation) -> dict[str, str]:
    """A service starts in another folder, so relative folders become absolute."""
    env = {name: invocation.env[name] for name in _CARRIED if invocation.env.get(name)}
    relative = [name for name in _FOLDERS if not env.get(name, "/").startswith(("/", "~", "$"))]
    return env | {name: str(invocation.folder / env[name]) for name in relative}


def _up_options(invocation: Invocation) -> list[str]:
    options = [
        ("--topology", invocation.file),
        ("--model", invocation.model),
        *(("--set", setting) for setting in invocation.overrides),
        ("--python", invocation.engine_python),
    ]
    return [word for flag, value in options if value is not None for word in (flag, str(value))]


def _working_directory(invocation: Invocation) -> list[str]:
    # This setting knows no quoting. Without it, `up` reports an override's relative path as missing.
    folder = str(invocation.folder)
    if not invocation.overrides or _UNSAFE.search(folder) or folder != folder.strip():
        return []
    return [f"WorkingDirectory=-{folder.replace('%', '%%')}"]


def _cache_mount(cache: CacheSpec) -> list[str]:
    """Else a start before the mount would fill the disk beneath it. This setting knows no escapes."""
    if not (cache.disk and cache.path) or _UNSAFE.search(cache.path):
        return []
    return [f"RequiresMountsFor={_word(cache.path)}"]


def _install_notes(unit: str, account: str | None) -> tuple[str, ...]:
    if account is not None:
        # When a user who does not linger logs out, logind deletes their files in /dev/shm: the KV pools.
        return (
            f"Save it as /etc/systemd/system/{unit}, then run:",
            *([] if account == "root" else [f"  sudo loginctl enable-linger {account}"]),
            f"  sudo systemctl enable --now {unit}",
        )
    return (
        f"Save it as ~/.config/systemd/user/{unit}, then run:",
        "  loginctl enable-linger",
        f"  systemctl --user enable --now {unit}",
    )


def _program(interpreter: str) -> str:
    # systemd refuses a program with quotes or control characters in its path, and reads no `$$` there.
    awkward = _UNSAFE.search(interpreter) or "$" in interpreter
    return _arguments([*(["/usr/bin/env"] if awkward else []), interpreter, "-m", "pdctl"])


def _arguments(words: Sequence[str]) -> str:
    return " ".join(_word(word.replace("$", "$$")) for word in words)


def _word(text: str) -> str:
    """Quoted as systemd.syntax(7) has it, with no specifier left."""
    if re.fullmatch(r"[\w./:=,@+-]+", text, re.ASCII):
        return text
    return '"' + _UNSAFE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text.replace("%", "%%")) + '"'
