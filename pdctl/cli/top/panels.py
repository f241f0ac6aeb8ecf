"""The frame's parts below the cores. Columns have fixed widths, so that nothing jumps as figures change."""

from collections.abc import Sequence
from math import ceil

from rich.segment import Segment

from pdctl.cli.deployment_view import colour_of
from pdctl.cli.top.cells import Line, amount, duration, length, text
from pdctl.cli.top.machine import COLOURS, SHAPES, Machine
from pdctl.cli.top.traffic import Latency, Traffic
from pdctl.cli.top.watcher import Rates, Snapshot
from pdctl.proxy.activity import SLOT_SECONDS
from pdctl.runtime.status import InstanceStatus
from pdctl.units import format_cpu_list, format_size

_BARS = " ▁▂▃▄▅▆▇█"
_STAGES = {"queue": "yellow", "prefill": COLOURS["prefill"], "transfer": "blue", "decode": COLOURS["decode"]}
_SCALES = [step * 10**power for power in range(-3, 3) for step in (1, 2, 5)]  # round, so they seldom change
_FULL_KV = 0.9
_NO_KEY = "(no key)"


def engines(
    snapshot: Snapshot, machine: Machine, width: int, height: int, selected: str | None
) -> list[Line]:
    """Where they don't all fit, each role's total comes first, until one is selected."""
    everyone = snapshot.status.instances
    rows = [(each.name, [each]) for each in everyone]
    title, start = "Engines", 0
    if len(rows) > height:
        if selected:
            index = next((at for at, each in enumerate(everyone) if each.name == selected), 0)
            start = min(max(index - height // 2, 0), len(rows) - height)
        else:
            roles = {role: [each for each in everyone if each.role == role] for role in COLOURS}
            rows[:0] = [(f"{len(peers)} {role}", peers) for role, peers in roles.items() if len(peers) > 1]
        title = f"Engines ({len(everyone)})"
    names = max([12, *(len(name) + 2 for name, _ in rows)])
    is_wide, bar = width >= 100, min(max(width - names - 60, 0), 6 if width < 100 else 12)
    heading = [
        *(text(title, "bold", names + 2), text("state", "dim", 11), text("cores", "dim", -5)),
        *(text("run", "dim", -9), text("wait", "dim", -5), text("  KV use", "dim", bar + 7)),
        *(text("prompt/s", "dim", -9), text("answer/s", "dim", -9)),
    ]
    if is_wide:
        place = "devices" if any(each.devices for each in everyone) else "CPUs"
        heading += [text("KV in", "dim", -13), text(f"  {place}", "dim")]

    def row(name: str, group: Sequence[InstanceStatus]) -> Line:
        first, colour = group[0], COLOURS[group[0].role]
        ready = sum(each.state == "ready" for each in group)
        state, is_selected = first.state if len(group) == 1 else f"{ready} ready", name == selected
        tone = first.state if len(group) == 1 else "ready" if ready == len(group) else "degraded"
        line = [
            text("› " if is_selected else f"{SHAPES[first.role]} ", colour),
            text(name, "bold underline" if is_selected else "bold" if len(group) > 1 else ""),
            text(" " * (names - len(name))),
            text(state, "" if tone == "ready" else colour_of(tone), 11),
        ]
        if len(group) == 1 and first.state not in ("ready", "draining"):
            return [*line, text(first.phase or first.last_error, "dim")]
        rates = Rates(*map(sum, zip(*(snapshot.rates[each.name] for each in group), strict=True)))
        borrowed = sum(machine.borrowed[each.name] for each in group)
        kv_use = sum(each.kv_use for each in group) / len(group)
        filled = min(ceil(kv_use * bar), bar)
        line += [
            _figure(sum(machine.busy[each.name] for each in group) - borrowed, 5),
            text(f" +{borrowed}" if borrowed else "", colour, 5),
            _figure(sum(each.running for each in group), 4),
            _figure(sum(each.waiting for each in group), 5, "yellow"),
            text("  " + "━" * filled, "red" if kv_use >= _FULL_KV else colour),
            text("─" * (bar - filled), "dim"),
            text(f"{kv_use:.0%}", "" if kv_use else "dim", -5),
            *(_figure(rates.prompt_tokens, 9), _figure(rates.answer_tokens, 9)),
        ]
        if is_wide:
            own = format_cpu_list(each for engine in group for each in engine.devices or engine.cpus)
            loaded = f"{format_size(rates.kv_bytes)}/s" if rates.kv_bytes else ""
            line += [text(loaded, "", -13), text(f"  {own}", "dim")]
        return line

    return [heading, *(row(*each) for each in rows[start : start + height])]


def kv_flow(snapshot: Snapshot, width: int, height: int, selected: str | None) -> list[Line]:
    """The busiest pairs, and before them those of the selected engine."""
    transfer = snapshot.status.transfer
    if transfer.connector == "none":
        return []
    speed = sum(each.kv_bytes for each in snapshot.rates.values())
    lines = [[text("KV", "bold", 4), text(f"{format_size(speed)}/s", "" if speed else "dim", 13)]]
    if transfer.failed_loads:
        lines[0].append(text(f"{transfer.failed_loads} failed  ", "red"))
    flows = sorted(snapshot.traffic.flows, key=lambda flow: selected not in flow)
    if not flows:
        lines[0].append(text(f"no handover over {transfer.connector} in the last minute", "dim"))
    for index, (source, target, rate) in enumerate(flows):
        pair = [text(source, COLOURS["prefill"]), text(" → ", "dim"), text(target, COLOURS["decode"])]
        pair += [text(f" {amount(rate)}"), text("/s", "dim")]
        if length(lines[-1]) + length(pair) > width - 4:
            if len(lines) >= height:
                lines[-1].append(text(f"+{len(flows) - index}", "dim"))
                break
            lines.append([text("", "", 17)])
        lines[-1] += [*pair, text("  ")]
    return lines


def latency(title: str, colour: str, figures: Latency, width: int, height: int) -> list[Line]:
    """A bar for each slot's longest time, over as many whole minutes as fit."""
    heading = [text(title, "bold"), text("  p50 ", "dim"), text(duration(figures.median), "", 6)]
    heading += [text("  max ", "dim"), text(duration(figures.longest))]
    per_minute = 60 // SLOT_SECONDS
    minutes = max(min(width - 14, len(figures.slots)) // per_minute, 1)
    values = figures.slots[-minutes * per_minute :]
    highest = max(filter(None, values), default=0)
    top = next((each for each in _SCALES if each >= 1.2 * highest), highest)
    levels = [max(round(value / top * 8 * height), 1) if value else 0 for value in values]
    rows = [
        [
            text(_BARS[min(max(level - 8 * row, 0), 8)], f"{colour} dim")
            if level or row
            else text("·", "dim")
            for level in levels
        ]
        for row in reversed(range(height))
    ]
    rows[-1].append(text(f" {minutes} min", "dim"))
    if highest:
        rows[0].append(text(f" ≤{duration(top)}", "dim"))
    return [heading, *rows]


def keys(traffic: Traffic, width: int, height: int) -> list[Line]:
    columns = (
        {"now": 4, "req/min": 8, "prompt/s": 9, "answer/s": 9} if width >= 44 else {"now": 4, "tok/s": 7}
    )
    names = max(min(width - sum(columns.values()), 40), 1)
    title = f"Keys ({amount(len(traffic.keys))})" if len(traffic.keys) > height else "Keys"
    lines = [[text(title, "bold", names), *(text(name, "dim", -size) for name, size in columns.items())]]
    for key in traffic.keys[:height]:
        values = {"now": key.active, "req/min": key.requests, "tok/s": key.prompt_rate + key.answer_rate}
        values |= {"prompt/s": key.prompt_rate, "answer/s": key.answer_rate}
        figures = (_figure(values[name], size) for name, size in columns.items())
        lines.append([text(key.name or _NO_KEY, "" if key.name else "dim", names), *figures])
    return lines


def requests(snapshot: Snapshot, width: int, height: int) -> list[Line]:
    traffic = snapshot.traffic
    for gap, letters in (("  ", None), (" ", None), (" ", 3)):
        heading = [text("Requests", "bold")]
        for stage, colour in _STAGES.items():
            if count := traffic.stages[stage]:
                heading += [text(f"{gap}{amount(count)} "), text(stage[:letters], colour)]
        if length(heading) <= width:
            break
    if not traffic.requests:
        return [heading, [text(traffic.problem or "None under way.", "dim")]][: height + 1]
    shown, lines = traffic.requests[:height], [heading]
    # `logs --request` takes a whole id, so that comes before the engine. Else its end tells requests apart.
    room, id_width = max(width - 31, 2), max((len(each["id"]) for each in shown), default=0)
    if id_width > room - 15:
        id_width = min(7, room // 3)
    engine_width = 11 if room - id_width >= 15 + 11 else 0
    key_width = min(room - id_width - engine_width - 1, 24)
    for each in shown:
        tail = each["id"] if len(each["id"]) <= id_width else "…" + each["id"][-max(id_width - 1, 1) :]
        prompt = amount(each["prompt_tokens"]) if each["prompt_tokens"] else ""
        answer = f" → {amount(each['answer_tokens'])}" if each["answer_tokens"] else ""
        line = [text(each["client"] or _NO_KEY, "" if each["client"] else "dim", key_width), text(" ")]
        line += [text(each["stage"], _STAGES[each["stage"]], 9), text(each["engine"], "dim", engine_width)]
        line += [text(duration(max(snapshot.now - each["began"], 0)), "", -7), text(prompt, "", -6)]
        line += [text(answer, "", 8), text(" "), text(tail, "dim", id_width)]
        if width - length(line) > 12:
            line.append(text(f"  {each['model']}", "dim"))
        lines.append(line)
    return lines


def _figure(value: float, width: int, style: str = "") -> Segment:
    return text(amount(value), style if value else "dim", -width)
