"""python -m benchmarks.split.levers --python ENGINE: what each tuning setting does to one engine."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.split import probes
from benchmarks.split.report import spread
from benchmarks.split.setups import Rig
from pdctl.bench.experiments.run import describe_machine
from pdctl.engine.inspection import inspect_engine

PROMPT_TOKENS = 1000
UNITS = ("s", "s", "ms", "tokens/s")


def levers(rig: Rig, compile_cache: str) -> dict[str, list[str]]:
    """Each differs from pdctl's defaults in one way."""
    engine = inspect_engine(rig.python)
    libraries = {"libiomp": engine.libiomp, "tcmalloc": engine.tcmalloc}
    dtype = "bfloat16" if rig.plan().dtype == "float32" else "float32"
    found = {"defaults": [], dtype: [f"engine.args.dtype={dtype}"]}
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


def measure(rig: Rig, overrides: list[str]) -> tuple[float, ...]:
    """The best of three, since a busy host only ever slows a run."""
    with rig.bare(sorted(os.sched_getaffinity(0)), *overrides) as started:
        server = started.server
        probes.warm_up(server)
        runs = [
            (
                probes.first_token(server, PROMPT_TOKENS),
                probes.token_gap(server),
                probes.chat_throughput(server),
            )
            for _ in range(3)
        ]
    first_tokens, gaps, chats = zip(*runs, strict=True)
    return started.seconds, min(first_tokens), min(gaps), max(chats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=2, help="starts of each setting, in turns")
    parser.add_argument("--only", nargs="*", help="these rows")
    arguments = parser.parse_args()
    rig = Rig(str(arguments.python.absolute()), arguments.model or None)
    rows = defaultdict(list)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as compile_cache:
            for name, overrides in levers(rig, compile_cache).items():
                if not arguments.only or name in arguments.only:
                    rows[name].append(measure(rig, overrides))
                    print(name, *(f"{value:.4g}" for value in rows[name][-1]), file=sys.stderr)
    print(f"{describe_machine()}. Medians of the rounds, with their ranges.\n")
    print(f"| setting | start | first token of {PROMPT_TOKENS:,} | token gap | short chats |")
    print("|---|---|---|---|---|")
    for name, rounds in rows.items():
        print(f"| {name} | {' | '.join(map(spread, zip(*rounds, strict=True), UNITS))} |")


if __name__ == "__main__":
    main()
