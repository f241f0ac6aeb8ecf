"""python -m benchmarks.split --python ENGINE: prints docs/performance.md's main table."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.proxy.contenders import PEERS
from benchmarks.split import probes
from benchmarks.split.report import print_report
from benchmarks.split.setups import NAME, Rig
from pdctl.bench.kv import memcpy_speed
from pdctl.bench.server import Server
from pdctl.engine.hub import read_model
from pdctl.units import MIB

HANDOVER_BYTES = 100 * MIB
LONG_PROMPTS = 3


class Run:
    def __init__(self, rig: Rig, repeats: int) -> None:
        self.rig, self.repeats, self.plan = rig, repeats, rig.plan()
        self.figures: dict[str, list[float]] = defaultdict(list)
        token_bytes = read_model(self.plan.model).kv_bytes_per_token(4 if self.plan.dtype == "float32" else 2)
        self.handover_tokens = HANDOVER_BYTES // token_bytes + 2

    def repeat(self, name: str, probe: Callable[[], float], times: int = 1) -> None:
        self.figures[name] += [probe() for _ in range(self.repeats * times)]
        print(f"{name}: {' '.join(f'{value:.4g}' for value in self.figures[name])}", file=sys.stderr)

    def handover_speed(self, server: Server) -> float:
        size, seconds = probes.handover(server, self.handover_tokens, self.plan.max_model_len - 1)
        return size / seconds

    def gaps(self, name: str, server: Server, arrivals: Sequence[float]) -> None:
        def p99() -> float:
            gap, longest = probes.worst_gaps(server, self.stream_tokens, arrivals)
            self.figures[f"longest {name}"].append(longest)
            return gap

        self.repeat(name, p99)

    def split(self) -> None:
        with self.rig.pdctl() as started:
            server = started.server
            self.figures["start split"].append(started.seconds)
            time.sleep(5)
            self.repeat("idle cpu", lambda: probes.idle_cpu(server, 15))
            self.repeat("python", lambda: probes.command_seconds("-c", "pass"), 3)
            self.repeat("help", lambda: probes.command_seconds("-m", "pdctl", "--help"), 3)
            self.repeat("status", lambda: probes.command_seconds("-m", "pdctl", "status", NAME), 3)
            probes.warm_up(server)
            self.repeat("ttft split", lambda: probes.first_token(server))
            self.repeat("chat split", lambda: probes.chat_throughput(server))
            self.repeat("kv tmpfs", lambda: self.handover_speed(server))
            self.repeat("kv memcpy", lambda: memcpy_speed(HANDOVER_BYTES))
            for tokens in (512, 1024, 2048, 4096, self.plan.max_model_len - 2):
                self.figures["scaling"] += probes.handover(server, tokens)
            # Every set-up gets this one workload: streams that last while prefill takes each prompt in turn.
            spacing = 1.2 * median(self.figures["ttft split"])
            self.arrivals = [0.5 + index * spacing for index in range(LONG_PROMPTS)]
            self.stream_tokens = round((0.5 + LONG_PROMPTS * spacing) / probes.token_gap(server))
            self.gaps("gap split", server, self.arrivals)
            self.gaps("gap calm", server, [])

    def lone(self) -> None:
        prefill, decode = (instance.cpus for instance in self.plan.instances)
        with self.rig.bare(prefill) as started:
            self.figures["start lone"].append(started.seconds)
            probes.warm_up(started.server)
            self.repeat("ttft lone", lambda: probes.first_token(started.server))
        with self.rig.bare(decode) as started:
            self.figures["start lone"].append(started.seconds)
            probes.warm_up(started.server)
            self.repeat("chat lone", lambda: probes.chat_throughput(started.server))

    def restart(self) -> None:
        """`split` has timed one start."""
        for _ in range(self.repeats - 1):
            with self.rig.pdctl() as started:
                self.figures["start split"].append(started.seconds)

    def nixl(self, transports: str) -> None:
        with self.rig.pdctl("transfer.connector=nixl", f"transfer.ucx_tls={transports}") as started:
            self.repeat(f"kv {transports}", lambda: self.handover_speed(started.server))

    def recipe(self, peers: Path) -> None:
        with self.rig.vllm_recipe(peers) as server:
            probes.warm_up(server)
            self.repeat("ttft recipe", lambda: probes.first_token(server))

    def unsplit(self, name: str, replicas: int) -> None:
        cpus = sorted({cpu for instance in self.plan.instances for cpu in instance.cpus})
        with self.rig.pdctl(*self.rig.unsplit(cpus, replicas)) as started:
            probes.warm_up(started.server)
            self.gaps(name, started.server, self.arrivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=PEERS, help="where the toy proxy goes")
    arguments = parser.parse_args()
    run = Run(Rig(str(arguments.python.absolute()), arguments.model or None), arguments.repeats)
    run.split()
    run.lone()
    run.restart()
    run.nixl("sm,self,tcp")
    run.nixl("tcp")
    run.recipe(arguments.peers)
    run.unsplit("gap replicas", 2)
    run.unsplit("gap whole", 1)
    print_report(run.plan, run.figures)


if __name__ == "__main__":
    main()
