"""The flags that `bench` and `tune` share. Where `vllm bench serve` has a flag, this is its name."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from pdctl.errors import BadInputError

if TYPE_CHECKING:
    from pdctl.bench.workloads.sizing import Options
    from pdctl.topology.workload import WorkloadSpec

_Flags = TypeVar("_Flags", bound="WorkloadFlags")
MAX_COUNT = 200_000
DATASET_NAMES = {"random": "random", "prefix_repetition": "shared-prefix"}
FILE_DATASET_NAMES = ("sharegpt", "custom", "burstgpt", "timed_trace", "azure", "mooncake")


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of flags as one parameter. Typer sees the fields in its place."""
    own = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    flat: list[Parameter] = []
    for name, parameter in own.items():
        flat += signature(groups[name]).parameters.values() if name in groups else [parameter]

    @wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    vars(call)["__signature__"] = Signature([p.replace(kind=Parameter.KEYWORD_ONLY) for p in flat])
    return call


class GoodputCommand(TyperCommand):
    """Takes vLLM's `--goodput ttft:1 tpot:2`, where Typer would allow one value a flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for arg in args:
            in_goodput = joined[-2:-1] == ["--goodput"] or "".join(joined[-1:]).startswith("--goodput=")
            if in_goodput and ":" in arg and not arg.startswith("-"):
                joined[-1] += f" {arg}"
            else:
                joined.append(arg)
        return super().parse_args(ctx, joined)


def _positive_or_inf(value: float | None) -> float | None:
    if value is not None and not (1e-6 <= value <= 1e6 or value == math.inf):
        raise typer.BadParameter("it must be from 0.000001 to 1000000")
    return value


def _positive(value: float | None) -> float | None:
    if value == math.inf:
        raise typer.BadParameter("it must be finite")
    return _positive_or_inf(value)


def _ratio(value: float) -> float:
    if not 0 <= value < 1:
        raise typer.BadParameter("it must be at least 0, and below 1")
    return value


def seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(s|m|min|h)?", str(text).strip().lower())
    if not match or not float(match[1]):
        raise typer.BadParameter("write a time like 90s, 15m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def _seconds_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0(\.0+)? ?s?", text.strip()) else seconds(text)


def _percentiles(text: str | None) -> tuple[float, ...]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(re.fullmatch(r"100|\d\d?(\.\d{1,4})?", part) for part in parts):
        raise BadInputError(f"{text!r} is not a list of percentiles", "write --metric-percentiles 50,95,99.9")
    return tuple(map(float, parts))


def _option(*names: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **more)


def count(*names: str, help: str, least: int = 1, most: int = MAX_COUNT) -> Any:
    def check(value: int | None) -> int | None:
        if value is not None and not least <= value <= most:
            raise typer.BadParameter(f"it must be from {least} to {most}")
        return value

    return _option(*names, metavar="N", help=help, callback=check)


def _number(name: str, help: str, callback: Any = _positive) -> Any:
    return _option(name, metavar="X", help=help, callback=callback)


ResultFile = Annotated[Path | None, _option("--result-filename", metavar="FILE", help="Save the JSON here.")]
Html = Annotated[Path | None, _option("--html", metavar="FILE", help="Save a page with charts here.")]
ApiKeyFile = Annotated[
    str | None, _option("--api-key-file", metavar="FILE", help="Holds the server's API key.")
]


@dataclass(frozen=True)
class WorkloadFlags:
    """What `bench` and `tune` both take. Each is named as the field of Options or Sending that it fills."""

    targets: Annotated[
        list[str] | None,
        _option("--goodput", metavar="METRIC:MS...", help="Targets for ttft, tpot, itl or e2el."),
    ] = None
    preset: Annotated[
        str | None,
        _option(
            "--workload",
            "--dataset-name",
            metavar="NAME",
            help="chat (default), rag, summary, shared-prefix, multi-turn, agent, disturbed or random.",
        ),
    ] = None
    dataset: Annotated[
        Path | None,
        _option(
            "--dataset-path",
            metavar="FILE",
            help="Prompts (JSONL, ShareGPT) or a trace (Azure, BurstGPT, Mooncake).",
        ),
    ] = None
    input_len: Annotated[
        str | None, _option("--random-input-len", "--input-len", metavar="N[-M]", help="Prompt tokens.")
    ] = None
    output_len: Annotated[
        str | None, _option("--random-output-len", "--output-len", metavar="N[-M]", help="Output tokens.")
    ] = None
    range_ratio: Annotated[
        float, _number("--random-range-ratio", "Vary both lengths by this share.", _ratio)
    ] = 0
    prefix_len: Annotated[
        int | None, count("--random-prefix-len", help="Shared tokens in front of each prompt.", least=0)
    ] = None
    length_scale: Annotated[float, _number("--length-scale", "Multiply all lengths.")] = 1
    turns: Annotated[
        str | None,
        _option("--turns", metavar="N[-M]", help="Turns of a `multi-turn` or `agent` conversation."),
    ] = None
    think_time: Annotated[
        float | None,
        _option(
            "--think-time", metavar="TIME", help="The mean pause between turns.", parser=_seconds_or_zero
        ),
    ] = None
    prefix_cache: Annotated[
        bool, typer.Option("--prefix-cache", help="Let a file's prompts hit the prefix cache.")
    ] = False
    seed: Annotated[int, count("--seed", help="Of lengths and arrivals (0).", least=0, most=2**63)] = 0
    burstiness: Annotated[
        float, _number("--burstiness", "1 is Poisson, less is burstier, inf is even.", _positive_or_inf)
    ] = 1
    duration: Annotated[
        float | None,
        _option("--duration", metavar="TIME", help="How long a run should take: 30s.", parser=seconds),
    ] = None

    def defaulting_to(self: _Flags, workload: "WorkloadSpec | None") -> _Flags:
        """With a topology's `workload`, unless a flag says what to send."""
        given = (self.preset, self.dataset, self.input_len, self.output_len, self.prefix_len)
        if workload is None or any(each is not None for each in given):
            return self
        lengths = workload.lengths
        if workload.prompt_tokens is None and workload.cached_tokens is None:
            return replace(self, preset=workload.preset, output_len=str(workload.answer_tokens or "") or None)
        return replace(
            self, input_len=str(lengths.uncached), output_len=str(lengths.answer), prefix_len=lengths.cached
        )

    def to_options(self) -> "Options":
        from pdctl.bench.loadgen.generator import Sending
        from pdctl.bench.metrics.slo import parse_targets
        from pdctl.bench.workloads.datasets import read_dataset
        from pdctl.bench.workloads.presets import MAX_TURNS, parse_span
        from pdctl.bench.workloads.sizing import Options

        flags = vars(self)

        def given(record: Any) -> dict[str, Any]:
            return {field.name: flags[field.name] for field in fields(record) if field.name in flags}

        preset = self.preset and DATASET_NAMES.get(self.preset, self.preset)
        if preset in FILE_DATASET_NAMES and not self.dataset:
            raise BadInputError(f"{preset} is read from a file", "add --dataset-path FILE")
        parsed: dict[str, Any] = {
            "preset": None if preset in FILE_DATASET_NAMES else preset,
            "targets": parse_targets(self.targets or ()),
            "percentiles": _percentiles(flags.get("percentiles")),
            "sending": Sending(**given(Sending)),
            **{key: parse_span(flags[key]) for key in ("input_len", "output_len") if flags[key] is not None},
            "turns": None if self.turns is None else parse_span(self.turns, MAX_TURNS, "turns", "4, or 3-7"),
            "dataset": read_dataset(self.dataset) if self.dataset else None,
        }
        return Options(**(given(Options) | parsed))


