"""`pdctl bench`, with `kv` and `report`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pdctl.cli import bench_options as flags
from pdctl.cli.bench_target import BenchTarget
from pdctl.cli.options import JsonOption, ModelOption, NameArgument, PythonOption, SetOption, TopologyOption
from pdctl.errors import BadInputError, PdctlError


class _RunByDefault(TyperGroup):
    """`pdctl bench X` is `pdctl bench run X`, so that a deployment's name can follow `bench`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args and args[0] in self.commands else ["run", *args])


command = typer.Typer(
    cls=_RunByDefault,
    rich_markup_mode=None,
    help="Measure a server, or find out whether splitting pays.\n\n\b\nExample:\n  pdctl bench",
)


@command.command(cls=flags.GoodputCommand)
@flags.grouped
def run(
    *,
    target: BenchTarget,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run -t split, as replicas, and as one engine, also tuned.")
    ] = False,
    repeats: Annotated[
        int, flags.count("--repeats", help="Rounds of turns in --compare (6).", least=2, most=100)
    ] = 6,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Find the highest rate that meets --goodput.")
    ] = False,
    load: flags.RunFlags,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="The run's name in reports.")] = None,
    save_result: Annotated[
        bool, typer.Option("--save-result", help="Save the JSON under a dated name.")
    ] = False,
    result_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the JSON in this folder.")
    ] = None,
    result_file: flags.ResultFile = None,
    detailed: Annotated[
        bool, typer.Option("--save-detailed", help="Put each request's times in the JSON.")
    ] = False,
    html: flags.Html = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the running deployment, a topology (-t) or any server (--url).

    With no flags it takes about a minute. `pdctl bench kv` measures the KV transfer, and
    `pdctl bench report` compares saved runs.

    \b
    Example:
      pdctl bench
      pdctl bench --sweep --workload rag --goodput ttft:5000 tpot:100 itl:500
      pdctl bench --compare -t two-socket.yaml --workload disturbed --html r.html
    """
    from pdctl.bench.experiments.compare import Comparison
    from pdctl.bench.experiments.run import bench
    from pdctl.bench.experiments.sweep import check_sweepable
    from pdctl.bench.experiments.sweep import sweep as find_highest_rate
    from pdctl.bench.experiments.testbed import idle_machine
    from pdctl.bench.result import Report
    from pdctl.cli import bench_output as output

    target = target.with_vllms_address()
    target.check(needs_topology=compare)
    if compare and label:
        raise BadInputError("--compare names its runs after their layouts", "drop --label")
    options = load.defaulting_to(target.read_topology().workload if target.topology else None).to_options()
    if sweep:
        check_sweepable(options)
    if save_result or result_dir:
        result_file = output.result_path(result_dir, result_file)
    output.check_writable(result_file, html)

    with output.progress_bar() as progress:
        if compare:
            split = target.read_topology()
            machine = idle_machine(split, target.headers or ())
            report = Comparison(split, options, machine, repeats, progress, sweep=sweep).run()
        else:
            with target.server(progress, load.timeout) as server:
                if sweep:
                    report = find_highest_rate(server, options, label, progress)
                else:
                    report = Report(kind="run", runs=[bench(server, options, label, progress)])
    output.present(report, as_json, result_file, html, detailed)
    if compare and not as_json:
        output.print_next_step(report)
    output.exit_by(report)


@command.command()
def kv(
    name: NameArgument = None,
    topology: TopologyOption = None,
    connectors: Annotated[
        list[str] | None, typer.Option("--connector", metavar="NAME", help="Only tmpfs, nixl or mooncake.")
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option("--tokens", metavar="N", min=1, help="A prompt length; may be repeated."),
    ] = None,
    repeats: Annotated[int, flags.count("--repeats", help="Transfers of each size (3).", most=1000)] = 3,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    api_key_file: flags.ApiKeyFile = None,
    result_file: flags.ResultFile = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the KV transfer by size, beside this machine's memcpy.

    With -t, the topology is started once for each available connector. Without it, the running
    deployment is measured.

    \b
    Example:
      pdctl bench kv -t two-socket.yaml
    """
    from pdctl.bench.experiments.kv import KvReport, measure_connectors, measure_transfers
    from pdctl.bench.experiments.testbed import idle_machine
    from pdctl.bench.report.tables import kv_table
    from pdctl.cli import bench_output as output
    from pdctl.cli.output import print_json, warn

    target = BenchTarget(
        name, topology, model=model, overrides=overrides, python=python, api_key_file=api_key_file
    )
    target.check(needs_topology=bool(connectors))
    output.check_writable(result_file)
    found, sizes = KvReport(), tokens or ()
    try:
        with output.progress_bar() as progress:
            if topology is None:
                with target.server(progress) as server:
                    measure_transfers(server, sizes, repeats, progress, found)
            else:
                split = target.read_topology()
                machine = idle_machine(split)
                measure_connectors(split, machine, connectors or (), sizes, repeats, progress, found)
    except KeyboardInterrupt:
        found.interrupted = True
    output.save_json(found.to_json(), result_file)
    if as_json:
        print_json(found.to_json())
    elif found.handovers:
        output.print_table(kv_table(found))
    for warning in found.warnings:
        warn(warning)
    if found.interrupted:
        raise typer.Exit(output.INTERRUPTED)
    if not found.handovers:
        raise PdctlError("no KV transfer was measured", "see the warnings above")


@command.command()
def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Results of pdctl or vllm bench serve.")
    ],
    html: flags.Html = None,
    as_json: JsonOption = False,
) -> None:
    """Show saved results side by side.

    \b
    Example:
      pdctl bench report before.json after.json --html change.html
    """
    from pdctl.bench.result import merge_reports
    from pdctl.cli.bench_output import check_writable, present

    check_writable(html)
    present(merge_reports(files), as_json, None, html)
