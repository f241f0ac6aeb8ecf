"""python -m benchmarks.fairness --python ENGINE: how keys share a deployment. Exits with 1 on a missed goal.

The deployment has three keys and one weight, and its queues have their default settings. For throughput, two
more proxies stand before the same engines. They differ only in that one has no keys, and so holds nothing
back for fairness.
"""

import argparse
import asyncio
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.fairness import traffic
from benchmarks.proxy.contenders import started
from benchmarks.split import probes
from benchmarks.split.session import small_rig
from benchmarks.split.setups import NAME
from pdctl.bench.experiments.lineup import in_turn
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.loadgen.connect import make_headers
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.paired import paired_ratio
from pdctl.bench.report.figures import interval
from pdctl.plan.command.proxy import proxy_flags
from pdctl.plan.result import Plan
from pdctl.proxy.settings import ENGINE_KEY_VARIABLE
from pdctl.runtime.status import Status
from pdctl.runtime.system.storage import key_file
from tests.deployment import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = ("light", "heavy", "weighty")
WEIGHT = 3
FLOOD = 40
ANSWER = 8
BATCH, BATCH_ANSWER = 24, 32  # requests for the throughput, and the tokens of their answers
SHORT_SECONDS, LONG_SECONDS = 0.3, 2  # of prefill, for the two kinds of prompt
SETTLE_SECONDS = 3  # for the engines to drop a flood's cancelled requests


async def measure(
    servers: Mapping[str, BenchServer], token_seconds: float, seconds: float, rounds: int
) -> dict[str, bool]:
    """`servers` has each key's, and the two lone proxies: `keyed` and `keyless`."""
    short, long = (
        BenchRequest(min(max(round(each / token_seconds), 64), 2000), ANSWER)
        for each in (SHORT_SECONDS, LONG_SECONDS)
    )
    light, heavy, weighty = (servers[name] for name in KEYS)
    print(f"prompts of {short.input_len} and {long.input_len} tokens, answers of {ANSWER}", flush=True)
    p90 = {}
    for flood in (1, FLOOD):
        times = await traffic.first_tokens(light, heavy, replace(short, output_len=2), long, flood, seconds)
        p90[flood] = float(np.percentile(times, 90))
        print(f"light key's p90 first token beside {flood}: {p90[flood]:.2f} s, of {len(times)}", flush=True)
        await asyncio.sleep(SETTLE_SECONDS)
    share, count = await traffic.share_of_first(weighty, heavy, short, FLOOD, seconds)
    due = WEIGHT / (WEIGHT + 1)
    print(f"share of a key with weight {WEIGHT} beside one with 1: {share:.1%} of {count}", flush=True)
    await asyncio.sleep(SETTLE_SECONDS)
    batched = replace(short, output_len=BATCH_ANSWER)
    rates: dict[str, list[float]] = {"keyed": [], "keyless": []}
    for number in range(rounds):
        for name in in_turn(list(rates), number):
            rates[name].append(await traffic.requests_per_second(servers[name], batched, BATCH))
    ratio = paired_ratio(rates["keyed"], rates["keyless"])
    assert ratio
    print(f"a flood's throughput, against the proxy without keys: {interval(ratio)}")
    return {
        f"a flood delays the light key by at most 1.5x: {p90[FLOOD] / p90[1]:.2f}x": p90[FLOOD]
        <= 1.5 * p90[1],
        "both shares are within 10% of their weights": abs(share - due) <= 0.1 * (1 - due),
        "throughput is within 3%": ratio.value >= 0.97,
    }


@contextmanager
def lone_proxy(plan: Plan, status: Status, keys: str | None) -> Iterator[str]:
    """Its URL. It splits from the length that the deployment measured, which it can't measure itself."""
    port = free_port()
    changes = {"port": port, "api_key_file": keys, "min_split_tokens": status.proxy.min_split_tokens}
    flags = proxy_flags(plan.proxy.settings.model_copy(update=changes), plan.transfer.connector, 0)
    flags += [f"--{each.role}={each.url}" for each in status.instances]
    with started([sys.executable, "-m", "pdctl", "proxy", *flags], port, plan.proxy.cpus[-1]):
        yield f"http://127.0.0.1:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model", help=f"default: {MODEL}")
    parser.add_argument("--unified", action="store_true", help="one engine on all cores, and no split")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=35, help="of each measurement beside a flood")
    parser.add_argument("--rounds", type=int, default=6, help="of throughput")
    options = parser.parse_args()
    if options.seconds < 1 or options.rounds < 1:
        parser.error("use at least 1 second and 1 round")
    rig = small_rig(options.python, options.model or MODEL)
    keys = {name: secrets.token_hex(24) for name in KEYS}
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"{key}\t{name}\n" for name, key in keys.items())
        file.flush()
        settings = [*(rig.unsplit(sorted(os.sched_getaffinity(0))) if options.unified else ()), *options.set]
        plan = rig.plan(*settings)
        settings += [f"proxy.api_key_file={file.name}", f"proxy.clients.weighty.weight={WEIGHT}"]
        with rig.pdctl(*settings, headers=make_headers(keys["light"])) as deployed:
            server = deployed.server
            assert server.deployment
            os.environ[ENGINE_KEY_VARIABLE] = key_file(NAME).read_text().strip()
            servers = {name: replace(server, headers=make_headers(key)) for name, key in keys.items()}
            with (
                lone_proxy(plan, server.deployment, file.name) as keyed,
                lone_proxy(plan, server.deployment, None) as keyless,
            ):
                servers["keyed"] = replace(servers["heavy"], url=keyed)
                servers["keyless"] = replace(server, url=keyless, headers={})
                probes.warm_up(server)
                token_seconds = probes.first_token(server, 512) / 512
                goals = asyncio.run(measure(servers, token_seconds, options.seconds, options.rounds))
    print(describe_machine())
    for goal, is_met in goals.items():
        print("met   " if is_met else "MISSED", goal)
    sys.exit(not all(goals.values()))


if __name__ == "__main__":
    main()
