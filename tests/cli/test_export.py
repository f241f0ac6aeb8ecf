import os
import sys

import pytest
import yaml

from tests.cli.in_process import run

IMAGE = "kubernetes.pdctl_image=registry.example.com/pdctl:1"


@pytest.fixture(autouse=True)
def offline(home, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


@pytest.mark.slow
def test_manifests_are_alone_on_stdout_and_the_same_from_any_machine(pdctl, home):
    args = ("export", "kubernetes", "-t", "two-socket", "--set", IMAGE)
    done = run(*args)
    assert done.returncode == 0, done.stderr
    assert [item["kind"] for item in yaml.safe_load_all(done.stdout)] == [
        "NetworkPolicy",
        "Service",
        "Deployment",
    ]
    assert "prefill.socket" in done.stderr and "assumed: the config of" in done.stderr
    assert str(home) not in done.stdout

    one_cpu = {min(os.sched_getaffinity(0))}
    elsewhere = {**os.environ, "PDCTL_PYTHON": "/absent", "HF_TOKEN": "hidden", "PYTHONHASHSEED": "7"}
    assert (
        pdctl(*args, env=elsewhere, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu)).stdout == done.stdout
    )


def test_no_image_is_made_up():
    done = run("export", "kubernetes", "-t", "two-socket")
    assert (done.returncode, done.stdout) == (2, "")
    assert "docker build" in done.stderr and "kubernetes.pdctl_image" in done.stderr


@pytest.mark.slow
def test_a_unit_has_absolute_paths_and_a_command_that_exists(tmp_path, monkeypatch):
    (tmp_path / "shop.yaml").write_text("model: a/b\n")
    (tmp_path / "tuned").mkdir()
    monkeypatch.setenv("PDCTL_PYTHON", sys.executable)
    monkeypatch.chdir(tmp_path)
    done = run("export", "systemd", "-t", "shop.yaml", "--model", "./tuned", "--run-as", "llm")
    assert done.returncode == 0, done.stderr
    found = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    options = f"--topology {tmp_path}/shop.yaml --model {tmp_path}/tuned --python {sys.executable}"
    assert found["ExecStart"].endswith(f" up {options}")
    assert found["User"] == "llm" and "Environment" not in found
    assert "systemctl enable --now pdctl-shop.service" in done.stderr
    for key in ("ExecStart", "ExecReload"):
        program, arguments = found[key].split(" -m pdctl ")
        assert (program, run(*arguments.split(), "--help").returncode) == (sys.executable, 0)


def test_a_unit_has_one_owner():
    done = run("export", "systemd", "-t", "two-socket", "--user", "--run-as", "llm")
    assert (done.returncode, done.stdout) == (2, "")
