"""The recipe of docs/hosts.md, on two hosts that are network namespaces joined by a cable."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

from pdctl.engine.metrics import parse_metrics
from tests.deployment import wait_for
from tests.export.cluster import ROOT, Sandbox

ADDRESSES = {"prefill": "10.0.0.1", "decode": "10.0.0.2"}
PROXY = "http://127.0.0.1:8000"


class TwoHosts(ExitStack):
    """Each host has one CPU. The proxy runs on prefill's."""

    def __init__(self, topology, folder, patience):
        super().__init__()
        self.topology, self.folder, self.patience = topology, folder, patience
        self.hosts, self.running, self.flags = {}, {}, {}
        cpus = sorted(os.sched_getaffinity(0))
        self.cpus = {"prefill": cpus[0], "decode": cpus[-1]}
        self._env = {**os.environ, "PDCTL_HOME": str(folder / "home"), "PYTHONPATH": str(ROOT)}

    def start(self):
        for role in ADDRESSES:
            self.hosts[role] = Sandbox()
            self.callback(self.hosts[role].close)
        one, other = (str(host.pid) for host in self.hosts.values())
        cable = ["eth0", "netns", one, "type", "veth", "peer", "name", "eth0", "netns", other]
        subprocess.run(["ip", "link", "add", *cable], check=True)
        for role, host in self.hosts.items():
            host.run("ip", "address", "add", f"{ADDRESSES[role]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
            # UCX finds network devices there, and a sysfs shows those of the namespace that mounted it.
            host.run("mount", "--no-mtab", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
            host.run("mount", "--no-mtab", "-t", "tmpfs", "shm", "/dev/shm")
        for role, host in self.hosts.items():
            plan = ["plan", "-t", self.topology, "--role", role, "--address", ADDRESSES[role], "--shell"]
            script = host.run(*self._on_cpu(role), sys.executable, "-m", "pdctl", *plan, env=self._env).stdout
            (self.folder / f"{role}.sh").write_text(script)
            self.flags[role] = shlex.split(
                re.search(r"^# Flags for pdctl proxy: (.*)", script, re.MULTILINE)[1]
            )
            self.run_script(role)
        flags = [*self.flags["prefill"], *self.flags["decode"], "--routing=always"]
        self._spawn("proxy", "prefill", sys.executable, "-m", "pdctl", "proxy", *flags)

    def run_script(self, role):
        self._spawn(role, role, *self._on_cpu(role), "sh", self.folder / f"{role}.sh")

    def _on_cpu(self, role):
        return "taskset", "-c", self.cpus[role]

    def _spawn(self, name, host, *argv):
        with (self.folder / f"{name}.log").open("a") as log:
            argv = [*self.hosts[host].enter, *map(str, argv)]
            self.running[name] = subprocess.Popen(argv, env=self._env, stdout=log, stderr=log)

    def processes(self, role):
        return psutil.Process(self.running[role].pid).children(recursive=True)

    def kill(self, role):
        """Every process of it, as systemd does when a service's main process has ended."""
        for process in self.processes(role):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.running.pop(role).wait()

    def wait_for_health(self, wanted):
        def has_it():
            time.sleep(self.patience / 300)  # each look is a process, which takes the engines' CPU
            for name, process in self.running.items():
                assert process.poll() is None, f"{name} exited:\n{self.log(name)[-6000:]}"
            assert "failed the canary" not in self.log("proxy"), self.log("proxy")
            return f'"status":"{wanted}"' in self.fetch(f"{PROXY}/health")[1]

        wait_for(has_it, self.patience, f"health to be {wanted} (logs: {self.folder})")

    def fetch(self, *request):
        return self.hosts["prefill"].fetch(*request)

    def url(self, role):
        return self.flags[role][1]

    def text(self, url, prompt, salt):
        request = {
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": 12,
            "ignore_eos": True,
            "cache_salt": salt,
        }
        status, text = self.fetch(f"{url}/v1/completions", request)
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"]

    def decode_metrics(self):
        return parse_metrics(self.fetch(f"{self.url('decode')}/metrics")[1])

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()


def check_recipe(hosts, prompt):
    """It is proven, splits, serves without either host, and is proven again when that is back."""

    def check_split(salt):
        before = hosts.decode_metrics()
        assert before.transfers >= 2  # the canary's
        assert hosts.text(PROXY, prompt, salt) == alone
        wait_for(lambda: hosts.decode_metrics().transfers > before.transfers, what="decode to count its load")
        assert hosts.decode_metrics().failed_loads == 0

    hosts.start()
    hosts.wait_for_health("ok")
    assert [hosts.url(role) for role in ADDRESSES] == ["http://10.0.0.1:8100", "http://10.0.0.2:8200"]
    alone = hosts.text(hosts.url("prefill"), prompt, "alone")
    check_split("first")

    for number, role in enumerate(("decode", "prefill"), 2):
        hosts.kill(role)
        hosts.wait_for_health("degraded")
        assert hosts.text(PROXY, prompt, f"without-{role}") == alone
        hosts.run_script(role)
        hosts.wait_for_health("ok")
        assert hosts.log("proxy").count("passed the canary") == number
        check_split(f"after-{role}")
