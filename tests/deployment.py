"""Drive a deployment through the real command, as a user would."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

from pdctl.engine.metrics import parse_metrics

# It only ends a test that hangs, so it is far beyond what a busy machine needs.
PATIENCE = 300


def wait_for(condition, seconds=PATIENCE, what="the condition"):
    """The condition must last until the test ends it. Polling misses one that passes by itself."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def merged(base, change):
    both = {key for key in base.keys() & change.keys() if isinstance(change[key], dict)}
    result = {**base, **change, **{key: merged(base[key], change[key]) for key in both}}
    return {key: value for key, value in result.items() if value is not None}


class Deployment:
    def __init__(self, folder, python, topology, home=None, patience=850):
        self._patience = patience
        self.name = f"test-{secrets.token_hex(3)}"
        self.home = home or folder / "home"
        self.file = folder / f"{self.name}.yaml"
        self.topology = {"platform": "cpu", "engine": {"python": python}, "proxy": {"port": free_port()}}
        self.change(topology)
        self.model = self.topology["model"]
        # Every process of the run inherits this, so a test can find leftovers without pdctl's help.
        self.env = {**os.environ, "PDCTL_HOME": str(self.home), "TEST_DEPLOYMENT": self.name}
        self.http = httpx.Client(trust_env=False, timeout=600, limits=httpx.Limits(keepalive_expiry=1))
        self._files_before = _shared_files()

    @property
    def http(self):
        return self._http

    @http.setter
    def http(self, client):
        client.event_hooks["request"].append(self._add_engine_key)
        self._http = client

    @property
    def key_file(self):
        return self.home / "state/deployments" / self.name / "engine.key"

    def _add_engine_key(self, request):
        with suppress(FileNotFoundError):  # an earlier release's engines have none
            key, record = self.key_file.read_text().strip(), self.record()
            instances = record["status"]["instances"] if record else []
            if any(str(request.url).startswith(each["url"] + "/") for each in instances):
                request.headers["Authorization"] = f"Bearer {key}"

    def change(self, topology):
        self.topology = merged(self.topology, topology)
        self.file.write_text(yaml.safe_dump(self.topology))

    def argv(self, *args):
        return [sys.executable, "-m", "pdctl", *map(str, args)]

    def pdctl(self, *args):
        argv = self.argv(*args)
        return subprocess.run(argv, env=self.env, capture_output=True, text=True, timeout=self._patience)

    def foreground(self, **options):
        """`pdctl up`, with its output in `self.output`."""
        self.output = self.file.with_suffix(".out")
        with self.output.open("w") as file:
            options = {"stdout": file, "stderr": file, **options}
            # Under nohup, the tests would pass an ignored SIGHUP on.
            argv = ["env", "--default-signal", *self.argv("up", "-t", self.file)]
            return subprocess.Popen(argv, env=self.env, **options)

    def try_up(self):
        return self.pdctl("up", "-t", self.file, "--detach")

    def up(self):
        result = self.try_up()
        assert result.returncode == 0, result.stderr + self.pdctl("logs", self.name, "-n", 60).stdout
        self.up_output = result.stdout + result.stderr
        return self

    def down(self):
        return self.pdctl("down", self.name, "--timeout", 0)

    def record(self):
        with suppress(FileNotFoundError):
            return json.loads((self.home / "state/deployments" / self.name / "state.json").read_text())

    def status(self):
        """What `status --json` prints, without the cost of a process."""
        record = self.record()
        with suppress(OSError, TypeError, ValueError), socket.socket(socket.AF_UNIX) as line:
            line.connect(record["scratch"] + "/control")
            line.sendall(b'{"command": "status"}\n')
            return json.loads(line.makefile().readline())["status"]
        return record["status"] if record else {"state": None, "instances": []}

    @property
    def url(self):
        return self.record()["status"]["url"]

    @property
    def kv_dir(self):
        return Path(self.record()["kv_dir"])

    def instance(self, name):
        return next(each for each in self.status()["instances"] if each["name"] == name)

    def engine_url(self, name):
        return self.instance(name)["url"]

    def metrics(self, name):
        return parse_metrics(self.http.get(self.engine_url(name) + "/metrics").text)

    def process(self, name, title=None):
        """An instance's API server, or its helper whose title contains `title`."""
        server = psutil.Process(self.instance(name)["pid"])
        if title is None:
            return server
        return next(child for child in server.children(recursive=True) if f"::{title}" in child.name())

    def wait_until(self, state, seconds=PATIENCE):
        wait_for(lambda: self.status()["state"] in (state, "failed"), seconds, f"state {state}")
        assert state == "failed" or self.status()["state"] != "failed", self.status()["error"]

    def wait_for_restart(self, name, count, seconds=PATIENCE):
        wait_for(lambda: self.instance(name)["restarts"] >= count, seconds, f"restart {count} of {name}")
        self.wait_until("ready", seconds)

    def complete(self, prompt, tokens=8, on=None, **fields):
        """The whole reply of the proxy, or of engine `on`; greedy, and past the prefix cache."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "cache_salt": secrets.token_hex(8), **fields}
        reply = self.http.post((self.engine_url(on) if on else self.url) + "/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def text(self, *args, **fields):
        return self.complete(*args, **fields)["choices"][0]["text"]

    def stream(self, prompt, tokens, **fields):
        """Yields a stream's pieces of text, and fails unless it ends properly."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "cache_salt": secrets.token_hex(8), **fields}
        with self.http.stream("POST", self.url + "/v1/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            for line in filter(None, reply.iter_lines()):
                if line == "data: [DONE]":
                    return
                if not line.startswith(":"):  # a keep-alive
                    yield json.loads(line.removeprefix("data: "))["choices"][0]["text"]
        raise AssertionError("the stream was cut")

    def assert_pinned(self):
        for each in self.status()["instances"]:
            server = psutil.Process(each["pid"])
            for process in (server, *server.children(recursive=True)):
                allowed = {*each["cpus"], *(each["borrow_cpus"] if "::Worker" in process.name() else ())}
                for thread in process.threads():
                    assert os.sched_getaffinity(thread.id) <= allowed, (each["name"], process)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_DEPLOYMENT") == self.name:
                    found.append(process.cmdline())
        return found

    def leftovers(self):
        mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if self.name in line]
        processes = self.processes()
        scratch = [path for path in _shared_files() - self._files_before if self._may_be_ours(path)]
        named = [path for path in scratch if path.name.startswith("pdctl-")]
        return processes + mounts + named + _lasting([path for path in scratch if path not in named])

    def _may_be_ours(self, path):
        """Other tests' deployments may be running, but their files are named after them, or in use."""
        if path.name.startswith("pdctl-"):
            return self.name in path.name or (self.record() or {}).get("token", "?") in path.name
        return path.parent.name == "shm" and not _is_in_use(path)


