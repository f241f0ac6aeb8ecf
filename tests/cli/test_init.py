import json

import pytest

from tests.cli.in_process import run
from tests.plan.builders import model_folder

pytestmark = pytest.mark.usefixtures("home")


def test_init_writes_a_file_that_plans_and_never_replaces_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, written = model_folder(tmp_path), tmp_path / "topology.yaml"
    assert "pdctl up -t topology.yaml" in run("init", folder).stdout
    assert json.loads(run("plan", "-t", written, "--json").stdout)["model"] == str(folder)
    written.write_text("mine")
    refused = run("init", folder)
    assert (refused.returncode, written.read_text()) == (2, "mine")
    assert "--force" in refused.stderr


def test_the_platform_can_be_named(tmp_path):
    folder = model_folder(tmp_path)
    assert "platform: cpu" in run("init", folder, "--platform", "CPU", "-o", "-").stdout
    refused = run("init", folder, "--platform", "cdua", "-o", "-")
    assert (refused.returncode, "cuda" in refused.stderr) == (2, True)


def test_an_output_in_a_missing_folder_is_bad_input(tmp_path):
    refused = run("init", model_folder(tmp_path), "-o", tmp_path / "absent/t.yaml")
    assert (refused.returncode, "can't write" in refused.stderr) == (2, True)
