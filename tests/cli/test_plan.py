import json
import re

import pytest

from tests.cli.in_process import run
from tests.plan.builders import model_folder
from tests.standin.environment import make_engine

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def plan(tmp_path):
    folder = model_folder(tmp_path)
    return lambda *args: run("plan", "-t", "two-socket", "--model", folder, *args)


def test_json_is_one_document_with_the_fixed_keys_and_no_secret(plan):
    done = plan("--json", "--set", "engine.env.HF_TOKEN=hush")
    document = json.loads(done.stdout)
    keys = {"name", "role", "cpus", "memory_nodes", "devices", "port", "argv", "env"}
    assert all(keys <= set(instance) for instance in document["instances"])
    assert (document["transfer"]["connector"], document["mounts"][0]["path"]) == ("tmpfs", "/dev/shm")
    assert "hush" not in done.stdout + done.stderr


def test_the_drawing_and_the_script_need_no_engine(plan):
    drawn = plan().stdout
    assert "prefill-0" in drawn
    assert max(map(len, drawn.splitlines())) <= 80
    assert "--kv-transfer-config" in plan("--shell").stdout


def test_an_impossible_topology_exits_with_2_and_a_fix(plan):
    done = plan("--set", "decode.tensor_parallel=3")
    assert (done.returncode, done.stdout) == (2, "")
    assert "4 attention heads" in done.stderr
    assert "fix: " in done.stderr


def test_the_script_limits_the_proxy_as_up_does(plan):
    result = plan("--set", "decode.args.max-num-seqs=8", "--shell")
    assert re.search(r"--max-active[ =]8\b", result.stdout), result.stderr


@pytest.mark.slow
def test_a_plan_says_why_it_could_not_measure(plan, tmp_path):
    python = make_engine(tmp_path / "engine")
    assert "PDCTL_MEASURE is 0" in json.loads(plan("--json", "--python", python).stdout)["forecast"]["basis"]
    forecast = json.loads(plan("--json", "--python", python, "--measure").stdout)["forecast"]
    assert "could not be timed (ModuleNotFoundError" in forecast["basis"]
    assert forecast["token_gap_seconds"] > 0 and not forecast["is_measured"]
    assert plan("--measure", "--sysroot", tmp_path).returncode == 2
