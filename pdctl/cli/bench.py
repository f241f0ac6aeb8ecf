"""`pdctl bench`, with `kv` and `report`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from pdctl.cli import bench_options as flags
from pdctl.cli.options import JsonOption, ModelOption, NameArgument, PythonOption, SetOption, TopologyOption
from pdctl.errors import BadInputError, PdctlError

if TYPE_CHECKING:
    from pdctl.bench.progress import Progress
    from pdctl.bench.server import Server
    from pdctl.topology.schema import Topology


class _RunByDefault(TyperGroup):
    """`pdctl bench X` is `pdctl bench run X`, so that a deployment's name can follow `bench`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args and args[0] in self.commands else ["run", *args])


command = typer.Typer(
    cls=_RunByDefault,
    rich_markup_mode=None,
    help="Measure a server, or find out whether splitting pays.\n\n\b\nExample:\n  pdctl bench",
)


def read_topology(given: dict[str, Any]) -> "Topology":
    from pdctl.topology.load import load_topology

    return load_topology(given["topology"], given["model"], given["overrides"] or (), given["python"])


def _check_target(given: dict[str, Any]) -> None:
    if sum(given.get(key) is not None for key in ("name", "url", "topology")) > 1:
        raise BadInputError("more than one thing to measure", "give a deployment's name, or -t, or --url")
    if given["topology"] is None:
        if given.get("compare") or given["overrides"] or given["python"] or given.get("connectors"):
            raise BadInputError("--compare, --connector, --set and --python need a topology", "add -t FILE")
        if given["model"] and given.get("url") is None:
            raise BadInputError("a running deployment has its own model", "drop --model, or add -t or --url")
    elif given["api_key_file"]:
        raise BadInputError("a topology brings its own key", "use --set proxy.api_key_file=FILE")
    if given.get("endpoint") and given["url"] is None:
        raise BadInputError("--endpoint and --backend openai-chat go with --url", "add --url URL")


def _with_vllms_address(given: dict[str, Any]) -> dict[str, Any]:
    """Turns --host, --port and --backend into the URL and the endpoint that they stand for."""
    from pdctl.bench.server import CHAT, COMPLETIONS
    from pdctl.runtime.ports import url_of

    url, backend = given["url"], given["backend"]
    if given["host"] is not None or given["port"] is not None:
        if url is not None:
            raise BadInputError("there are two addresses", "give --url, or --host and --port")
        url = url_of(given["host"] or "127.0.0.1", given["port"] or 8000)
    endpoints = {None: None, "openai": COMPLETIONS, "vllm": COMPLETIONS, "openai-chat": CHAT}
    if backend not in endpoints:
        raise BadInputError(f"there is no backend {backend!r}", "choose openai, vllm or openai-chat")
    # A deployment is always asked for completions.
    implied = endpoints[backend] if url is not None or backend == "openai-chat" else None
    return given | {"url": url, "endpoint": given["endpoint"] or implied}


@contextmanager
def _server(given: dict[str, Any], progress: "Progress") -> Iterator["Server"]:
    from pdctl.bench import deployments

    headers = given["headers"] or ()
    if given["topology"] is not None:
        topology = read_topology(given)
        machine = deployments.idle_machine(topology, headers)
        progress.start(f"Starting {topology.name}")
        with machine.serve(topology) as server:
            yield server
    elif given["url"] is not None:
        progress.start("Connecting")
        yield deployments.server_at(
            given["url"], given["model"], given["api_key_file"], headers, given["endpoint"], given["timeout"]
        )
    else:
        yield deployments.running_server(given["name"], given["api_key_file"], headers)


