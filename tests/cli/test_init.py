import json

import pytest

from tests.plan.builders import model_folder

pytestmark = pytest.mark.slow


def test_init_writes_a_file_that_plans_and_never_replaces_one(pdctl, tmp_path):
    folder, written = model_folder(tmp_path), tmp_path / "topology.yaml"
    assert "pdctl up -t topology.yaml" in pdctl("init", folder, cwd=tmp_path).stdout
    assert json.loads(pdctl("plan", "-t", written, "--json").stdout)["model"] == str(folder)
    written.write_text("mine")
    refused = pdctl("init", folder, cwd=tmp_path)
    assert (refused.returncode, written.read_text()) == (2, "mine")
    assert "--force" in refused.stderr


def test_the_platform_can_be_named(pdctl, tmp_path):
    folder = model_folder(tmp_path)
    assert "platform: cpu" in pdctl("init", folder, "--platform", "CPU", "-o", "-").stdout
    refused = pdctl("init", folder, "--platform", "cdua", "-o", "-")
    assert (refused.returncode, "cuda" in refused.stderr) == (2, True)


def test_an_output_in_a_missing_folder_is_bad_input(pdctl, tmp_path):
    refused = pdctl("init", model_folder(tmp_path), "-o", tmp_path / "absent/t.yaml")
    assert (refused.returncode, "can't write" in refused.stderr) == (2, True)
