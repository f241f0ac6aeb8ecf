"""python -m benchmarks.split --python ENGINE: prints the main table, and that of conversations."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.proxy.contenders import PEERS
from benchmarks.split import probes
from benchmarks.split.conversations import Conversations
from benchmarks.split.report import print_report
from benchmarks.split.setups import NAME, Rig
from pdctl.bench.experiments.kv import memcpy_speed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.hub import read_model
from pdctl.units import MIB

TRANSFER_BYTES = 100 * MIB
LONG_PROMPTS = 3


class Run:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.plan = rig, rig.plan()
        self.figures: dict[str, list[float]] = defaultdict(list)
        token_bytes = read_model(self.plan.model).kv_bytes_per_token(4 if self.plan.dtype == "float32" else 2)
        self.transfer_tokens = TRANSFER_BYTES // token_bytes + 2
        self.arrivals: list[float] = []
        self.stream_tokens = 0

    def record(self, name: str, value: float) -> None:
        self.figures[name].append(value)
        print(f"{name}: {value:.4g}", file=sys.stderr)

    def transfer_speed(self, server: BenchServer) -> float:
        size, seconds = probes.kv_transfer(server, self.transfer_tokens, self.plan.max_model_len - 1)
        return size / seconds

    def gaps(self, name: str, server: BenchServer, arrivals: Sequence[float]) -> None:
        p99, longest = probes.worst_gaps(server, self.stream_tokens, arrivals)
        self.record(name, p99)
        self.record(f"longest {name}", longest)

    def size_streams(self, server: BenchServer) -> None:
        """Every set-up gets this one workload: streams that last while prefill takes each prompt in turn."""
        spacing = 1.2 * self.figures["ttft split"][0]
        self.arrivals = [0.5 + index * spacing for index in range(LONG_PROMPTS)]
        self.stream_tokens = round((0.5 + LONG_PROMPTS * spacing) / probes.token_gap(server))

    def split(self) -> None:
        with self.rig.pdctl() as started:
            server = started.server
            self.record("start split", started.seconds)
            time.sleep(5)
            self.record("idle cpu", probes.idle_cpu(server, 15))
            for _ in range(3):
                self.record("python", probes.command_seconds("-c", "pass"))
                self.record("help", probes.command_seconds("-m", "pdctl", "--help"))
                self.record("status", probes.command_seconds("-m", "pdctl", "status", NAME))
            probes.warm_up(server)
            for _ in range(2):
                self.record("kv tmpfs", self.transfer_speed(server))
                self.record("kv memcpy", memcpy_speed(TRANSFER_BYTES))
            self.record("ttft split", probes.first_token(server))
            if not self.arrivals:
                self.size_streams(server)
                for tokens in (512, 1024, 2048, 4096, self.plan.max_model_len - 2):
                    self.figures["scaling"] += probes.kv_transfer(server, tokens)
            self.gaps("gap split", server, self.arrivals)
            self.gaps("gap calm", server, [])
            self.record("chat split", probes.chat_throughput(server))

    def lone(self, name: str, cpus: Sequence[int], probe: Callable[[BenchServer], float]) -> None:
        with self.rig.bare(cpus) as started:
            self.record("start lone", started.seconds)
            probes.warm_up(started.server)
            self.record(name, probe(started.server))

    def nixl(self, transports: str) -> None:
        with self.rig.pdctl("transfer.connector=nixl", f"transfer.ucx_tls={transports}") as started:
            self.record(f"kv {transports}", self.transfer_speed(started.server))

    def recipe(self, peers: Path) -> None:
        with self.rig.vllm_recipe(peers) as server:
            probes.warm_up(server)
            self.record("ttft recipe", probes.first_token(server))

    def unsplit(self, name: str, replicas: int) -> None:
        cpus = sorted({cpu for instance in self.plan.instances for cpu in instance.cpus})
        with self.rig.pdctl(*self.rig.unsplit(cpus, replicas)) as started:
            probes.warm_up(started.server)
            self.gaps(name, started.server, self.arrivals)

    def round(self, peers: Path) -> None:
        """The set-ups take turns, since a shared host's speed drifts by more than some goals allow."""
        prefill, decode = self.plan.instances
        self.split()
        self.lone("chat lone", decode.cpus, probes.chat_throughput)
        self.lone("ttft lone", prefill.cpus, probes.first_token)
        self.recipe(peers)
        self.nixl("sm,self,tcp")
        self.nixl("tcp")
        self.unsplit("gap replicas", 2)
        self.unsplit("gap whole", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3, help="starts of each set-up, in turns")
    parser.add_argument("--peers", type=Path, default=PEERS, help="where the toy proxy goes")
    arguments = parser.parse_args()
    run = Run(Rig(str(arguments.python.absolute()), arguments.model or None))
    for _ in range(arguments.repeats):
        run.round(arguments.peers)
    print_report(run.plan, run.figures)
    conversations = Conversations()
    conversations.measure(run.rig)
    print(f"\n{conversations.table()}")


if __name__ == "__main__":
    main()
