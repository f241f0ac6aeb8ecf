"""python -m benchmarks.split.levers --python ENGINE: what each tuning setting does to one engine."""

import argparse
import os
from ctypes.util import find_library
from pathlib import Path
from statistics import median

from benchmarks.split import probes
from benchmarks.split.setups import Rig
from pdctl.engine.inspection import inspect_engine


def levers(python: str) -> dict[str, list[str]]:
    """Each differs from pdctl's defaults in one way."""
    engine = inspect_engine(python)
    libraries = {"libiomp": engine.libiomp, "tcmalloc": engine.tcmalloc or find_library("tcmalloc_minimal")}
    found = {"defaults": [], "float32": ["engine.args.dtype=float32"]}
    for name, path in libraries.items():
        if path:
            others = ":".join(other for other in libraries.values() if other and other != path)
            found[f"without {name}"] = [f"engine.env.LD_PRELOAD={others}"]
    compiled = ["engine.args.enforce-eager=false"]
    passive = ["engine.env.OMP_WAIT_POLICY=passive"]
    return found | {
        "passive OpenMP wait": passive,
        "compiled": compiled,
        "compiled, from its cache": compiled,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--only", nargs="*", help="these rows")
    arguments = parser.parse_args()
    rig = Rig(str(arguments.python.absolute()), arguments.model or None)
    print("| setting | start | first token of 2,500 | token gap | short chats |\n|---|---|---|---|---|")
    for name, overrides in levers(rig.python).items():
        if arguments.only and name not in arguments.only:
            continue
        with rig.bare(sorted(os.sched_getaffinity(0)), *overrides) as started:
            probes.warm_up(started.server)
            first, gap, chats = (
                median(probe(started.server) for _ in range(3))
                for probe in (probes.first_token, probes.token_gap, probes.chat_throughput)
            )
        cells = f"{started.seconds:.0f} s | {first:.2f} s | {gap * 1e3:.1f} ms | {chats:.0f} tokens/s"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
