"""`pdctl doctor`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import JsonOption, ModelOption, NameOption, PythonOption, SetOption, TopologyOption
from pdctl.cli.output import note, print_json, require_linux, say
from pdctl.errors import BadInputError

if TYPE_CHECKING:
    from pdctl.doctor.facts import Facts
    from pdctl.doctor.finding import Finding
    from pdctl.engine.environment import Engine
    from pdctl.host.machine import Host
    from pdctl.plan.result import Plan
    from pdctl.topology.schema import Topology

    Show = Callable[[Sequence[Finding]], None]


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Logs, reports or commands to judge; - for standard input."),
    ] = None,
    python: PythonOption = None,
    topology: TopologyOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the probes that import torch.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print masked Markdown for a bug tracker.")
    ] = False,
    explain: Annotated[str | None, typer.Option(metavar="ID", help="Describe one rule.")] = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Mend the engine that pdctl installed, or the topology.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --fix, don't ask first.")] = False,
    slow: Annotated[bool, typer.Option("--slow", help="Explain why a running deployment is slow.")] = False,
    name: NameOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name the cause of a broken vLLM set-up, and its fix.

    Without files it examines this machine. With files it judges only them.

    \b
    Example:
      pdctl doctor --topology two-socket.yaml
      pdctl doctor --fix
      pdctl doctor --slow
      docker logs vllm 2>&1 | pdctl doctor -
      pdctl doctor crash.log env.txt --report > report.md
    """
    from pdctl.doctor.api import read_files
    from pdctl.doctor.bug_report import bug_report
    from pdctl.doctor.diagnosis import diagnose
    from pdctl.doctor.printing import verdict

    if slow:
        from pdctl.cli.doctor_slow import examine

        if any((files, python, topology, model, overrides, quick, report, explain, fix, yes)):
            raise BadInputError("--slow examines a running deployment", "Give it only --name and --json.")
        return examine(name, as_json=as_json)
    if name is not None:
        raise BadInputError("--name chooses the deployment for --slow", "Add --slow, or leave --name out.")
    if explain is not None:
        return _explain(explain, as_json)
    if files and (python or topology or model or overrides or fix):
        raise BadInputError(
            "files are judged by themselves, without this machine's engine or a topology",
            "Leave out the files, or the options.",
        )
    if report and as_json:
        raise BadInputError("--report and --json are two forms of output", "Choose one.")
    if yes and not fix:
        raise BadInputError("--yes answers the question of --fix", "Add --fix, or leave --yes out.")
    if fix and quick:
        raise BadInputError("--fix needs the probes that --quick skips", "Choose one.")

    show = _printer(is_silent=report or as_json)
    if files:
        facts = read_files(files)
        findings = diagnose(facts)
    else:
        require_linux("doctor")
        from pdctl.topology.load import load_topology

        load = partial(load_topology, topology, model, overrides or [])
        given = load() if topology or model or overrides else None
        facts, findings = _examine(python, given, show, quick=quick)
        if fix:
            from pdctl.cli.doctor_fix import mend

            show(findings)
            facts, findings = mend((facts, findings), _examine, python, given, topology, load, yes=yes)
    show(findings)

    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    else:
        say(bug_report(findings, facts) if report else verdict(findings, facts, pasted=bool(files)))
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(1)


def _explain(rule_id: str, as_json: bool) -> None:
    from pdctl.doctor.catalog import find_rule
    from pdctl.doctor.manual import explain

    if as_json:
        print_json(asdict(find_rule(rule_id)))
    else:
        say(explain(find_rule(rule_id)))


def _printer(*, is_silent: bool) -> "Show":
    """It prints each finding once, however many stages give it."""
    from pdctl.doctor.printing import finding_lines

    shown: set[tuple[str, str]] = set()

    def show(findings: Sequence["Finding"]) -> None:
        for finding in [] if is_silent else findings:
            if (finding.id, finding.severity) not in shown:
                for line, style in finding_lines(finding):
                    say(line, style)
        shown.update((finding.id, finding.severity) for finding in findings)

    return show


def _examine(
    python: str | None, topology: "Topology | None", show: "Show | None" = None, *, quick: bool = False
) -> tuple["Facts", list["Finding"]]:
    from pdctl.doctor.diagnosis import diagnose
    from pdctl.doctor.live.examine import examine
    from pdctl.doctor.live.probing import run_here
    from pdctl.runtime.client import running_statuses

    stages = examine(python, topology, _plan, [asdict(status) for status in running_statuses()])
    facts = next(stages)
    if quick:
        return facts, diagnose(facts, lambda *_: None)
    if show and facts.installation:
        # One with a probe may yet be dropped, and what follows it must not be printed before it.
        show([*takewhile(lambda finding: not finding.probe, diagnose(facts, lambda *_: None))])
        note("The quick checks are done. Loading torch and vLLM's extension...")
    facts = next(stages, facts)
    return facts, diagnose(facts, run_here)


def _plan(topology: "Topology", host: "Host", engine: "Engine") -> tuple["Plan", frozenset[int]]:
    from pdctl.runtime.drafts import read_checkpoint
    from pdctl.runtime.inputs import Inputs, survey

    site = survey(topology.name)
    return Inputs(topology, host, engine, read_checkpoint(topology), site).plan(), site.busy_ports
