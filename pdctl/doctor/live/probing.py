"""Run a probe on this machine: with no shell, and never on a name that only a log vouches for."""

import resource
import shlex
from contextlib import suppress

import psutil
from packaging.utils import canonicalize_name

from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding
from pdctl.doctor.live.import_probe import MODULES
from pdctl.doctor.pasted.records import records
from pdctl.doctor.probes import Output, Probe
from pdctl.engine.probe import run_command

_SECONDS = 120


def run_here(probe: Probe, finding: Finding, facts: Facts) -> Output | None:
    if probe.kind == "roles":
        return _engine_commands(finding, facts)
    is_known = probe.subject in MODULES or canonicalize_name(probe.subject) in facts.packages
    if not facts.installation or (probe.kind == "import" and not is_known):
        return None
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # for the probe, which may crash with torch loaded
    # `python -c` would import from the current folder. `owner` imports nothing, and is about that folder.
    folder = None if probe.kind == "owner" else "/"
    replies = [
        run_command(
            argv, timeout=_SECONDS, library_dirs=facts.installation.library_dirs, env=facts.env, cwd=folder
        )
        for argv in probe.commands(facts.installation.python)
    ]
    status = 124 if replies[-1].status is None else replies[-1].status
    return _output("\n".join(reply.output for reply in replies), status if status >= 0 else 128 - status)


def _engine_commands(finding: Finding, facts: Facts) -> Output:
    """Only of the deployment whose log has the error, since another's engines may well differ."""
    commands = []
    for status in facts.deployments:
        if f"in {status['name']}/" in finding.evidence:
            for pid in filter(None, (instance["pid"] for instance in status["instances"])):
                with suppress(psutil.Error):
                    commands.append(shlex.join(psutil.Process(pid).cmdline()))
    return _output("\n".join(commands), 0)


def _output(text: str, status: int) -> Output:
    return Output(tuple(line for raw in text.splitlines() for line in records(raw)), status)
