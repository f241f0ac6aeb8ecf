import json
import re

import pytest

from tests.cli.in_process import run
from tests.plan.builders import model_folder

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
