"""A report as tables of text, which the terminal and the HTML page both show."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from pdctl.bench.experiments.kv import KvReport
from pdctl.bench.metrics.slo import METRICS
from pdctl.bench.report.figures import MISSING, interval, number, percent
from pdctl.bench.result import TOKEN_SOURCES, Latencies, Report, Run
from pdctl.units import format_size

COLUMNS = ("median", "p90", "p99", "max")
STAGES = ("queue", "prefill", "transfer", "decode")

Figure = tuple[float | None, Callable[[float], str]]  # a value, and how to show it


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Without the rows that hold no figure."""
    return Table(header, [row for row in rows if set(row[1:]) != {MISSING}])


def _latencies(title: str, latencies: Latencies) -> Table:
    rows = [[metric.upper(), *(number(latencies.ms(c, metric)) for c in COLUMNS)] for metric in METRICS]
    return _table([title, *COLUMNS], rows)


def _figures(run: Run) -> dict[str, Figure]:
    """All that can be compared between runs, by the name of its row."""
    figures: dict[str, Figure] = {
        "requests/s": (run.request_throughput, number),
        "output tokens/s": (run.output_throughput, number),
        "goodput, requests/s": (run.request_goodput, number),
        "on target": (run.attainment, percent),
        **{f"{m.upper()} {c}, ms": (run.ms(c, m), number) for m in METRICS for c in COLUMNS},
    }
    for name, group in run.groups.items():
        for c, m in (("median", "ttft"), ("p90", "ttft"), ("max", "itl")):
            figures[f"{name}: {m.upper()} {c}, ms"] = group.ms(c, m), number
    if tokens := run.prompt_tokens:
        figures |= {f"prompt tokens {source}": (tokens.share(source), percent) for source in TOKEN_SOURCES}
        # Shares flatter a split layout, where a prompt counts twice.
        figures["tokens computed"] = tokens.computed, "{:,.0f}".format
    if parts := run.breakdown:
        figures["really split"] = parts.split_share, percent
        figures |= {f"first token: {stage}, ms": (getattr(parts, f"{stage}_ms"), number) for stage in STAGES}
    return figures


def _cell(name: str, *runs: Run) -> str:
    """Of repeated runs, the median, with half the range as the noise."""
    figures = [_figures(run).get(name, (None, number)) for run in runs]
    if not (known := [(value, show) for value, show in figures if value is not None]):
        return MISSING
    values, show = [value for value, _ in known], known[0][1]
    return show(median(values)) + (f" ±{show((max(values) - min(values)) / 2)}" if values[1:] else "")


def _single(run: Run) -> list[Table]:
    totals = [
        ["completed", f"{run.completed:,}"],
        ["failed", f"{run.failed:,}"],
        *([f"failed {name}", f"{group.failed:,}"] for name, group in run.groups.items() if group.failed),
        ["duration, s", number(run.duration)],
        *([name, _cell(name, run)] for name in ("requests/s", "output tokens/s")),
        ["total tokens/s", number(run.total_token_throughput)],
        *([name, _cell(name, run)] for name in ("goodput, requests/s", "on target", "really split")),
    ]
    tables = [_table(["Requests", ""], totals), _latencies("Latency, ms", run)]
    tables += [_latencies(f"{name}, ms", group) for name, group in run.groups.items()]
    means = ["mean", *(_cell(f"first token: {stage}, ms", run) for stage in STAGES)]
    tables.append(_table(["First token, ms", *STAGES], [means]))
    if tokens := run.prompt_tokens:
        counts = ["all engines", *(f"{getattr(tokens, source):,}" for source in TOKEN_SOURCES)]
        shares = ["share", *(percent(tokens.share(source)) for source in TOKEN_SOURCES)]
        tables.append(Table(["Prompt tokens", *TOKEN_SOURCES], [counts, shares]))
    return [table for table in tables if table.rows]


def _side_by_side(report: Report) -> Table:
    groups = report.by_label()
    whole = [[run for run in runs if not run.interrupted] or runs for runs in groups.values()]
    names = dict.fromkeys(name for run in report.runs for name in _figures(run))
    rows = [
        ["runs", *(str(len(runs)) for runs in groups.values())],
        ["completed", *(f"{sum(run.completed for run in runs):,}" for runs in groups.values())],
        ["failed", *(f"{sum(run.failed for run in runs):,}" for runs in groups.values())],
        *([name, *(_cell(name, *runs) for runs in whole)] for name in names),
    ]
    return _table(["", *groups], rows)


def rate_of(run: Run) -> float:
    return float(run.request_rate)


