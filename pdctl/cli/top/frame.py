"""One frame, as a function of a snapshot and a size. It needs no Textual, so `--once` starts quickly."""

import time
from typing import Literal

from rich.console import Console
from rich.segment import SegmentLines

from pdctl.cli.deployment_view import colour_of
from pdctl.cli.top import panels
from pdctl.cli.top.cells import Line, beside, duration, fit, length, spread, text
from pdctl.cli.top.machine import COLOURS, Machine
from pdctl.cli.top.watcher import Snapshot
from pdctl.runtime.status import Status

Zoom = Literal["engines", "keys", "requests"]
_LEAST_ROWS = 3  # of a table
_LISTED_ONCE = 20  # requests and keys
_TALLEST_CHART = 3


def draw(
    snapshot: Snapshot, width: int, height: int, selected: str | None = None, zoom: Zoom | None = None
) -> list[Line]:
    """At most `height` lines, none wider than `width`."""
    inner, machine = max(width - 2, 20), Machine(snapshot)
    head = [_headline(snapshot.status, inner), *_notice(snapshot.status)]
    room = max(height - len(head) - 2, 1)
    match zoom:
        case "engines":
            flow = panels.kv_flow(
                snapshot, inner, max(room - 1 - len(snapshot.status.instances), 1), selected
            )
            body = [[], *panels.engines(snapshot, machine, inner, room - len(flow), selected), *flow]
        case "keys":
            body = [[], *panels.keys(snapshot.traffic, inner, room)]
        case "requests":
            body = [[], *panels.requests(snapshot, inner, room)]
        case None:
            body = _overview(snapshot, machine, inner, height - len(head), selected)
    return [fit([text(" "), *line], width) for line in [*head, *body][:height]]


def print_frame(console: Console, snapshot: Snapshot) -> None:
    """With every engine, however tall that makes it."""
    lines = draw(snapshot, console.width, 2 * len(snapshot.status.instances) + 2 * _LISTED_ONCE + 16)
    for line in lines:
        while line and not line[-1].text.strip():  # padding
            line.pop()
    console.print(SegmentLines(lines, new_lines=True))


def _overview(
    snapshot: Snapshot, machine: Machine, width: int, height: int, selected: str | None
) -> list[Line]:
    """Rows go to the tables' first lines, then to the gaps between the parts, then to all that can grow."""
    traffic, engines = snapshot.traffic, len(snapshot.status.instances)
    cores = machine.lines(width, max(height // 3, 1), selected)
    flow = panels.kv_flow(snapshot, width, 1, selected)
    spare = height - len(cores) - len(flow) - 4  # three headings, and a chart's one row

    def take(wanted: int) -> int:
        nonlocal spare
        taken = max(min(wanted, spare), 0)
        spare -= taken
        return taken

    engine_rows, request_rows = take(min(engines, _LEAST_ROWS + 1)), take(_LEAST_ROWS)
    gaps = take(4)
    engine_rows += take(min(engines - engine_rows, spare * 2 // 3))
    chart_rows = 1 + take(min(_TALLEST_CHART - 1, spare // 3))
    if flow and spare > 4:
        flow = panels.kv_flow(snapshot, width, min(1 + spare // 4, 4), selected)
        take(len(flow) - 1)
    request_rows += take(spare)

    half, left = (width - 2) // 2, 46 if width >= 116 else max(width // 4 + 5, 24)
    parts = [
        cores,
        [*panels.engines(snapshot, machine, width, engine_rows, selected), *flow],
        beside(
            panels.latency("First token", COLOURS["prefill"], traffic.first_token, half, chart_rows),
            panels.latency("Token gap", COLOURS["decode"], traffic.token_gap, half, chart_rows),
            half,
        ),
        beside(
            panels.keys(traffic, left, request_rows),
            panels.requests(snapshot, width - left - 4, request_rows),
            left + 2,
        ),
    ]
    for part in parts[len(parts) - gaps :]:
        part.insert(0, [])
    return [line for part in parts for line in part]


def _headline(status: Status, width: int) -> Line:
    line = [text(status.name, "bold"), text(f"  {status.state}", f"bold {colour_of(status.state)}")]
    where = []
    if status.state in ("ready", "degraded"):
        where = [text(f"{status.url}  up {duration(max(time.time() - status.started_at, 1))}", "dim")]
    room = width - length(line) - 2
    room -= length(where) + 2 if room - length(where) > 16 else 0
    model = status.model if len(status.model) <= room else status.model.rstrip("/").rpartition("/")[2]
    return spread([*line, text("  "), text(model, "", max(room, 0))], where, width)


def _notice(status: Status) -> list[Line]:
    """What is wrong, since the engine that it concerns may be out of sight."""
    if status.error:
        return [[text(status.error, "red"), text(f"  {status.fix}")]]
    if status.state == "stopped":
        return [[text("It shows here again after the next `pdctl up`.", "dim")]]
    unready = [f"{each.name}: {each.state}" for each in status.instances if each.state != "ready"]
    if status.state == "degraded" and (words := unready or status.events[-1:]):
        return [[text(", ".join(words), "yellow")]]
    return []
