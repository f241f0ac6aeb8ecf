"""What stops `up` before or while engines start, and what a good start shows."""

import json
import os
import shutil
import socket
import stat
from pathlib import Path

import pytest

from tests.deployment import wait_for
from tests.standin.environment import make_model

pytestmark = pytest.mark.slow

MISSING_OP = "AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'"


def refusal(deployment, status):
    result = deployment.try_up()
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert deployment.leftovers() == []
    return result.stderr


def test_a_good_start_is_proven_and_shown(deploy):
    pair = deploy().up()
    assert f"curl {pair.url}/v1/completions" in pair.up_output
    assert "tmpfs, verified" in pair.up_output and "GB/s" in pair.up_output
    status = json.loads(pair.pdctl("status", "--json").stdout)
    assert (status["name"], status["state"], status["url"]) == (pair.name, "ready", pair.url)
    assert [(each["role"], each["state"], each["restarts"]) for each in status["instances"]] == [
        ("prefill", "ready", 0),
        ("decode", "ready", 0),
    ]
    assert pair.text("a b c d") == pair.text("a b c d", on="prefill-0")
    pair.assert_pinned()
    folder = pair.home / "state/deployments" / pair.name
    assert stat.S_IMODE((folder / "state.json").stat().st_mode) == 0o600
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    findings = json.loads(pair.pdctl("doctor", "--quick", "--json").stdout)["findings"]
    assert {"kv-moving", "no-engine"} & {finding["id"] for finding in findings} == {"kv-moving"}

    assert "already running" in pair.try_up().stderr
    assert pair.status()["state"] == "ready"
    assert "prefill-0 | Starting to load model" in pair.pdctl("logs").stdout
    assert "prefill-0" not in pair.pdctl("logs", "decode-0").stdout
    assert "decode-0" in pair.pdctl("logs", "decode-9").stderr
    assert pair.pdctl("down").returncode == 0
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "stopped"


def test_two_deployments_share_no_port_and_warn_of_cores(deploy):
    first, second = (deploy({"proxy": {"port": None}}).up() for _ in range(2))
    assert not set(first.record()["ports"]) & set(second.record()["ports"])
    assert first.name in second.up_output
    assert first.text("a b") == second.text("a b")
    assert "several deployments" in first.pdctl("down").stderr


def test_another_users_deployment_keeps_its_ports_while_it_starts(deploy, faults, tmp_path):
    (faults / "prefill.slow-start").touch()
    first, second = deploy(), deploy()
    second.home = tmp_path / "another home"
    second.env["PDCTL_HOME"] = str(second.home)
    ups = [pair.foreground() for pair in (first, second)]
    wait_for(lambda: first.record() and second.record())
    assert not set(first.record()["ports"]) & set(second.record()["ports"])
    for up in ups:
        up.terminate()
        up.wait(60)


def test_it_runs_without_numactl_or_taskset(deploy, tmp_path):
    pair = deploy()
    pair.env["PATH"] = str(tmp_path)
    assert "numactl" in pair.up().up_output
    pair.assert_pinned()
    if Path("/proc/self/numa_maps").exists():
        assert " bind:" in Path(f"/proc/{pair.instance('decode-0')['pid']}/numa_maps").read_text()


def test_a_taken_port(deploy):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        message = refusal(deploy({"proxy": {"port": holder.getsockname()[1]}}), 1)
    assert f"(pid {os.getpid()})" in message and "--set proxy.port=" in message


def test_bad_inputs_name_their_fix(deploy, tmp_path):
    no_engine = deploy()
    no_engine.change({"engine": {"python": None}})
    assert "pdctl install" in refusal(no_engine, 1)
    assert "neither a folder" in refusal(deploy({"model": str(tmp_path / "absent")}), 2)
    odd = make_model(tmp_path / "odd", architectures=["UnheardOfForCausalLM"])
    assert "UnheardOfForCausalLM" in refusal(deploy({"model": odd}), 2)
    assert "kv_cache" in refusal(deploy({"decode": {"kv_cache": "900TiB"}}), 2)


