"""What pdctl itself costs. Only one set-up is up at a time, and each starts again in every round."""

import os
import signal
import time
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

from benchmarks.split import probes
from benchmarks.split.results import Journal
from benchmarks.split.setups import NAME, Rig
from pdctl.bench.experiments.kv import memcpy_speed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.hub import read_model
from pdctl.errors import PdctlError
from pdctl.runtime import client
from pdctl.runtime.status import InstanceStatus
from pdctl.units import MIB

ROWS = ("transfer", "nixl", "recipe", "idle", "start", "commands")
TRANSFER_BYTES = 100 * MIB
SCALING_TOKENS = (512, 1024, 2048, 4096)


class Overheads:
    def __init__(self, rig: Rig, journal: Journal, rows: Collection[str], peers: Path) -> None:
        self._rig, self._plan, self._rows, self._peers = rig, rig.plan(), rows, peers
        self._journal, self._record = journal, journal.record
        self._longest = self._plan.max_model_len - 2

    def round(self) -> None:
        rig, rows = self._rig, self._rows
        self._split()
        if "start" in rows:
            with rig.bare(self._plan.instances[0].cpus) as started:
                self._record("start bare", started.seconds)
        if "recipe" in rows:
            with rig.vllm_recipe(self._peers) as server:
                probes.warm_up(server)
                self._record("ttft recipe", probes.first_token(server))
        for transports in ("sm,self,tcp", "tcp") if "nixl" in rows else ():
            with rig.pdctl("transfer.connector=nixl", f"transfer.ucx_tls={transports}") as started:
                self._record(f"kv {transports}", self._transfer_speed(started.server))

    def _split(self) -> None:
        rows = self._rows
        # A transfer is to be timed, whatever the proxy would choose.
        routing = ["proxy.routing=always"] if {"transfer", "nixl"} & set(rows) else []
        with self._rig.pdctl(*routing) as started:
            server = started.server
            self._record("start split", started.seconds)
            if "idle" in rows:
                time.sleep(5)
                self._record("idle cpu", probes.idle_cpu([server], 15))
            for _ in range(3 if "commands" in rows else 0):
                self._record("python", probes.command_seconds("-c", "pass"))
                self._record("help", probes.command_seconds("-m", "pdctl", "--help"))
                self._record("status", probes.command_seconds("-m", "pdctl", "status", NAME))
            if "start" in rows:
                self._record("heal", fmean(_heal_seconds(each.name) for each in self._plan.instances))
            probes.warm_up(server)
            for _ in range(2 if routing else 0):
                self._record("kv tmpfs", self._transfer_speed(server))
                self._record("kv memcpy", memcpy_speed(TRANSFER_BYTES))
            if "transfer" in rows and "scaling" not in self._journal.results.figures:
                for tokens in (*(size for size in SCALING_TOKENS if size < self._longest), self._longest):
                    self._record("scaling", *probes.kv_transfer(server, tokens))
            if "recipe" in rows:
                self._record("ttft split", probes.first_token(server))

    def _transfer_speed(self, server: BenchServer) -> float:
        token_bytes = read_model(self._plan.model).kv_bytes_per_token(
            4 if self._plan.dtype == "float32" else 2
        )
        tokens = min(TRANSFER_BYTES // token_bytes + 2, self._longest)
        size, seconds = probes.kv_transfer(server, tokens, self._plan.max_model_len - 1)
        return size / seconds


def _heal_seconds(name: str) -> float:
    """From a kill until the engine has passed its canaries again."""

    def look() -> InstanceStatus:
        return next(each for each in client.find_status(NAME).instances if each.name == name)

    killed, began = look(), time.perf_counter()
    assert killed.pid
    os.kill(killed.pid, signal.SIGKILL)
    while (now := look()).restarts == killed.restarts or now.state != "ready":
        if now.state == "failed":
            raise PdctlError(now.last_error)
        time.sleep(0.2)
    return time.perf_counter() - began
