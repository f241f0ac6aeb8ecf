"""Results, and the file that holds them. A run has the keys of `vllm bench serve`, and more."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pdctl.bench.metrics.slo import METRICS, REQUIRED_ATTAINMENT
from pdctl.bench.workloads.files import read_text
from pdctl.errors import BadInputError

FORMAT, VERSION = "pdctl-bench", 1
STATISTICS = ("mean", "median", "std", "p90", "p99", "max")
TOKEN_SOURCES = ("cached", "loaded", "computed")
DETAIL_KEYS = ("input_lens", "output_lens", "ttfts", "itls", "start_times", "errors")

Amount = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[int, Field(ge=0, le=10**15)]


class ResultModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Latencies(ResultModel):
    """Holds `median_ttft_ms` and the like as extra keys, which are null where there was no sample."""

    model_config = ConfigDict(extra="allow")

    completed: Count
    failed: Count = 0

    def ms(self, statistic: str, metric: str) -> float | None:
        value: float | None = (self.model_extra or {}).get(f"{statistic}_{metric}_ms")
        return value

    @model_validator(mode="after")
    def _check_latencies(self) -> "Latencies":
        for metric in METRICS:
            for statistic in STATISTICS:
                value = self.ms(statistic, metric)
                if value is not None and not (type(value) in (int, float) and 0 <= value <= 1e15):
                    raise ValueError(f"{statistic}_{metric}_ms is not a time")
        return self


class Breakdown(ResultModel):
    """Where the time to the first token went, as means over all requests."""

    queue_ms: Amount
    prefill_ms: Amount
    transfer_ms: Amount | None  # None where decode does not count it: it is then part of decode_ms
    decode_ms: Amount
    split_share: Amount
    routed: dict[str, Count]  # the proxy's decisions


class TokenSources(ResultModel):
    """Prompt tokens over all engines, by where their KV came from. A split prompt counts twice."""

    cached: Count
    loaded: Count
    computed: Count

    def share(self, source: str) -> float:
        count: int = getattr(self, source)
        return count / (self.cached + self.loaded + self.computed or 1)


class Estimate(ResultModel):
    """A figure with its 95% interval."""

    value: Amount
    low: Amount
    high: Amount
    rounds: Count


class Run(Latencies):
    label: str | None = None
    date: str = ""
    model_id: str = ""
    workload: str = ""
    request_rate: Amount | Literal["inf"] = "inf"
    max_concurrency: Count | None = None
    duration: Amount
    request_throughput: Amount
    output_throughput: Amount
    total_token_throughput: Amount | None = None
    targets: dict[str, Amount] = {}
    request_goodput: Amount | None = None
    attainment: Amount | None = None  # the share of all requests, failed ones too, that met the targets
    failures: dict[str, Count] = {}  # by error
    groups: dict[str, Latencies] = {}
    breakdown: Breakdown | None = None
    prompt_tokens: TokenSources | None = None
    curves: dict[str, list[tuple[Amount, Amount]]] = {}  # metric: (percentile, ms)
    timeline: list[tuple[Amount, Amount, Amount]] = []  # (second, median gap in ms, longest gap in ms)
    environment: dict[str, str] = {}
    interrupted: bool = False
    warnings: list[str] = []

    @property
    def queue_grew(self) -> bool:
        """An extra key, since a result of vLLM or of an earlier pdctl can't say."""
        return bool((self.model_extra or {}).get("queue_grew"))

    @property
    def sustained_attainment(self) -> float:
        """If the queue grew, every request of a long enough run would miss."""
        return 0 if self.queue_grew else self.attainment or 0

    @property
    def is_on_target(self) -> bool:
        return not self.interrupted and self.sustained_attainment >= REQUIRED_ATTAINMENT


class Report(ResultModel):
    """What one command measured."""

    kind: Literal["run", "sweep", "compare", "tune", "report"]
    runs: list[Run]
    verdict: str = ""
    max_rate: Amount | None = None  # the highest rate at which 90% of requests met the targets
    winner: str | None = None  # a label of the runs
    ratios: dict[str, dict[str, Estimate]] = {}  # by rival and figure, the split's over the rival's
    rates: dict[str, Estimate] = {}  # by label, the requests a second that it sustains
    topologies: dict[str, str] = {}  # label: YAML
    layouts: list[dict[str, Any]] = []  # all that `tune` considered
    interrupted: bool = False
    warnings: list[str] = []

    def by_label(self) -> dict[str, list[Run]]:
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            groups.setdefault(run.label or "run", []).append(run)
        return groups

    def to_json(self, *, detailed: bool = False) -> dict[str, Any]:
        """A single run's keys stand at the top, where vLLM's tools look for them."""
        document = self.model_dump(
            mode="json", exclude={"runs": {"__all__": set(() if detailed else DETAIL_KEYS)}}
        )
        if not self.ratios:  # only a comparison has them
            del document["ratios"], document["rates"]
        body = document["runs"][0] if self.kind == "run" else document
        return {"format": FORMAT, "version": VERSION, "kind": self.kind, **body}


def read_report(path: Path) -> Report:
    """A saved result of pdctl, or of `vllm bench serve`."""
    fix = "give a file from `pdctl bench --result-filename` or `vllm bench serve --save-result`"
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadInputError(f"{path}, line {error.lineno}: not JSON: {error.msg}", fix) from None
    except (RecursionError, ValueError):
        document = None
    if not isinstance(document, dict) or document.get("kind") == "kv":
        raise BadInputError(f"{path} does not hold the result of a workload", fix)
    if document.get("format") == FORMAT and str(document.get("version")) != str(VERSION):
        raise BadInputError(
            f"{path} has format version {document.get('version')!r}, and this pdctl reads {VERSION}",
            "upgrade pdctl",
        )
    try:
        if document.get("runs") == []:
            raise BadInputError(f"{path} holds no run", fix)
        if "runs" in document:
            return Report.model_validate(document)
        run = {key: value for key, value in document.items() if key not in ("format", "version", "kind")}
        return Report(kind="run", runs=[Run.model_validate(run)])
    except ValidationError as error:
        first = error.errors()[0]
        # For a union, pydantic adds the member that it tried, such as `constrained-float`.
        keys = (str(key) for key in first["loc"])
        where = ".".join(key for key in keys if not key.startswith(("constrained-", "literal["))) or "the run"
        raise BadInputError(f"{path} is not a benchmark result: {where}: {first['msg']}", fix) from None


def merge_reports(paths: list[Path]) -> Report:
    """Saved results side by side, each under its label or else its file's name."""
    reports = [read_report(path) for path in paths]
    if len(reports) == 1:
        return reports[0]
    runs: list[Run] = []
    for number, (path, report) in enumerate(zip(paths, reports, strict=True), 1):
        taken = {run.label for run in runs}
        for run in report.runs:
            label = run.label or path.stem
            runs.append(run.model_copy(update={"label": f"{label} ({number})" if label in taken else label}))
    settings = {"model_id": "models", "workload": "workloads", "targets": "targets"}
    warnings = [
        f"these runs have different {name}"
        for key, name in settings.items()
        if len({str(getattr(run, key)) for run in runs if getattr(run, key)}) > 1
    ]
    return Report(kind="report", runs=runs, warnings=warnings)
