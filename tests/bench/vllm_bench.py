"""vLLM's own `bench serve`, run with the engine's Python."""

import json
import os
import subprocess

# Some builds' `vllm` command does not start, so its two functions are called directly.
PROGRAM = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""


def vllm_bench_serve(python, url, model, flags, folder, tokenizer=None):
    """Its saved result. `flags` are those that both tools take."""
    result = folder / "vllm-bench.json"
    argv = [
        python,
        "-c",
        PROGRAM,
        "--base-url",
        url,
        "--model",
        tokenizer or model,
        "--served-model-name",
        model,
    ]
    argv += ["--dataset-name", "random", "--temperature", "0", "--disable-tqdm", *map(str, flags)]
    argv += ["--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "90,99"]
    argv += ["--save-result", "--result-filename", str(result)]
    env = {**os.environ, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, text=True, timeout=850)
    if done.returncode:
        raise RuntimeError(f"vllm bench serve failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return json.loads(result.read_text())
