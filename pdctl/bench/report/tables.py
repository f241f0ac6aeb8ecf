"""A report as tables of text, which the terminal and the HTML page both show."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from pdctl.bench.experiments.kv import KvReport
from pdctl.bench.metrics.slo import METRICS
from pdctl.bench.report.figures import MISSING, number, percent
from pdctl.bench.result import TOKEN_SOURCES, Latencies, Report, Run
from pdctl.units import format_size

COLUMNS = ("median", "p90", "p99", "max")
STAGES = ("queue", "prefill", "transfer", "decode")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _latencies(title: str, latencies: Latencies) -> Table:
    rows = [
        [metric.upper(), *(number(latencies.ms(column, metric)) for column in COLUMNS)] for metric in METRICS
    ]
    return Table([title, *COLUMNS], [row for row in rows if set(row[1:]) != {MISSING}])


def _single(run: Run) -> list[Table]:
    totals = [
        ["completed", f"{run.completed:,}"],
        ["failed", f"{run.failed:,}"],
        *([f"failed {name}", f"{group.failed:,}"] for name, group in run.groups.items() if group.failed),
        ["duration, s", number(run.duration)],
        ["requests/s", number(run.request_throughput)],
        ["output tokens/s", number(run.output_throughput)],
        ["total tokens/s", number(run.total_token_throughput)],
    ]
    if run.request_goodput is not None:
        totals += [
            ["goodput, requests/s", number(run.request_goodput)],
            ["on target", percent(run.attainment)],
        ]
    if run.breakdown:
        totals.append(["really split", percent(run.breakdown.split_share)])
    tables = [Table(["Requests", ""], totals), _latencies("Latency, ms", run)]
    tables += [_latencies(f"{name}, ms", group) for name, group in run.groups.items()]
    if parts := run.breakdown:
        means = [number(getattr(parts, f"{stage}_ms")) for stage in STAGES]
        tables.append(Table(["First token, ms", *STAGES], [["mean", *means]]))
    if tokens := run.prompt_tokens:
        counts = ["all engines", *(f"{getattr(tokens, source):,}" for source in TOKEN_SOURCES)]
        shares = ["share", *(percent(tokens.share(source)) for source in TOKEN_SOURCES)]
        tables.append(Table(["Prompt tokens", *TOKEN_SOURCES], [counts, shares]))
    return [table for table in tables if table.rows]


def _token_share(source: str, run: Run) -> float | None:
    return run.prompt_tokens.share(source) if run.prompt_tokens else None


def _group_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(group for run in runs for group in run.groups))


def _stage(stage: str, run: Run) -> float | None:
    return getattr(run.breakdown, f"{stage}_ms") if run.breakdown else None


def _latency(statistic: str, metric: str, run: Run) -> float | None:
    return run.ms(statistic, metric)


def _group_latency(group: str, statistic: str, metric: str, run: Run) -> float | None:
    return run.groups[group].ms(statistic, metric) if group in run.groups else None


def _side_by_side(report: Report) -> Table:
    """Of repeated runs, the median, with half the range as the noise."""
    groups = report.by_label()

    def row(
        name: str, read: Callable[[Run], float | None], show: Callable[[float], str] = number
    ) -> list[str]:
        cells = [name]
        for runs in groups.values():
            whole = [run for run in runs if not run.interrupted] or runs
            values = [value for run in whole if (value := read(run)) is not None]
            noise = f" ±{show((max(values) - min(values)) / 2)}" if len(values) > 1 else ""
            cells.append(show(median(values)) + noise if values else MISSING)
        return cells

    rows = [
        ["runs", *(str(len(runs)) for runs in groups.values())],
        ["completed", *(f"{sum(run.completed for run in runs):,}" for runs in groups.values())],
        ["failed", *(f"{sum(run.failed for run in runs):,}" for runs in groups.values())],
        row("requests/s", lambda run: run.request_throughput),
        row("output tokens/s", lambda run: run.output_throughput),
        row("goodput, requests/s", lambda run: run.request_goodput),
        row("on target", lambda run: run.attainment, percent),
        *(row(f"{m.upper()} {c}, ms", partial(_latency, c, m)) for m in METRICS for c in COLUMNS),
        *(
            row(f"{group}: {m.upper()} {c}, ms", partial(_group_latency, group, c, m))
            for group in _group_names(report.runs)
            for c, m in (("median", "ttft"), ("p90", "ttft"), ("max", "itl"))
        ),
        *(row(f"prompt tokens {source}", partial(_token_share, source), percent) for source in TOKEN_SOURCES),
        # Shares flatter a split layout, where a prompt counts twice.
        row(
            "tokens computed",
            lambda run: run.prompt_tokens.computed if run.prompt_tokens else None,
            "{:,.0f}".format,
        ),
        row("really split", lambda run: run.breakdown.split_share if run.breakdown else None, percent),
        *(row(f"first token: {stage}, ms", partial(_stage, stage)) for stage in STAGES),
    ]
    return Table(["", *groups], [row for row in rows if set(row[1:]) != {MISSING}])


def rate_of(run: Run) -> float:
    return float(run.request_rate)


def _by_rate(label: str, runs: Sequence[Run]) -> list[Table]:
    runs = sorted(runs, key=rate_of)
    rows = [
        [
            f"{number(rate_of(run))}/s" + (" (cut short)" if run.interrupted else ""),
            percent(run.attainment),
            f"{run.failed}/{run.completed + run.failed}",
            *(number(run.ms(*key)) for key in (("p90", "ttft"), ("p90", "tpot"), ("max", "itl"))),
        ]
        for run in runs
    ]
    tables = [Table([label, "on target", "failed", "TTFT p90", "TPOT p90", "ITL max"], rows)]
    groups = _group_names(runs)
    sources = TOKEN_SOURCES if any(run.prompt_tokens for run in runs) else ()
    if groups or sources:
        details = [
            [
                row[0],
                *(number(_group_latency(group, "p90", "ttft", run)) for group in groups),
                *(percent(_token_share(source, run)) for source in sources),
            ]
            for row, run in zip(rows, runs, strict=True)
        ]
        tables.append(Table([label, *(f"{group}: TTFT p90" for group in groups), *sources], details))
    return tables


def has_rates(report: Report) -> bool:
    return any(len({run.request_rate for run in runs}) > 1 for runs in report.by_label().values())


def tables_of(report: Report) -> list[Table]:
    if report.kind == "run":
        return _single(report.runs[0])
    if report.kind not in ("sweep", "tune") and not has_rates(report):
        return [_side_by_side(report)]
    return [table for label, runs in report.by_label().items() for table in _by_rate(label, runs)]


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
