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
from functools import cached_property
from pathlib import Path

import httpx

from benchmarks.proxy.contenders import command, install_peers, started
from pdctl.bench.loadgen.connect import server_of
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.hub import download_model
from pdctl.plan.result import Instance, Plan
from pdctl.runtime import client
from pdctl.runtime.inputs import preview
from pdctl.runtime.launch import launch
from pdctl.runtime.system import processes
from pdctl.topology.load import load_topology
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

    def plan(self, *overrides: str) -> Plan:
        return preview(load_topology("two-socket", self.model, self.settings(*overrides)))[0]

    def unsplit(self, cpus: Sequence[int], replicas: int = 1) -> list[str]:
        listed = ",".join(map(str, cpus))
        engines = [f"unified.cpus={listed}", f"unified.replicas={replicas}"]
        return ["prefill=null", "decode=null", "lending.mode=never", *engines]

    @contextmanager
    def pdctl(self, *overrides: str) -> Iterator[Started]:
        """Through the command, so that its own start is timed too."""
        options = [f"--set={setting}" for setting in self.settings(*overrides)]
        options += ["--model", self.model] if self.model else []
        before = time.perf_counter()
        argv = [sys.executable, "-m", "pdctl", "up", "-t", "two-socket", "--detach", *options]
        if (result := subprocess.run(argv, capture_output=True, text=True)).returncode:
            sys.exit(result.stderr)
        seconds = time.perf_counter() - before
        try:
            yield Started(server_of(client.find_status(NAME)), seconds)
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


class Standing:
    """A deployment that stays up while others take their turns. It never outlives this process."""

    def __init__(self, rig: Rig, name: str, overrides: Sequence[str]) -> None:
        """Returns while the engines still start."""
        settings = rig.settings(f"name={NAME}-{name}", *overrides)
        self._launched = launch(load_topology("two-socket", rig.model, settings))
        self.plan = self._launched.plan

    @cached_property
    def server(self) -> BenchServer:
        return server_of(client.wait_until_ready(self._launched.record))

    @property
    def has_restarted(self) -> bool:
        assert self.server.deployment
        then, now = self.server.deployment, client.status_of(self._launched.record)
        return [each.pid for each in then.instances] != [each.pid for each in now.instances]

    def stop(self) -> None:
        client.stop(self._launched.record, at_once=True)
        self._launched.reap()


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
                    sys.exit(log.read()[-4000:].decode(errors="replace"))
                time.sleep(0.25)
        yield


def _is_healthy(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/health").is_success
    except httpx.HTTPError:
        return False
