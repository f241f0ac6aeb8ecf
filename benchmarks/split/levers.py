"""python -m benchmarks.split.levers --python ENGINE: what each tuning setting does to one engine.

An engine with the setting takes turns with one that has pdctl's defaults, on all the cores.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from time import monotonic

from benchmarks.split import probes
from benchmarks.split.session import small_rig
from benchmarks.split.setups import Rig
from pdctl.bench.experiments.lineup import Lineup, Setup, in_turn
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.paired import paired_ratio
from pdctl.bench.progress import QUIET
from pdctl.bench.report.figures import MISSING, duration, interval
from pdctl.engine.inspection import inspect_engine

PROMPT_TOKENS, ANSWER_TOKENS, STREAMS = 384, 16, 8
COLUMNS = ("setting", "start", f"first token of {PROMPT_TOKENS}", "token gap", f"with {STREAMS} streams")


def levers(rig: Rig, compile_cache: str) -> dict[str, list[str]]:
    """Each differs from pdctl's defaults in one way."""
    engine = inspect_engine(rig.python)
    libraries = {"libiomp": engine.libiomp, "tcmalloc": engine.tcmalloc}
    dtype = "bfloat16" if rig.plan().dtype == "float32" else "float32"
    found = {dtype: [f"engine.args.dtype={dtype}"]}
    for name, path in libraries.items():
        if path:
            others = ":".join(other for other in libraries.values() if other and other != path)
            found[f"without {name}"] = [f"engine.env.LD_PRELOAD={others}"]
    compiled = ["engine.args.enforce-eager=false", f"engine.env.VLLM_CACHE_ROOT={compile_cache}"]
    return found | {
        "passive OpenMP wait": ["engine.env.OMP_WAIT_POLICY=passive"],
        "compiled": compiled,
        "compiled, from its cache": compiled,
    }


def _probe(server: BenchServer) -> list[float]:
    gaps = (probes.token_gap(server, streams, ANSWER_TOKENS) for streams in (1, STREAMS))
    return [probes.first_token(server, PROMPT_TOKENS), *gaps]


def _start_seconds(lineup: Lineup, setup: Setup) -> float:
    before = monotonic()
    with lineup.turn(setup):
        return monotonic() - before


def _compare(lineup: Lineup, lever: Setup, defaults: Setup, rounds: int) -> list[str]:
    figures: dict[str, list[list[float]]] = {lever.label: [], defaults.label: []}
    for number in range(rounds):
        for setup in in_turn((lever, defaults), number):
            with lineup.turn(setup) as server:
                figures[setup.label].append(seconds := _probe(server))
            print(setup.label, *(f"{value:.4g}" for value in seconds), file=sys.stderr)
    cells = []
    for ours, theirs in zip(*(zip(*each, strict=True) for each in figures.values()), strict=True):
        ratio = paired_ratio(ours, theirs)
        cells.append(f"{duration(1000 * median(ours))}: {interval(ratio, '×') if ratio else MISSING}")
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model", help="random weights in Qwen3-0.6B's shape")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both engines")
    parser.add_argument("--rounds", type=int, default=4, help="for each setting (4)")
    parser.add_argument("--only", nargs="+", default=[], help="these rows, such as `compiled`")
    arguments = parser.parse_args(argv)
    rig = small_rig(arguments.python, arguments.model, arguments.set)
    unsplit = [*rig.unsplit(sorted(os.sched_getaffinity(0))), "unified.kv_cache=1GiB"]
    defaults = Setup("defaults", rig.topology(*unsplit))
    with (
        tempfile.TemporaryDirectory() as compile_cache,
        closing(Lineup(Testbed(defaults.topology), QUIET, probes.warm_up)) as lineup,
    ):
        known = levers(rig, compile_cache)
        if not known.keys() >= set(arguments.only):
            parser.error(f"--only takes {', '.join(map(repr, known))}")
        print(
            f"{describe_machine()}. Medians, and their ratios to the defaults' with 95% intervals."
            f" The defaults start in {_start_seconds(lineup, defaults):.0f} s.\n"
        )
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for name in arguments.only or known:
            lever = Setup(name, rig.topology(*unsplit, *known[name]))
            start = _start_seconds(lineup, lever)
            cells = _compare(lineup, lever, defaults, arguments.rounds)
            print(f"| {name} | {start:.0f} s | {' | '.join(cells)} |", flush=True)
            lineup.stop(lever)


if __name__ == "__main__":
    main()