def _by_rate(label: str, runs: Sequence[Run]) -> list[Table]:
    runs = sorted(runs, key=rate_of)
    rows = [
        [
            f"{number(rate_of(run))}/s" + (" (cut short)" if run.interrupted else ""),
            percent(run.attainment) + (", queue grew" if run.queue_grew else ""),
            f"{run.failed}/{run.completed + run.failed}",
            *(number(run.ms(*key)) for key in (("p90", "ttft"), ("p90", "tpot"), ("max", "itl"))),
        ]
        for run in runs
    ]
    tables = [Table([label, "on target", "failed", "TTFT p90", "TPOT p90", "ITL max"], rows)]
    columns = {f"{group}: TTFT p90": f"{group}: TTFT p90, ms" for run in runs for group in run.groups}
    if any(run.prompt_tokens for run in runs):
        columns |= {source: f"prompt tokens {source}" for source in TOKEN_SOURCES}
    if columns:
        details = [
            [row[0], *(_cell(name, run) for name in columns.values())]
            for row, run in zip(rows, runs, strict=True)
        ]
        tables.append(Table([label, *columns], details))
    return tables


def has_rates(report: Report) -> bool:
    return any(len({run.request_rate for run in runs}) > 1 for runs in report.by_label().values())


def _paired(report: Report) -> list[Table]:
    rates = [[label, interval(rate)] for label, rate in report.rates.items()]
    ratios = [
        [name, *(interval(each[name], "×") if name in each else MISSING for each in report.ratios.values())]
        for name in dict.fromkeys(name for each in report.ratios.values() for name in each)
    ]
    tables = [
        Table(["Sustained", "requests/s (95% interval)"], rates),
        Table(["Split over (95% interval)", *report.ratios], ratios),
    ]
    return [table for table in tables if table.rows]


def tables_of(report: Report) -> list[Table]:
    if report.kind == "run":
        return _single(report.runs[0])
    if report.kind not in ("sweep", "tune") and not has_rates(report):
        return [_side_by_side(report), *_paired(report)]
    by_rate = [table for label, runs in report.by_label().items() for table in _by_rate(label, runs)]
    return [*by_rate, *_paired(report)]


def facts_of(report: Report) -> list[tuple[str, str]]:
    """What was run. A fact that differs between the runs is given for each label."""
    labels = {}
    for label, (run, *_) in report.by_label().items():
        arrivals = "all at once" if run.request_rate == "inf" else f"{number(rate_of(run))} requests/s"
        cap = f", at most {run.max_concurrency} in flight" if run.max_concurrency else ""
        labels[label] = {
            "model": run.model_id,
            "workload": run.workload,
            "arrivals": "" if has_rates(report) else arrivals + cap,
            "targets": ", ".join(f"{metric.upper()} {limit:g} ms" for metric, limit in run.targets.items()),
        }
    return merge_facts(labels)


def merge_facts(labels: dict[str, dict[str, str]]) -> list[tuple[str, str]]:
    facts = []
    for name in dict.fromkeys(name for known in labels.values() for name in known):
        values = {label: known[name] for label, known in labels.items() if known.get(name)}
        if len(set(values.values())) == 1:
            facts.append((name, next(iter(values.values()))))
        else:
            facts += [(f"{name} ({label})", value) for label, value in values.items()]
    return facts


def warnings_of(report: Report) -> list[str]:
    """Once each. Of those that differ only in their numbers, the first stands for the rest."""
    found: dict[str, tuple[str, list[str]]] = {}
    for label, runs in report.by_label().items():
        for run in runs:
            texts = {error: f"{count} failed: {error}" for error, count in run.failures.items()}
            texts |= {re.sub(r"\b\d+\b", "", warning): warning for warning in run.warnings}
            for key, text in texts.items():
                found.setdefault(key, (text, []))[1].append(label)
    lines = []
    for text, labels in found.values():
        where = f"in {len(labels)} of {len(report.runs)} runs"
        if len(report.by_label()) > 1 and len(set(labels)) == 1:
            where += f", of {labels[0]}"
        lines.append(text if len(report.runs) == 1 else f"{where}: {text}")
    return [*report.warnings, *lines]


def kv_table(report: KvReport) -> Table:
    def speed(bytes_per_second: float | None) -> str:
        return number(bytes_per_second and bytes_per_second / 1e9)

    rows = [
        [
            row.connector,
            f"{row.tokens:,}",
            format_size(row.bytes) if row.bytes else MISSING,
            number(row.seconds and row.seconds * 1000),
            speed(row.bytes_per_second),
            speed(row.memcpy_bytes_per_second),
            number(row.after_prefill_seconds * 1000),
        ]
        for row in report.handovers
    ]
    return Table(["connector", "tokens", "KV", "copy ms", "GB/s", "memcpy GB/s", "after prefill ms"], rows)
