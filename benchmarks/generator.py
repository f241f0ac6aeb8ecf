"""How true pdctl's load generator is, against a server whose timings are known.

    python -m benchmarks.generator [--json]

The generator and the server get one core each. Exits with 1 if a goal is missed.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from pdctl.bench.experiments.run import bench
from pdctl.bench.loadgen.connect import connect
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options

TOLERANCE = 0.02
STREAMS = 1000


@contextmanager
def timed_server(ttft_ms: float, gap_ms: float, cpu: int) -> Iterator[str]:
    argv = [sys.executable, "-m", "tests.proxy.mock_engine", str(ttft_ms), str(gap_ms)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=Path(__file__).parent.parent, text=True, **pipes) as server:
        url = server.stdout.readline().strip()
        for thread in Path(f"/proc/{server.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), {cpu})
        yield url


def most_at_once(starts: list[float], latencies: list[float]) -> int:
    ends = [(start + latency, -1) for start, latency in zip(starts, latencies, strict=True)]
    return max(accumulate(change for _, change in sorted([(start, 1) for start in starts] + ends)))


def check(
    ttft_ms: float, gap_ms: float, tokens: int, server_cpu: int, least_streams: int = 1, **load
) -> dict:
    options = Options(input_len=Span(512, 512), output_len=Span(tokens, tokens), num_warmups=0, **load)
    with timed_server(ttft_ms, gap_ms, server_cpu) as url:
        before = time.process_time()
        run = bench(connect(url), options)
        cpu_seconds = time.process_time() - before
    known = {"ttft": ttft_ms, "tpot": gap_ms, "itl": gap_ms, "e2el": ttft_ms + (tokens - 1) * gap_ms}
    errors = {
        f"{statistic}_{metric}": run.ms(statistic, metric) / value - 1
        for metric, value in known.items()
        for statistic in ("mean", "median")
    }
    worst = max(errors.values(), key=abs)
    streams = most_at_once(run.start_times, run.latencies)
    exact = abs(worst) <= TOLERANCE and not run.failed and not run.generator["fell_behind"]
    return {
        "streams_at_once": streams,
        "failed": run.failed,
        "chunks_per_second": run.max_output_tokens_per_s,
        "share_of_one_core": cpu_seconds / run.duration,
        **run.generator,
        "errors": errors,
        "worst_error": worst,
        "met": exact and streams >= least_streams,
    }


def main() -> int:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[0]})
    results = {
        "accuracy": check(200, 50, 20, cpus[-1], num_prompts=200, request_rate=20),
        # Streams last 10 s and start 105 a second, so over 1,000 are open for the middle third of the run.
        "1,000 streams": check(500, 50, 191, cpus[-1], STREAMS, num_prompts=2 * STREAMS, request_rate=105),
    }
    if "--json" in sys.argv:
        print(json.dumps(results, indent=2))
    else:
        for name, result in results.items():
            print(
                "{name}: worst error {worst_error:+.2%}; {streams_at_once} streams, {chunks_per_second:,.0f}"
                " chunks/s, {share_of_one_core:.0%} of a core; p99 send lag {p99_send_lag_ms:.1f} ms,"
                " stalled {stalled_share:.1%}; {failed} failed".format(name=name, **result),
                "- met" if result["met"] else "- MISSED",
            )
    return not all(result["met"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