@dataclass(frozen=True)
class RunFlags(WorkloadFlags):
    """Those, and what only `bench` takes, since `tune` sets its own pace."""

    num_prompts: Annotated[int | None, count("--num-prompts", help="Requests in a run.")] = None
    request_rate: Annotated[
        float | None, _number("--request-rate", "Requests a second, or inf.", _positive_or_inf)
    ] = None
    max_concurrency: Annotated[
        int | None, count("--max-concurrency", help="The most requests in flight.")
    ] = None
    time_scale: Annotated[
        float, _number("--time-scale", "Multiply a trace's times: 0.5 is twice as fast.")
    ] = 1
    streams: Annotated[
        int, count("--streams", help="Streams in a round of `disturbed` (2).", most=10_000)
    ] = 2
    long_prompts: Annotated[
        int, count("--long-prompts", help="Long prompts in a round of `disturbed` (3).", least=0, most=1000)
    ] = 3
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos/--no-ignore-eos", help="Generate the whole output length.")
    ] = True
    num_warmups: Annotated[
        int | None, count("--num-warmups", help="Uncounted first requests.", least=0, most=1000)
    ] = None
    timeout: Annotated[
        float,
        _option(
            "--timeout", metavar="TIME", help="Fail a request after this silence (600s).", parser=seconds
        ),
    ] = 600
    percentiles: Annotated[
        str | None,
        _option("--metric-percentiles", metavar="P,...", help="More percentiles for the JSON: 50,95."),
    ] = None
