"""The goals, and the table of how they were met."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from pdctl.bench.experiments.run import describe_machine
from pdctl.plan.result import Plan
from pdctl.units import format_size

UNITS = {"GB/s": 1e-9, "s": 1, "ms": 1e3, "tokens": 1, "tokens/s": 1, "%": 100}


class Goal(NamedTuple):
    measure: str
    ours: str
    beside: str
    theirs: str
    unit: str
    rule: str  # how the two make one number, and which side of the bound it must be on
    bound: float


TRANSFER, FIRST_TOKEN = "KV transfer of 100 MiB into a running decode", "first token of 2,500"
GAP = "p99 token gap while long prompts arrive"
GOALS = (
    Goal(TRANSFER, "kv tmpfs", "one thread's memcpy", "kv memcpy", "GB/s", "at least", 0.8),
    Goal(TRANSFER, "kv tmpfs", "NIXL, `sm,self,tcp`", "kv sm,self,tcp", "GB/s", "at least", 2),
    Goal(TRANSFER, "kv tmpfs", "NIXL, `tcp`", "kv tcp", "GB/s", "at least", 15),
    Goal(FIRST_TOKEN, "ttft split", "a lone engine on prefill's cores", "ttft lone", "s", "at most", 1.05),
    Goal(FIRST_TOKEN, "ttft split", "NIXL, taskset and the toy proxy", "ttft recipe", "s", "lower by", 2),
    Goal(GAP, "gap split", "two plain replicas", "gap replicas", "ms", "lower by", 15),
    Goal(GAP, "gap split", "one engine on all the cores", "gap whole", "ms", "lower by", 15),
    Goal(GAP, "gap split", "no long prompts", "gap calm", "ms", "at most", 1.5),
    Goal("short chats", "chat split", "a lone engine on decode's", "chat lone", "tokens/s", "at least", 0.98),
    Goal("idle CPU", "idle cpu", "one core", "one core", "%", "at most", 0.03),
    Goal("`up` to ready", "start split", "a bare engine's start", "start lone", "s", "at most", 1.15),
    Goal("`pdctl --help`", "help", "a bare Python start", "python", "ms", "more by", 0.2),
    Goal("`pdctl status`", "status", "a bare Python start", "python", "ms", "more by", 0.4),
)


def spread(values: Sequence[float], unit: str) -> str:
    low, middle, high = (f"{value * UNITS[unit]:.4g}" for value in (min(values), median(values), max(values)))
    return f"{middle} {unit}" + (f" ({low}–{high})" if len(values) > 1 else "")


def judge(goal: Goal, ours: float, theirs: float) -> tuple[str, str, bool]:
    if goal.rule == "more by":
        return f"{ours - theirs:.2f} s more", f"at most {goal.bound} s more", ours - theirs <= goal.bound
    if goal.rule == "lower by":
        return f"{theirs / ours:.3g}× lower", f"{goal.bound}× lower", theirs / ours >= goal.bound
    ratio = ours / theirs
    is_met = ratio >= goal.bound if goal.rule == "at least" else ratio <= goal.bound
    return f"{ratio:.3g}×", f"{goal.rule} {goal.bound}×", is_met


def print_report(plan: Plan, measured: Mapping[str, Sequence[float]]) -> None:
    figures = {**measured, "one core": [1.0]}
    print(f"{describe_machine()}; {plan.served_model} in {plan.dtype}. Medians, with their ranges.\n")
    print("| measure | pdctl | beside | its figure | result | goal | met |\n|---|---|---|---|---|---|---|")
    for goal in GOALS:
        ours, theirs = figures[goal.ours], figures[goal.theirs]
        result, wanted, is_met = judge(goal, median(ours), median(theirs))
        cells = (
            goal.measure,
            spread(ours, goal.unit),
            goal.beside,
            spread(theirs, goal.unit),
            result,
            wanted,
        )
        print(f"| {' | '.join(cells)} | {'yes' if is_met else 'no'} |")
    # A few stalls among a thousand gaps can lie beyond the p99.
    print("\n| set-up | longest token gap |\n|---|---|")
    rivals = [(goal.beside, goal.theirs) for goal in GOALS if goal.measure == GAP]
    for name, key in [("pdctl", "gap split"), *rivals]:
        print(f"| {name} | {spread(figures[f'longest {key}'], 'ms')} |")
    print("\n| KV | tmpfs transfer | speed |\n|---|---|---|")
    for size, seconds in zip(figures["scaling"][::2], figures["scaling"][1::2], strict=True):
        print(f"| {format_size(size)} | {seconds * 1e3:.1f} ms | {size / seconds / 1e9:.1f} GB/s |")
