"""`pdctl bench` against `vllm bench serve`, on one server.

    python -m benchmarks.generator_agreement URL --python ENGINE_PYTHON

The tools take turns. Arrivals are even, since the tools draw random ones differently. A figure agrees
if the medians differ by no more than either tool's own range, or 2%. Exits with 1 if one does not.
"""

import argparse
import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.bench.vllm_bench import vllm_bench_serve

KEYS = ("median_ttft_ms", "median_tpot_ms", "median_itl_ms", "median_e2el_ms", "mean_e2el_ms")
FLOOR = 0.02


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--python", required=True, help="the Python of a vLLM environment")
    parser.add_argument("--tokenizer", help="for vLLM's tool, if the served name is not a model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--num-prompts", default="5")
    parser.add_argument("--request-rate", default="0.4")
    args = parser.parse_args()
    flags = ["--random-input-len", "256", "--random-output-len", "16", "--burstiness", "inf"]
    flags += ["--num-prompts", args.num_prompts, "--request-rate", args.request_rate]

    ours, theirs = [], []
    for _ in range(args.rounds):
        argv = [sys.executable, "-m", "pdctl", "bench", "--url", args.url, "--json", *flags]
        argv += ["--num-warmups", "0"] if ours else []
        ours.append(json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout))
        # vLLM's prompts follow its seed, and a repeated one would be served from the prefix cache.
        seeded = [*flags, "--seed", secrets.randbelow(2**31)]
        with tempfile.TemporaryDirectory() as folder:
            model = ours[0]["model_id"]
            theirs.append(
                vllm_bench_serve(args.python, args.url, model, seeded, Path(folder), args.tokenizer)
            )

    failed = sum(run["failed"] for run in ours + theirs)
    agreed = not failed
    print(f"{'':16}{'pdctl':>10}{'vllm':>10}{'ratio':>8}{'noise':>8}")
    for key in KEYS:
        mine, other = ([run[key] for run in runs] for runs in (ours, theirs))
        ratio = median(mine) / median(other)
        noise = max((max(values) - min(values)) / median(values) for values in (mine, other))
        agrees = abs(ratio - 1) <= max(noise, FLOOR)
        agreed &= agrees
        verdict = "" if agrees else "  DIFFERS"
        print(f"{key:16}{median(mine):10.1f}{median(other):10.1f}{ratio:8.3f}{noise:8.1%}{verdict}")
    print(f"failed requests: {failed}")
    return not agreed


if __name__ == "__main__":
    sys.exit(main())
