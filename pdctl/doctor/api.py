"""Doctor's entry points for the rest of pdctl."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pdctl.doctor.diagnosis import diagnose
from pdctl.doctor.facts import Facts, Installation
from pdctl.doctor.finding import Finding
from pdctl.doctor.judge import judge
from pdctl.doctor.log_line import LogLine
from pdctl.doctor.matching import all_patterns
from pdctl.doctor.pasted.excerpt import read_log
from pdctl.doctor.pasted.reading import FIX, read_blocks, split_text
from pdctl.doctor.pasted.report import is_recognised, read_facts
from pdctl.doctor.probes import split_outputs
from pdctl.doctor.tracebacks import Tracebacks
from pdctl.engine.environment import Engine
from pdctl.errors import BadInputError
from pdctl.host.machine import Host

if TYPE_CHECKING:
    from pdctl.plan.result import Plan
    from pdctl.topology.schema import Topology


def diagnose_log(text: str, engine: Engine | None = None) -> list[Finding]:
    """What went wrong in an engine's log, the root cause first."""
    facts = read_facts(read_log("", split_text(text)))
    if engine:
        facts = replace(
            facts,
            platform=facts.platform or engine.build,
            packages={**facts.packages, **engine.packages},
            installation=Installation(engine.python, engine.site_dirs),
        )
    return diagnose(facts)


def preflight(topology: "Topology", host: Host, engine: Engine, plan: "Plan") -> list[Finding]:
    """The quick checks before a start. Only what is certain to fail is an error."""
    from pdctl.doctor.live.quick import quick_facts

    return judge(quick_facts(host, engine, topology, plan))


def read_files(names: Sequence[str]) -> Facts:
    """The facts in all of the files together. Refuses one that holds nothing to judge."""
    lines: list[LogLine] = []
    for name in names:
        shown = "standard input" if name == "-" else name
        own = read_log(shown, read_blocks(name))
        known = any(all_patterns().found_in(line.text) for line in own)
        failures = Tracebacks(dict(enumerate(own)))
        known |= bool(split_outputs(own)[1])
        if not (known or is_recognised(own) or failures.errors or failures.complaints):
            problem = "holds nothing that doctor can read" if own else "is empty"
            raise BadInputError(f"{shown} {problem}", FIX)
        lines += own
    return read_facts(lines)
