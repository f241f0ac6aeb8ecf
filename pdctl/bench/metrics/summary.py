"""From a recording to its figures, by the definitions of `vllm bench serve`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdctl.bench.loadgen.request import Recording, RequestOutcome
from pdctl.bench.metrics.slo import Targets, meets
from pdctl.bench.result import STATISTICS, Latencies, Run

Samples = dict[str, NDArray[np.float64]]

CURVE_PERCENTILES = (*range(0, 90, 2), *range(90, 100), 99.5, 99.9, 100)
TIMELINE_POINTS = 200
SAMPLES_NEEDED = {"p90": 10, "p99": 100}  # with fewer, not one sample is expected beyond the percentile
LATE_SEND_MS = 20
STALLED_SHARE = 0.02


def _samples(outcomes: Sequence[RequestOutcome]) -> Samples:
    good = [outcome for outcome in outcomes if not outcome.error]
    return {
        "ttft": 1000 * np.array([outcome.ttft for outcome in good]),
        "tpot": 1000 * np.array([outcome.tpot for outcome in good if outcome.output_len > 1]),
        "itl": 1000 * np.concatenate([[], *(outcome.itls for outcome in good)]),
        "e2el": 1000 * np.array([outcome.e2el for outcome in good]),
    }


def _latencies(outcomes: Sequence[RequestOutcome], samples: Samples) -> dict[str, Any]:
    completed = len(samples["ttft"])
    keys: dict[str, Any] = {"completed": completed, "failed": len(outcomes) - completed}
    for metric, values in samples.items():
        figures: list[float | None] = [None] * len(STATISTICS)
        if len(values):
            median, p90, p99, longest = np.percentile(values, [50, 90, 99, 100]).tolist()
            figures = [float(values.mean()), median, float(values.std()), p90, p99, longest]
        keys |= {f"{name}_{metric}_ms": figure for name, figure in zip(STATISTICS, figures, strict=True)}
    return keys


def _peaks(good: Sequence[RequestOutcome]) -> dict[str, float]:
    """In whole seconds from the first request, as vLLM counts them."""
    start = min((outcome.sent for outcome in good), default=0)
    chunks = np.concatenate([[], *(outcome.chunks for outcome in good)]) - start
    active = Counter(
        second for o in good for second in range(int(o.sent - start), int(o.chunks[-1] - start) + 1)
    )
    return {
        "max_output_tokens_per_s": float(np.bincount(chunks.astype(int)).max(initial=0)),
        "max_concurrent_requests": max(active.values(), default=0),
    }


def _timeline(recording: Recording) -> list[tuple[float, float, float]]:
    """The gaps of all streams, failed ones too, by the time at which each gap ended."""
    ends = np.concatenate([[], *(outcome.chunks[1:] for outcome in recording.outcomes)]) - recording.started
    gaps = np.concatenate([[], *(outcome.itls for outcome in recording.outcomes)]) * 1000
    width = recording.duration / TIMELINE_POINTS
    slots = (ends / width).astype(int)
    gaps = gaps[np.lexsort((gaps, slots))]
    used, counts = np.unique(slots, return_counts=True)
    first = counts.cumsum() - counts
    medians = (gaps[first + (counts - 1) // 2] + gaps[first + counts // 2]) / 2
    columns = (used + 0.5) * width, medians, gaps[first + counts - 1]
    return list(zip(*(column.round(3).tolist() for column in columns), strict=True))


def _sample_warnings(samples: Samples) -> list[str]:
    warnings = []
    for name, needed in SAMPLES_NEEDED.items():
        if few := [
            f"{m.upper()} ({len(values)})" for m, values in samples.items() if 0 < len(values) < needed
        ]:
            warnings.append(f"{name} rests on too few samples, under {needed}, for {', '.join(few)}")
    return warnings


def _prompt_warnings(good: Sequence[RequestOutcome]) -> list[str]:
    made = [outcome for outcome in good if outcome.request.text is None]
    # Only the server can count a conversation's tokens, and its prefix cache is meant to serve them.
    lone = [o for o in good if not (o.request.later_turns or o.request.history_len)]
    counts = {
        "had no token counts, so their chunks were counted": [o.completion_tokens is None for o in good],
        "had prompts of another length than planned": [
            o.input_len != o.request.input_len for o in lone if o.request.text is None
        ],
        "ended before their planned output length": [o.output_len < o.request.output_len for o in made],
        "were served mostly from the prefix cache": [
            o.cached_tokens > o.input_len / 2 and not o.request.prefix for o in lone
        ],
    }
    return [f"{sum(hits)} of {len(good)} requests {what}" for what, hits in counts.items() if any(hits)]


def summarize(
    recording: Recording,
    targets: Targets,
    warnings: Sequence[str] = (),
    percentiles: Sequence[float] = (),
    **known: Any,
) -> Run:
    """`percentiles` are wanted besides the usual ones. `known` are the run's other keys, like its label."""
    outcomes, duration = recording.outcomes, recording.duration
    good = [outcome for outcome in outcomes if not outcome.error]
    samples = _samples(outcomes)
    inputs, outputs = sum(o.input_len for o in good), sum(o.output_len for o in good)
    on_target = sum(meets(outcome, targets) for outcome in good)

    groups = {}
    for name in sorted({outcome.request.group for outcome in outcomes} - {""}):
        members = [outcome for outcome in outcomes if outcome.request.group == name]
        groups[name] = Latencies(**_latencies(members, _samples(members)))

    notes = [*warnings, *_sample_warnings(samples), *_prompt_warnings(good)]
    lag_ms = 1000 * float(np.percentile(recording.send_lags or [0], 99))
    stalled_share = recording.stalled / duration
    fell_behind = lag_ms > LATE_SEND_MS or stalled_share > STALLED_SHARE
    if fell_behind:
        notes.append(
            f"the load generator fell behind (requests up to {lag_ms:.0f} ms late, stalled for"
            f" {stalled_share:.0%} of the run), so these times include its own: give it a free core"
        )
    if recording.interrupted:
        notes.append(f"interrupted: the {recording.abandoned} requests then in flight are left out")

    return Run.model_validate(
        {
            **known,
            **_latencies(outcomes, samples),
            **{
                f"p{percentile:g}_{metric}_ms": float(np.percentile(values, percentile))
                for metric, values in samples.items()
                for percentile in percentiles
                if len(values)
            },
            **_peaks(good),
            "duration": duration,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": len(good) / duration,
            "output_throughput": outputs / duration,
            "total_token_throughput": (inputs + outputs) / duration,
            "rtfx": 0.0,  # vLLM's key for seconds of audio a second
            "targets": dict(targets),
            "request_goodput": on_target / duration if targets else None,
            "attainment": on_target / len(outcomes) if targets and outcomes else None,
            "failures": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common(10)),
            "groups": groups,
            "generator": {
                "p99_send_lag_ms": lag_ms,
                "stalled_share": stalled_share,
                "fell_behind": fell_behind,
            },
            "interrupted": recording.interrupted,
            "warnings": notes,
            "curves": {
                metric: list(
                    zip(CURVE_PERCENTILES, np.percentile(values, CURVE_PERCENTILES).round(3), strict=True)
                )
                for metric, values in samples.items()
                if len(values)
            },
            "timeline": _timeline(recording),
            "latencies": [outcome.e2el for outcome in outcomes],
            "queue_times": [outcome.waited for outcome in outcomes],
            "input_lens": [outcome.input_len for outcome in outcomes],
            "output_lens": [outcome.output_len for outcome in outcomes],
            "ttfts": [outcome.ttft for outcome in outcomes],
            "itls": [outcome.itls.tolist() for outcome in outcomes],
            "start_times": [outcome.sent for outcome in outcomes],
            "errors": [outcome.error for outcome in outcomes],
        }
    )