def test_an_engine_that_dies_stops_the_other_and_shows_its_first_error(deploy, faults):
    (faults / "prefill.slow-start").touch()
    (faults / "decode.crash").write_text(f"{MISSING_OP}\nRuntimeError: Engine core initialization failed.")
    pair = deploy()
    message = refusal(pair, 1)
    assert "decode-0 exited with status 1 while loading weights" in message
    assert message.count("exited with status") == message.count(MISSING_OP) == 1
    assert pair.status()["state"] == "failed"


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("prefill.no-handle", "returned no KV handle"),
        ("decode.ignore-handle", "no KV moved"),
        ("decode.stale-after-step", "wrong answer to 534 tokens"),
        ("prefill.no-sampler", "prefill-0 answered /v1/completions with 500"),
    ],
)
def test_a_broken_transfer_fails_the_canary(deploy, faults, fault, complaint):
    (faults / fault).write_text("512")
    assert complaint in refusal(deploy({"prefill": {"args": {"max-num-batched-tokens": 512}}}), 1)


@pytest.mark.parametrize(("dtype", "within", "beyond"), [("float32", 0.04, 0.06), ("bfloat16", 0.45, 0.55)])
def test_the_canary_allows_for_rounding_and_no_more(deploy, faults, dtype, within, beyond):
    pair, shift = deploy({"engine": {"args": {"dtype": dtype}}}), faults / "decode.shift-logprobs"
    shift.write_text(str(beyond))
    assert "token 1 has logprob" in refusal(pair, 1)
    shift.write_text(str(within))
    assert pair.up().status()["transfer"]["verified"]


def test_a_folder_with_files_is_never_mounted_over(deploy, tmp_path):
    (tmp_path / "kv").mkdir()
    (tmp_path / "kv/thesis.txt").write_text("years of work")
    pair = deploy({"transfer": {"tmpfs": {"path": str(tmp_path / "kv")}}})
    if pair.pdctl("plan", "-t", pair.file, "--json").stdout.count('"exists": true'):
        pytest.skip("the temporary folder is itself a tmpfs")
    assert "hide its files" in refusal(pair, 2)
    assert (tmp_path / "kv/thesis.txt").read_text() == "years of work"


def test_without_the_right_to_mount_it_prints_the_command_and_leaves_the_last_runs_logs(deploy, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mount").write_text("#!/bin/sh\necho 'mount: must be superuser' >&2; exit 32\n")
    (tmp_path / "bin/mount").chmod(0o755)
    pair = deploy({"transfer": {"tmpfs": {"path": str(tmp_path / "k v")}}, "supervisor": {"spare": True}})
    log = pair.home / "state/deployments" / pair.name / "logs/decode-0.log"
    log.parent.mkdir(parents=True)
    log.write_text("why the last run failed")
    pair.env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    assert f"tmpfs '{tmp_path}/k v'" in refusal(pair, 1)
    assert not (tmp_path / "k v").exists()
    assert list(log.parent.iterdir()) == [log]


def test_it_unmounts_what_it_mounted_even_after_sigkill(deploy, mounter, tmp_path):
    pair = deploy({"transfer": {"tmpfs": {"path": str(tmp_path / "new/kv")}}}).up()
    assert os.path.ismount(tmp_path / "new/kv")
    os.kill(pair.status()["pid"], 9)
    wait_for(lambda: not (tmp_path / "new").exists(), what="the janitor")


def test_it_leaves_a_users_tmpfs_and_files(deploy, mounter):
    tmpfs = mounter("64m")
    (tmpfs / "theirs").touch()
    pair = deploy({"transfer": {"tmpfs": {"path": str(tmpfs)}}}).up()
    assert pair.kv_dir.parent == tmpfs
    pair.down()
    assert os.path.ismount(tmpfs) and [path.name for path in tmpfs.iterdir()] == ["theirs"]


def test_a_small_tmpfs_gives_a_message(deploy, mounter):
    assert "MiB" in refusal(deploy({"transfer": {"tmpfs": {"path": str(mounter("1m"))}}}), 2)


def test_a_full_disk_does_not_stop_serving_or_healing(deploy, mounter):
    disk = mounter("2m")
    pair = deploy()
    pair.home = disk
    pair.env["PDCTL_HOME"] = str(disk)
    pair.up()
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
    assert len({pair.text("a b c", 1) for _ in range(100)}) == 1
    pair.process("decode-0").kill()
    pair.wait_for_restart("decode-0", 1)
    assert json.loads(pair.pdctl("status", "--json").stdout)["instances"][1]["restarts"] == 1
    with (disk / "filler").open("ab") as filler:
        filler.write(bytes(shutil.disk_usage(disk).free))
    assert pair.down().returncode == 0
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "stopped"
