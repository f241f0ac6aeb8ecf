"""`pdctl proxy --prove`, in front of stand-in engines that nothing supervises."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pdctl.engine.metrics import parse_metrics
from pdctl.proxy.proof.prover import PARTNERS
from tests.conftest import ROOT
from tests.deployment import free_port, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(300))
SERVER = "from tests.standin.server import main; main()"
# The proxy's own process, with less patience.
QUICK_PROXY = """
from pdctl.proxy import __main__
from pdctl.proxy.proof import canary, prover
from pdctl.proxy.upstreams import checker, monitor
canary.VERDICT_SECONDS = prover.RECHECK_SECONDS = 0
prover.FIRST_RETRY_SECONDS = prover.TICK_SECONDS = prover.WATCH_SECONDS = 0.1
checker.INTERVAL_SECONDS = monitor.INTERVAL_SECONDS = 0.1
__main__.main()
"""


class Fleet:
    def __init__(self, folder):
        self.folder, self.ports, self.processes = folder, {}, {}
        self.http = httpx.Client(trust_env=False, timeout=60)

    def start(self, *names, model="m", ranks=1):
        for name in names:
            port = self.ports.setdefault(name, free_port())
            role = "kv_producer" if name.startswith("prefill") else "kv_consumer"
            extra = {"path": str(self.folder / "kv")}
            config = {"kv_connector": "Tmpfs", "kv_role": role, "kv_connector_extra_config": extra}
            flags = [f"--port={port}", f"--model={model}", f"--kv-transfer-config={json.dumps(config)}"]
            flags.append(f"--data-parallel-size={ranks}")
            self.fault(name, "").parent.mkdir(exist_ok=True)
            self._spawn(name, "-c", SERVER, *flags, STANDIN_FAULTS=str(self.folder / name))
        wait_for(lambda: all(self.get(name, "/health") for name in names), 600, "the engines")

    def start_proxy(self, *, is_quick=True, **settings):
        roles = ("prefill", "decode")
        urls = {role: [self.url(name) for name in self.ports if name.startswith(role)] for role in roles}
        self.ports["proxy"] = free_port()
        settings = {"port": self.ports["proxy"], "prove": True, "routing": "always", **settings}
        program = ("-c", QUICK_PROXY) if is_quick else ("-m", "pdctl.proxy")
        self._spawn("proxy", *program, "--engines", json.dumps(urls), "--settings", json.dumps(settings))
        wait_for(lambda: self.get("proxy", "/livez"), 120, "the proxy")

    def _spawn(self, name, *arguments, **env):
        with (self.folder / f"{name}.log").open("a") as log:
            options = {"env": {**os.environ, **env}, "stdout": log, "stderr": log, "start_new_session": True}
            self.processes[name] = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **options)

    def kill(self, name):
        process = self.processes.pop(name)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def fault(self, name, fault):
        return self.folder / name / f"{name.partition('-')[0]}.{fault}"

    def url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def get(self, name, path):
        with suppress(httpx.TransportError):
            return self.http.get(self.url(name) + path)

    def health(self):
        reply = self.get("proxy", "/health")
        return reply.status_code, reply.json()["status"]

    def series(self, name):
        families = text_string_to_metric_families(self.get("proxy", "/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return {sample.labels.get("engine"): sample.value for sample in samples}

    def total(self, name):
        return self.series(f"pdctl_{name}_total")[None]

    def wait_for_partners(self, *counts):
        """The prefills' come first."""

        def partners():
            found = self.series("pdctl_engine_partners")
            return [found[name] for name in sorted(found, key=lambda name: (name < "p", name))]

        wait_for(lambda: partners() == list(counts), what=f"partners {counts}")

    def answer(self, name="proxy", **fields):
        body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, **fields}
        reply = self.http.post(self.url(name) + "/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    def split_answers(self, count, **fields):
        """How many of so many requests were split. Each must be answered rightly."""
        before, right = self.total("handovers"), self.answer("prefill-0")
        assert {self.answer(**fields) for _ in range(count)} == {right}
        return self.total("handovers") - before

    @property
    def log(self):
        return (self.folder / "proxy.log").read_text()


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    for name in list(fleet.processes):
        fleet.kill(name)
    assert "error" not in fleet.log


def test_damaged_kv_keeps_the_proxy_unready_and_a_restarted_engine_is_proven_again(fleet):
    fleet.start("prefill-0", "decode-0")
    damage = fleet.fault("decode-0", "corrupt")
    damage.touch()
    fleet.start_proxy()
    wait_for(lambda: "prefill-0 and decode-0 failed the canary" in fleet.log)
    assert "gave a wrong answer" in fleet.log
    assert (fleet.health(), fleet.split_answers(2)) == ((503, "proving"), 0)

    damage.unlink()
    wait_for(lambda: fleet.health() == (200, "ok"))
    assert fleet.split_answers(2) == 2

    fleet.kill("decode-0")
    fleet.wait_for_partners(0, 0)
    failures = fleet.total("failed_canaries")
    damage.touch()
    fleet.start("decode-0")
    wait_for(lambda: fleet.split_answers(1) or fleet.total("failed_canaries") > failures)
    assert (fleet.health(), fleet.split_answers(2)) == ((200, "degraded"), 0)

    damage.unlink()
    wait_for(lambda: fleet.health() == (200, "ok"))
    assert fleet.split_answers(2) == 2


def test_a_pair_that_breaks_in_silence_is_found_and_the_others_keep_splitting(fleet):
    fleet.start("prefill-0", "decode-0", "decode-1")
    fleet.start("prefill-1", "decode-2", model="other")
    fleet.start_proxy(prove_interval=0.5)
    fleet.wait_for_partners(2, 1, 1, 1, 1)
    assert (fleet.health(), fleet.total("failed_canaries")) == ((200, "ok"), 0)
    fleet.fault("decode-0", "corrupt").touch()
    fleet.wait_for_partners(1, 1, 0, 1, 1)
    assert (fleet.health(), fleet.split_answers(6, model="m")) == ((200, "degraded"), 6)


def test_a_clients_failed_load_prompts_a_canary(fleet):
    fleet.start("prefill-0", "decode-0")
    fleet.start_proxy(prove_interval=3600)
    fleet.wait_for_partners(1, 1)
    fleet.fault("decode-0", "poisoned").touch()
    assert fleet.split_answers(1) == 1
    fleet.wait_for_partners(0, 0)
    assert fleet.health() == (200, "degraded")


def test_the_first_canary_crosses_a_step(fleet):
    fleet.start("prefill-0", "decode-0")
    fleet.fault("decode-0", "stale-after-step").write_text("512")
    fleet.start_proxy(prove_step_tokens=512)
    wait_for(lambda: "gave a wrong answer to 534 tokens" in fleet.log)


def test_one_damaged_rank_keeps_its_engine_out_of_splits_and_is_named(fleet):
    fleet.start("prefill-0", "decode-0", ranks=2)
    damage = fleet.folder / "decode-0" / "decode_dp1.corrupt"
    damage.touch()
    fleet.start_proxy()
    wait_for(lambda: "to decode-0 rank 1 gave a wrong answer" in fleet.log)
    assert fleet.health() == (503, "proving")
    damage.unlink()
    wait_for(lambda: fleet.health() == (200, "ok"))
    assert fleet.split_answers(4) == 4


def test_roles_that_serve_different_models_are_named(fleet):
    fleet.start("prefill-0")
    fleet.start("decode-0", model="other")
    fleet.start_proxy()
    wait_for(lambda: "prefill serves ['m'] and decode serves ['other']" in fleet.log)
    assert fleet.health() == (503, "proving")


@pytest.mark.long
def test_the_cost_with_a_hundred_engines(fleet):
    for tens in range(0, 50, 10):
        fleet.start(*(f"{role}-{n}" for role in ("prefill", "decode") for n in range(tens, tens + 10)))
    began = time.monotonic()
    fleet.start_proxy(is_quick=False, prove_interval=3600)

    def seconds_until(fewest):
        def has_enough():
            time.sleep(1)
            return min(fleet.series("pdctl_engine_partners").values(), default=0) >= fewest

        wait_for(has_enough, 800)
        return time.monotonic() - began

    covered, complete = seconds_until(1), seconds_until(PARTNERS)
    canaries, proxy = fleet.total("canaries"), psutil.Process(fleet.processes["proxy"].pid)
    loads = sum(parse_metrics(fleet.get(f"decode-{n}", "/metrics").text).transfers for n in range(50))
    print(
        f"{canaries:.0f} canaries and {loads:.0f} loads; all had a partner after {covered:.0f} s, and "
        f"{PARTNERS} after {complete:.0f} s; the proxy used {sum(proxy.cpu_times()[:2]):.1f} s of CPU, and "
        f"{proxy.memory_info().rss >> 20} MiB"
    )
    assert 50 * PARTNERS <= canaries <= 60 * PARTNERS and fleet.total("failed_canaries") == 0
    assert (fleet.health(), fleet.split_answers(100)) == ((200, "ok"), 100)
