"""A deployment's status, drawn live on a terminal and as plain lines elsewhere."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from pdctl.cli.output import console, say
from pdctl.proxy.settings import API_KEY_VARIABLE, read_api_key
from pdctl.runtime.status import InstanceStatus, Status, TrafficStatus
from pdctl.text import printable
from pdctl.units import format_cpu_list, format_size

_COLOURS = {"ready": "green", "failed": "red", "stopped": "dim"}
_SHOWN_EVENTS = 4
# `tr` drops a BOM, carriage returns and UTF-16's zeros; `awk` drops comments and the name.
_ASCII, _FIRST_KEY = r"tr -cd '\t\n -~'", r"awk -F '\t| # ' '/^ *[^# \t]/ {print $1; exit}'"


def show_summary(status: Status) -> None:
    say(_headline(status), f"bold {colour_of(status.state)}")
    for line, style in (*_summary(status), *_problems(status)):
        say(line, style)
    say(_next_step(status))


def colour_of(state: str) -> str:
    return _COLOURS.get(state, "yellow")


def _next_step(status: Status) -> str:
    name = status.name
    if status.state == "stopped":
        return "Start it with `pdctl up --topology FILE`."
    if status.state == "starting":
        return f"Follow its start with `pdctl top {name}`."
    if status.state == "ready":
        return f"More: `pdctl top {name}`, or `pdctl status {name} --verbose`."
    if failed := next((each.name for each in status.instances if each.state == "failed"), None):
        again = name if status.state == "failed" else f"{failed} --name {name}"
        return f"See `pdctl logs {failed} --name {name}`. Once it is mended, run `pdctl restart {again}`."
    if status.error:
        return f"See `pdctl logs {name}`, and `pdctl doctor`."
    return f"pdctl is restarting or stopping a part of it. Follow that with `pdctl top {name}`."


def show(status: Status) -> None:
    if console().is_terminal:
        console().print(_picture(status))
        return
    say(_headline(status))
    for instance in status.instances:
        say(f"{instance.name}: " + ", ".join(f"{key} {value}" for key, value in _cells(instance).items()))
    for line, _ in _details(status):
        say(line)


@contextmanager
def live(
    *, stderr: bool = False, keep: bool = False, headline: bool = True
) -> Iterator[Callable[[Status], None]]:
    """Gives a function to call with each new status."""
    screen = console(stderr=stderr)
    if screen.is_terminal and not screen.is_dumb_terminal:
        from rich.live import Live

        with Live(console=screen, auto_refresh=False, transient=not keep) as view:
            yield lambda status: view.update(_picture(status), refresh=True)
        return

    shown: set[str] = set()

    def print_changes(status: Status) -> None:
        states = [f"{each.name}: {_state(each)}" for each in status.instances]
        lines = [*status.events, *states, *([_headline(status)] if headline else [])]
        for line in lines:
            if line not in shown:
                say(line, stderr=stderr)
        shown.clear()
        shown.update(lines)

    yield print_changes


def show_ready(status: Status, api_key_file: str | None, *, is_pooling: bool = False) -> None:
    show(status)
    body = json.dumps({"model": status.model, "prompt": "The capital of France is", "max_tokens": 16})
    key = _key_option(api_key_file)
    if status.url.startswith("https:"):  # the certificate is for the name that clients use
        key += " --insecure"
    say("\nTry it:")
    request = f"/v1/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
    # An embedding model and a reranker have no other route in common.
    say(f"  curl {status.url}{f'/v1/models{key}' if is_pooling else request}")


def _key_option(file: str | None) -> str:
    if file:
        source = f"{_ASCII} < {shlex.quote(str(Path(file).expanduser().absolute()))}"
    elif read_api_key(None):
        source = f"printenv {API_KEY_VARIABLE} | {_ASCII}"
    else:
        return ""
    return f' -H "Authorization: Bearer $({source} | {_FIRST_KEY})"'


def _kv_lines(status: Status) -> Iterator[tuple[str, str]]:
    yield _transfer_line(status), ""
    sources = asdict(status.prompt_tokens)
    if total := sum(sources.values()):
        shares = ", ".join(f"{count / total:.0%} {source}" for source, count in sources.items())
        yield f"Prompt tokens: {shares}", ""


def _transfer_line(status: Status) -> str:
    transfer = status.transfer
    if transfer.connector == "none":
        return "KV transfer: none; each engine does the whole job"
    parts = [transfer.connector + (f" over {transfer.ucx_tls}" if transfer.ucx_tls else "")]
    parts.append("verified" if transfer.verified else "not verified")
    if transfer.bytes_per_second:
        parts.append(f"{format_size(transfer.bytes)} at {transfer.bytes_per_second / 1e9:.2f} GB/s")
    parts += [f"{transfer.failed_loads} failed", f"{transfer.fallbacks} fallbacks"]
    return "KV transfer: " + ", ".join(parts)


def _traffic_lines(traffic: TrafficStatus) -> Iterator[tuple[str, str]]:
    cached = f" ({traffic.cached_tokens:,} cached)" if traffic.cached_tokens else ""
    lengths = f"prompts of {traffic.prompt_tokens:,} tokens{cached} and answers of {traffic.answer_tokens:,}"
    yield f"Traffic: {traffic.requests:,} recent requests, with {lengths}", ""
    if better := traffic.better_ratio:
        yield f"Another ratio would serve about {better.gain:.1f}× as many: {better.layout}", "yellow"
        yield "To change to it, set this in the topology and run `pdctl reload`:", ""
        yield from ((f"  {line}", "") for line in better.lines)


def _picture(status: Status) -> Group:
    starting = status.state == "starting"
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    for index, instance in enumerate(status.instances):
        cells = {"instance": instance.name, **_cells(instance)}
        if starting:
            cells = {"instance": instance.name, "cpus": cells["cpus"], "state": _state(instance)}
        for key in cells if index == 0 else ():
            table.add_column(key, overflow="fold")
        colour = colour_of(instance.state)
        table.add_row(*(Text(value, colour if key == "state" else "") for key, value in cells.items()))
    lines = [] if starting else _details(status)
    return Group(
        Text(printable(_headline(status)), f"bold {colour_of(status.state)}"),
        table,
        *(Text(printable(line), style) for line, style in lines),
    )


def _headline(status: Status) -> str:
    where = f" at {status.url}" if status.state in ("ready", "degraded") else ""
    return f"{status.name} is {status.state}{where}"


def _state(instance: InstanceStatus) -> str:
    return f"{instance.state} ({instance.phase})" if instance.phase else instance.state


def _cells(instance: InstanceStatus) -> dict[str, str]:
    memory = [f"{format_size(size)} on node {node}" for node, size in instance.memory_by_node.items()]
    devices = {"devices": format_cpu_list(instance.devices)} if instance.devices else {}
    return {
        "state": instance.state,
        "cpus": format_cpu_list(instance.cpus),
        **devices,
        "memory": " + ".join(memory) or f"node {format_cpu_list(instance.memory_nodes)}",
        "run/wait": f"{instance.running}/{instance.waiting}",
        "kv": f"{instance.kv_use:.0%}",
        "restarts": str(instance.restarts),
    }


def _summary(status: Status) -> Iterator[tuple[str, str]]:
    if status.state in ("stopped", "failed"):
        yield f"Model: {status.model}", ""
        return
    roles = Counter(each.role for each in status.instances)
    ready = Counter(each.role for each in status.instances if each.state == "ready")
    counts = [
        f"{count} {role}" if ready[role] == count else f"{ready[role]} of {count} {role}"
        for role, count in roles.items()
    ]
    yield f"Model: {status.model}, on {' + '.join(counts)}", ""
    if len(checkpoints := _checkpoint_lines(status)) > 1:
        yield from checkpoints
    if status.state != "starting":
        yield from _kv_lines(status)
    if status.traffic and status.traffic.better_ratio:
        yield from _traffic_lines(status.traffic)


def _checkpoint_lines(status: Status) -> list[tuple[str, str]]:
    lines = []
    for checkpoint in dict.fromkeys(each.checkpoint for each in status.instances if each.checkpoint):
        names = ", ".join(each.name for each in status.instances if each.checkpoint == checkpoint)
        lines.append((f"Checkpoint: {checkpoint} on {names}", ""))
    return lines


def _details(status: Status) -> list[tuple[str, str]]:
    lines = [(f"Model: {status.model}", ""), *_checkpoint_lines(status), *_kv_lines(status)]
    if status.traffic:
        lines += _traffic_lines(status.traffic)
    for each in status.instances:
        if each.borrow_cpus:
            now = (
                f"has borrowed {format_cpu_list(each.borrowed_cpus)}"
                if each.borrowed_cpus
                else "has none now"
            )
            lines.append((f"{each.name} may borrow CPUs {format_cpu_list(each.borrow_cpus)}, and {now}", ""))
        if each.repinned_threads:
            lines.append((f"{each.name}: {each.repinned_threads} misplaced threads were pinned back", "dim"))
    return [*lines, *_problems(status)]


def _problems(status: Status) -> Iterator[tuple[str, str]]:
    unready: dict[str, list[str]] = {}
    for each in status.instances:
        if each.state not in ("ready", "stopped"):
            unready.setdefault(_state(each), []).append(each.name)
    for state, names in unready.items():
        yield f"{', '.join(names)}: {state}", ""
    for each in status.instances:
        if each.last_error not in ("", status.error):
            yield f"Last error of {each.name}: {each.last_error}", "yellow"
        if each.fix not in ("", status.fix):
            yield f"fix: {each.fix}", ""
    if status.state == "degraded":
        yield from ((event, "dim") for event in status.events[-_SHOWN_EVENTS:])
    if status.error:
        yield f"error: {status.error}", "red"
    if status.fix:
        yield f"fix: {status.fix}", ""