@command.command(cls=flags.GoodputCommand)
def run(
    context: typer.Context,
    name: NameArgument = None,
    topology: TopologyOption = None,
    url: Annotated[
        str | None, typer.Option("--url", "--base-url", metavar="URL", help="Any OpenAI-style server.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run -t split, as replicas, and as one engine.")
    ] = False,
    repeats: Annotated[
        int, flags.count("--repeats", help="Runs of each in --compare (3).", least=2, most=100)
    ] = 3,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Find the highest rate that meets --goodput.")
    ] = False,
    targets: flags.Goodput = None,
    preset: flags.Preset = None,
    dataset: flags.Dataset = None,
    input_len: flags.InputLen = None,
    output_len: flags.OutputLen = None,
    range_ratio: flags.RangeRatio = 0,
    prefix_len: flags.PrefixLen = None,
    length_scale: flags.LengthScale = 1,
    time_scale: flags.TimeScale = 1,
    streams: flags.Streams = 2,
    long_prompts: flags.LongPrompts = 3,
    prefix_cache: flags.PrefixCache = False,
    ignore_eos: flags.IgnoreEos = True,
    num_prompts: flags.NumPrompts = None,
    request_rate: flags.RequestRate = None,
    burstiness: flags.Burstiness = 1,
    duration: flags.Duration = None,
    max_concurrency: flags.MaxConcurrency = None,
    num_warmups: flags.NumWarmups = None,
    seed: flags.Seed = 0,
    timeout: flags.Timeout = 600,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "--served-model-name", metavar="MODEL", help="Instead of the file's or the URL's."
        ),
    ] = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    host: Annotated[str | None, typer.Option("--host", metavar="HOST", help="Instead of --url.")] = None,
    port: Annotated[int | None, flags.count("--port", help="Instead of --url.", most=65535)] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="openai, or openai-chat.")] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="PATH", help="Instead of /v1/completions.")] = None,
    headers: Annotated[
        list[str] | None, typer.Option("--header", metavar="NAME=VALUE", help="Send this header too.")
    ] = None,
    api_key_file: flags.ApiKeyFile = None,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="The run's name in reports.")] = None,
    save_result: Annotated[
        bool, typer.Option("--save-result", help="Save the JSON under a dated name.")
    ] = False,
    result_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the JSON in this folder.")
    ] = None,
    result_file: flags.ResultFile = None,
    detailed: flags.Detailed = False,
    percentiles: flags.Percentiles = None,
    html: flags.Html = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the running deployment, a topology (-t) or any server (--url).

    With no flags it takes about a minute. `pdctl bench kv` measures the KV hand-over, and
    `pdctl bench report` compares saved runs.

    \b
    Example:
      pdctl bench
      pdctl bench --sweep --workload rag --goodput ttft:5000 tpot:100 itl:500
      pdctl bench --compare -t two-socket.yaml --workload disturbed --html r.html
    """
    from pdctl.bench.result import Report
    from pdctl.bench.run import bench
    from pdctl.bench.sweep import check_sweepable
    from pdctl.bench.sweep import sweep as find_highest_rate
    from pdctl.cli import bench_output as output

    given = _with_vllms_address(context.params)
    _check_target(given)
    if compare and label:
        raise BadInputError("--compare names its runs after their layouts", "drop --label")
    if compare and sweep:
        raise BadInputError(
            "--compare runs at one rate", "`pdctl tune` compares layouts by their highest rate"
        )
    options = flags.read_options(context.params)
    if sweep:
        check_sweepable(options)
    if save_result or result_dir:
        result_file = output.result_path(result_dir, result_file)
    output.check_writable(result_file, html)

    with output.progress_bar() as progress:
        if compare:
            from pdctl.bench.compare import compare as compare_layouts
            from pdctl.bench.deployments import idle_machine

            split = read_topology(context.params)
            report = compare_layouts(split, options, idle_machine(split, headers or ()), repeats, progress)
        else:
            with _server(given, progress) as server:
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
    context: typer.Context,
    name: NameArgument = None,
    topology: TopologyOption = None,
    connectors: Annotated[
        list[str] | None, typer.Option("--connector", metavar="NAME", help="Only tmpfs, nixl or mooncake.")
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option("--tokens", metavar="N", min=1, help="A prompt length; may be repeated."),
    ] = None,
    repeats: Annotated[int, flags.count("--repeats", help="Hand-overs of each size (3).", most=1000)] = 3,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    api_key_file: flags.ApiKeyFile = None,
    result_file: flags.ResultFile = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the KV hand-over by size, beside this machine's memcpy.

    With -t, the topology is started once for each available connector. Without it, the running
    deployment is measured.

    \b
    Example:
      pdctl bench kv -t two-socket.yaml
    """
    from pdctl.bench.deployments import idle_machine, running_server
    from pdctl.bench.kv import CONNECTORS, bench_kv, measure_handovers
    from pdctl.bench.tables import kv_table
    from pdctl.cli import bench_output as output
    from pdctl.cli.output import print_json, warn

    _check_target(context.params)
    output.check_writable(result_file)
    with output.progress_bar() as progress:
        if topology is None:
            found = measure_handovers(running_server(name, api_key_file), tokens or (), repeats, progress)
        else:
            split = read_topology(context.params)
            found = bench_kv(
                split, idle_machine(split), connectors or CONNECTORS, tokens or (), repeats, progress
            )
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
        raise PdctlError("no hand-over was measured", "see the warnings above")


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
