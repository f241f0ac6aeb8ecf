"""What the supervisor does on machines that a test can only describe."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdctl.engine.inspection import inspect_engine
from pdctl.runtime import client, inputs, launch
from pdctl.topology.load import load_topology
from tests.plan.builders import cards

pytestmark = pytest.mark.slow


def test_a_device_buffer_that_fails_the_canary_gives_way_to_a_host_buffer(deploy, faults, monkeypatch):
    pair = deploy({"platform": "cuda", "prefill": {"devices": [0]}, "decode": {"devices": [1]}})
    host, offered = inputs.detect(), frozenset(("cuda_copy", "cuda_ipc", "posix", "self", "tcp"))
    monkeypatch.setenv("PDCTL_HOME", str(pair.home))
    monkeypatch.setattr(inputs, "detect", lambda: replace(host, devices=cards("cuda", 0, 0)))
    monkeypatch.setattr(
        inputs, "inspect_engine", lambda python: replace(inspect_engine(python), build="cuda")
    )
    monkeypatch.setattr(launch, "preflight", lambda *_: [])
    monkeypatch.setattr(inputs, "probe_transports", lambda _: offered)
    (faults / "decode.device-buffer").touch()
    with client.deployed(load_topology(str(pair.file), None, ())) as status:
        assert status.transfer.verified and status.transfer.ucx_tls == "sm,self,tcp"
        assert "KV goes through a host buffer" in status.warnings[-1]
        assert pair.text("a b c") == pair.text("a b c", on="prefill-0")


def test_a_death_that_the_kernel_counted_is_named_as_out_of_memory(deploy, tmp_path):
    """The supervisor reads a made-up counter: a test must not exhaust the machine."""
    counter = tmp_path / "oom_kills"
    counter.write_text("4")
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, sys\n"
        "if 'pdctl.runtime.supervisor' in sys.orig_argv:\n"
        "    import pdctl.runtime.instance.failure as failure\n"
        f"    failure.oom_kills = lambda: int(pathlib.Path({str(counter)!r}).read_text())\n"
    )
    pair = deploy()
    pair.env["PYTHONPATH"] = str(tmp_path)
    worker = pair.up().process("decode-0", "Worker")
    counter.write_text("5")
    worker.kill()
    pair.wait_for_restart("decode-0", 1)
    assert "out-of-memory killer" in pair.instance("decode-0")["last_error"]


def test_the_curl_line_works_with_a_key_file_and_the_users_folder_shadows_no_module(deploy, tmp_path):
    (tmp_path / "my key").write_text("secret\n")
    pair = deploy({"proxy": {"api_key_file": str(tmp_path / "my key")}})
    if sys.version_info >= (3, 11):
        (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    argv = [Path(sys.executable).with_name("pdctl"), "up", "-t", pair.file, "--detach"]
    up = subprocess.run(argv, cwd=tmp_path, env=pair.env, capture_output=True, text=True, timeout=120)
    assert up.returncode == 0, up.stderr
    line = next(line for line in up.stdout.splitlines() if line.startswith("  curl"))
    words = subprocess.check_output(["sh", "-c", line.replace("curl", r"printf '%s\n'", 1)], text=True)
    assert "Authorization: Bearer secret" in words.splitlines()


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", "", True), ("0.0.0.0", "k", False), ("127.0.0.1", "", False)]
)
def test_up_warns_of_an_open_address_without_a_key(monkeypatch, host, key, warns):
    monkeypatch.setenv("PDCTL_API_KEY", key)
    listener = SimpleNamespace(getsockname=lambda: (host, 8000))
    assert bool(launch.access_warnings(listener, None)) == warns
