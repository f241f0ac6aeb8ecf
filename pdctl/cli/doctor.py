"""`pdctl doctor`."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import JsonOption, ModelOption, PythonOption, SetOption, TopologyOption
from pdctl.cli.output import note, print_json, require_linux, say
from pdctl.errors import BadInputError

if TYPE_CHECKING:
    from pdctl.doctor.facts import Facts
    from pdctl.engine.environment import Engine
    from pdctl.host.machine import Host
    from pdctl.plan.result import Plan
    from pdctl.topology.schema import Topology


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
    as_json: JsonOption = False,
) -> None:
    """Name the cause of a broken vLLM set-up, and its fix.

    Without files it examines this machine. With files it judges only them.

    \b
    Example:
      pdctl doctor --topology two-socket.yaml
      docker logs vllm 2>&1 | pdctl doctor -
      pdctl doctor crash.log env.txt --report > report.md
    """
    from pdctl.doctor.api import read_files
    from pdctl.doctor.bug_report import bug_report
    from pdctl.doctor.judge import judge
    from pdctl.doctor.printing import finding_lines, verdict

    if explain is not None:
        return _explain(explain, as_json)
    if files and (python or topology or model or overrides):
        raise BadInputError(
            "files are judged by themselves, without this machine's engine or a topology",
            "Leave out the files, or the options.",
        )
    if report and as_json:
        raise BadInputError("--report and --json are two forms of output", "Choose one.")

    stages = iter([read_files(files)]) if files else _examine(python, topology, model, overrides or [])
    shown: set[tuple[str, str]] = set()
    for stage, facts in enumerate(islice(stages, 1 if quick else None)):
        findings = judge(facts)
        for finding in [] if report or as_json else findings:
            if (finding.id, finding.severity) not in shown:
                for line, style in finding_lines(finding):
                    say(line, style)
        shown |= {(finding.id, finding.severity) for finding in findings}
        if facts.installation and not (stage or quick):
            note("The quick checks are done. Loading torch and vLLM's extension...")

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


def _examine(
    python: str | None, reference: str | None, model: str | None, overrides: list[str]
) -> Iterator["Facts"]:
    require_linux("doctor")
    from pdctl.doctor.live.examine import examine
    from pdctl.runtime.client import running_statuses
    from pdctl.topology.load import load_topology

    topology = load_topology(reference, model, overrides) if reference or model or overrides else None
    return examine(python, topology, _plan, [asdict(status) for status in running_statuses()])


def _plan(topology: "Topology", host: "Host", engine: "Engine") -> tuple["Plan", frozenset[int]]:
    from pdctl.runtime.drafts import read_checkpoint
    from pdctl.runtime.inputs import Inputs, survey

    site = survey(topology.name)
    return Inputs(topology, host, engine, read_checkpoint(topology), site).plan(), site.busy_ports
