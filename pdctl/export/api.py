"""Gathers each export's inputs from the command line and this machine."""

import getpass
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pdctl.engine.capability_probe import capabilities_of
from pdctl.engine.environment import Engine
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import find_python
from pdctl.errors import BadInputError, PdctlError
from pdctl.export.kubernetes.blueprint import require_image
from pdctl.export.kubernetes.render import export_kubernetes
from pdctl.export.result import Export
from pdctl.export.systemd import Invocation, export_systemd
from pdctl.runtime.drafts import read_checkpoint
from pdctl.topology.load import load_topology, locate


def kubernetes_manifests(reference: str | None, model: str | None, overrides: Sequence[str]) -> Export:
    topology = load_topology(reference, model, overrides)
    require_image(topology)  # before the wait for the model's config
    return export_kubernetes(topology, read_checkpoint(topology))


def systemd_unit(
    reference: str | None,
    model: str | None,
    overrides: Sequence[str],
    python: str | None,
    *,
    run_as: str | None,
    user_unit: bool,
) -> Export:
    if run_as and user_unit:
        raise BadInputError("a user's unit runs as that user", "Pass --run-as or --user, not both.")
    topology = load_topology(reference, model, overrides)
    invocation = Invocation(
        interpreter=sys.executable,
        file=locate(reference).absolute() if reference else None,
        model=topology.model if model else None,
        overrides=overrides,
        # The service has another PATH and no PDCTL_PYTHON, so it is told what they lead to here.
        engine_python=None if topology.engine.python and not python else find_python(python),
        folder=Path.cwd(),
        # Another user can't write to this one's folders.
        env=os.environ if run_as in (None, getpass.getuser()) else {},
        account=None if user_unit else run_as or getpass.getuser(),
    )
    return export_systemd(topology, invocation, _engine(python or topology.engine.python))


def _engine(python: str | None) -> Engine | None:
    """A unit may be written before its engine is installed."""
    with suppress(PdctlError):
        if found := find_python(python):
            engine = inspect_engine(found)
            return replace(engine, capabilities=capabilities_of(engine))
    return None