def _shared_files():
    return {*Path("/dev/shm").iterdir(), *Path(tempfile.gettempdir()).glob("pdctl-*")}


def _lasting(paths, seconds=30):
    """A file without an owner's name may be another test's, between a kill and its clean-up."""
    deadline = time.monotonic() + seconds
    while (paths := [path for path in paths if path.exists()]) and time.monotonic() < deadline:
        time.sleep(0.2)
    return paths


def _is_in_use(path):
    if path.name.startswith("__KMP"):
        return psutil.pid_exists(int(path.name.split("_")[-2]))
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            if f" {path.stat().st_ino} " in maps.read_text():
                return True
    return not path.exists()


class Traffic:
    """Steady streams, each checked against the answer that an unsplit engine gave beforehand."""

    def __init__(self, deployment, prompts, tokens):
        self._deployment, self._tokens = deployment, tokens
        engine = deployment.status()["instances"][0]["name"]
        self._answers = [(prompt, deployment.text(prompt, tokens, on=engine)) for prompt in prompts]
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=pair) for pair in self._answers]
        self.sent, self.failed, self.wrong = [], [], []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        wait_for(lambda: len(self.sent) > len(self._threads), what="the first answers")
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert kind or (self.failed, self.wrong) == ([], [])

    def _run(self, prompt, answer):
        while not self._stop.is_set():
            self.sent.append(time.monotonic())
            try:
                text = "".join(self._deployment.stream(prompt, self._tokens))
            except (AssertionError, KeyError, httpx.HTTPError) as error:
                self.failed.append(repr(error))
                time.sleep(0.2)
            else:
                self.wrong += [] if text == answer else [(text, answer)]
