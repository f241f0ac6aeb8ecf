"""`pdctl doctor --fix`: show each mend, ask, try it, and keep it if it helped."""

import sys
from collections.abc import Callable, Iterator

from pdctl.cli.install import StepProgress
from pdctl.cli.output import console, note, say
from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding
from pdctl.doctor.mends import EngineMend, TopologyMend, engine_mends, has_helped, topology_mends
from pdctl.errors import BadInputError
from pdctl.topology.load import locate, shipped_configs
from pdctl.topology.schema import Topology

Examination = tuple[Facts, list[Finding]]

_NOTHING = (
    "No error that is left is one that --fix mends. It changes only an engine that `pdctl install` made, "
    "and your own file under --topology."
)


def mend(
    found: Examination,
    examine: Callable[[str | None, Topology | None], Examination],
    python: str | None,
    topology: Topology | None,
    reference: str | None,
    load: Callable[..., Topology],
    *,
    yes: bool,
) -> Examination:
    """Returns how things stand afterwards."""
    offered: list[list[str]] = []
    while change := next(
        (each for each in _mends(found, reference, load) if each.show() not in offered), None
    ):
        offered.append(change.show())
        for line in change.show():
            say(line, {"-": "red", "+": "green"}.get(line[0]), stderr=True)
        if not (yes or _is_agreed()):
            continue
        with console(stderr=True).status("") as status, change.tried(StepProgress(status)) as trial:
            note("Checking again, with the change")
            after = examine(trial.python or python, trial.topology or topology)
            if not has_helped(found[1], after[1]):
                left = "; ".join(each.summary for each in after[1] if each.severity != "info")
                note(f"That did not help, so it is undone. With it, doctor found: {left}")
                continue
            trial.keep()
        say("That helped, and the change is kept.", "green", stderr=True)
        topology = trial.topology or topology
        # Advice that was written for the engine's copy names that copy.
        has_advice = trial.python and any(each.severity != "info" for each in after[1])
        found = examine(python, topology) if has_advice else after
    if not offered and any(each.severity == "error" for each in found[1]):
        note(_NOTHING)
    return found


def _mends(
    found: Examination, reference: str | None, load: Callable[..., Topology]
) -> Iterator[EngineMend | TopologyMend]:
    facts, findings = found
    errors = [each for each in findings if (each.severity, each.status) == ("error", "confirmed")]
    yield from engine_mends(errors, facts)
    path = locate(reference) if errors and reference else None
    if path and path.is_file() and not any(map(path.samefile, shipped_configs())):
        yield from topology_mends(errors, facts, path, lambda content: load(content=content))


def _is_agreed() -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise BadInputError("there is no terminal to ask on, so nothing was changed", "Add --yes to agree.")
    console(stderr=True).print("Make this change? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
