"""The ways to start a set-up."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.proxy.contenders import command, install_peers, started
from pdctl.bench.loadgen.connect import server_of
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.hub import download_model
from pdctl.errors import PdctlError
from pdctl.plan.result import Instance, Plan
from pdctl.runtime import client
from pdctl.runtime.inputs import preview
from pdctl.runtime.system import processes
from pdctl.topology.load import load_topology
from pdctl.topology.schema import Topology
from tests.deployment import free_port

NAME = "benchmark"


@dataclass(frozen=True)
class Started:
    server: BenchServer
    seconds: float


@dataclass(frozen=True)
class Rig:
    python: str
    model: str | None
    common: Sequence[str] = ()  # overrides for every set-up

    def __post_init__(self) -> None:
        """No start that is timed includes the download."""
        download_model(load_topology("two-socket", self.model).model)

    def settings(self, *overrides: str) -> list[str]:
        own = [f"name={NAME}", f"engine.python={self.python}", f"proxy.port={free_port()}"]
        return [*own, *self.common, *overrides]

    def topology(self, *overrides: str) -> Topology:
        return load_topology("two-socket", self.model, self.settings(*overrides))

    def plan(self, *overrides: str) -> Plan:
        return preview(self.topology(*overrides))[0]

    def command(self, *words: str, overrides: Sequence[str] = ()) -> str:
        """What a command of pdctl prints for this topology."""
        options = [f"--set={setting}" for setting in self.settings(*overrides)]
        options += ["--model", self.model] if self.model else []
        argv = [sys.executable, "-m", "pdctl", *words, "-t", "two-socket", *options]
        if (result := subprocess.run(argv, capture_output=True, text=True)).returncode:
            raise PdctlError(result.stderr)
        return result.stdout

    def unsplit(self, cpus: Sequence[int]) -> list[str]:
        listed = ",".join(map(str, cpus))
        engines = [f"unified.cpus={listed}", "unified.replicas=1"]
        return ["prefill=null", "decode=null", "lending.mode=never", *engines]

    @contextmanager
    def pdctl(self, *overrides: str, headers: Mapping[str, str] | None = None) -> Iterator[Started]:
        """Through the command, so that its own start is timed too."""
        before = time.perf_counter()
        self.command("up", "--detach", overrides=overrides)
        seconds = time.perf_counter() - before
        try:
            yield Started(server_of(client.find_status(NAME), headers), seconds)
        finally:
            client.stop(client.find(NAME), at_once=True)

    @contextmanager
    def bare(self, cpus: Sequence[int], *overrides: str) -> Iterator[Started]:
        """One engine with pdctl's flags, but no connector, proxy or supervisor. Started means healthy."""
        plan = self.plan(*self.unsplit(cpus), *overrides)
        before = time.perf_counter()
        with _by_hand(plan.instances):
            yield Started(BenchServer(plan.instances[0].url, plan.served_model), time.perf_counter() - before)

    @contextmanager
    def vllm_recipe(self, peers: Path) -> Iterator[BenchServer]:
        """NIXL over TCP under taskset, behind vLLM's toy proxy. Nothing pins an escaped thread back."""
        install_peers(peers)
        plan = self.plan("transfer.connector=nixl", "transfer.ucx_tls=tcp", "lending.mode=never")
        port = free_port()
        prefill, decode = plan.instances
        toy = command("toy", peers, port, [prefill.port], [decode.port])
        with _by_hand(plan.instances, {'"num_threads":0,': ""}), started(toy, port, plan.proxy.cpus[-1]):
            yield BenchServer(f"http://127.0.0.1:{port}", plan.served_model)


@contextmanager
def _by_hand(instances: Sequence[Instance], edits: Mapping[str, str] = {}) -> Iterator[None]:
    token = secrets.token_hex(8)
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        http = stack.enter_context(httpx.Client(trust_env=False))
        engines = []
        for instance in instances:
            argv = list(instance.argv)
            for old, new in edits.items():
                argv = [word.replace(old, new) for word in argv]
            env = {**os.environ, **instance.env, **processes.mark(token, instance.name)}
            engines.append(stack.enter_context(subprocess.Popen(argv, env=env, stdout=log, stderr=log)))
            stack.callback(processes.end, token)
        for instance, engine in zip(instances, engines, strict=True):
            while not _is_healthy(http, instance.url):
                if engine.poll() is not None:
                    log.seek(0)
                    raise PdctlError(log.read()[-4000:].decode(errors="replace"))
                time.sleep(0.25)
        yield


def _is_healthy(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/health").is_success
    except httpx.HTTPError:
        return False
