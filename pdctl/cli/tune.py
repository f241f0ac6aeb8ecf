"""`pdctl tune`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pdctl.cli import bench_options as flags
from pdctl.cli.options import JsonOption, ModelOption, PythonOption, SetOption, TopologyOption
from pdctl.errors import BadInputError, PdctlError


@flags.grouped
def command(
    *,
    topology: TopologyOption = None,
    load: flags.WorkloadFlags,
    # An option takes one value, so the rest of `--goodput ttft:1 tpot:2` arrives here.
    more_targets: Annotated[list[str] | None, typer.Argument(metavar="[METRIC:MS]...", hidden=True)] = None,
    budget: Annotated[
        float,
        typer.Option(metavar="TIME", parser=flags.seconds, show_default=False, help="Time to spend (30m)."),
    ] = 1800,
    destination: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="For the winner (NAME-tuned.yaml).")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Only list the layouts; start nothing.")] = False,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    result_file: flags.ResultFile = None,
    html: flags.Html = None,
    as_json: JsonOption = False,
) -> None:
    """Find the layout that serves a workload best, and write it as a topology.

    Best means the highest rate at which 90% of requests meet --goodput.

    \b
    Example:
      pdctl tune -t two-socket.yaml --goodput ttft:5000 itl:500 --budget 15m
    """
    from pdctl.bench.experiments.layouts import Layouts
    from pdctl.bench.experiments.sweep import check_sweepable
    from pdctl.bench.experiments.testbed import Testbed, idle_machine
    from pdctl.bench.tune.search import save_winner
    from pdctl.bench.tune.search import tune as search
    from pdctl.cli import bench_output as output
    from pdctl.cli.output import note, print_json, say
    from pdctl.topology.load import load_topology

    if stray := [word for word in more_targets or () if not load.targets or ":" not in word]:
        raise BadInputError(f"unexpected argument {stray[0]!r}", "write -t FILE --goodput ttft:MS tpot:MS")
    if topology is None and model is None:
        raise BadInputError("there is no topology to tune", "add -t FILE")
    base = load_topology(topology, model, overrides or (), python)
    load = load.defaulting_to(base.workload)
    options = replace(load, targets=[*(load.targets or ()), *(more_targets or ())]).to_options()
    if list_only:
        layouts = Layouts(base, Testbed(base)).to_search(tuned_steps="itl" in options.targets)
        names = [layout.name for layout in layouts]
        if as_json:
            print_json({"layouts": [{"name": name} for name in names]})
        else:
            say("\n".join(names))
        return
    check_sweepable(options)
    if destination is None:
        destination = Path(f"{base.name}-tuned.yaml")
        if destination.exists():
            raise BadInputError(f"{destination} exists", "name a file with -o, which may be this one")
    output.check_writable(destination, result_file, html)

    with output.progress_bar() as progress:
        report, winner = search(base, options, idle_machine(base), budget, progress)
    if winner:
        save_winner(winner, report, destination)
    output.present(report, as_json, result_file, html)
    if winner:
        note(f"Wrote {destination}. To run it: pdctl up -t {shlex.quote(str(destination))}")
    output.exit_by(report)
    if not winner:
        raise PdctlError("no layout met the targets, so no file was written", "loosen --goodput")
