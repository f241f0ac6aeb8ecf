import json
import re

import pytest

from pdctl.topology.load import load_topology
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


@pytest.mark.parametrize("name", ["chat", "no", "3.10", 'é "x": #1'])
def test_what_a_team_sets_first_reaches_the_engines_and_the_proxy(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for folder in ("sql", "out"):
        (tmp_path / folder).mkdir()
    (tmp_path / "keys").write_text("sk-secret\talice\n")
    flags = ["--served-model-name", name, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags += ["--adapter", "sql=sql", "--adapter", "law=org/law", "--api-key-file", "keys"]
    result = run("init", model_folder(tmp_path), *flags, "-o", "out/t.yaml")
    assert result.returncode == 0, result.stderr
    topology = load_topology("out/t.yaml")
    assert topology.engine.args == {
        "served-model-name": name,
        "enable-auto-tool-choice": True,
        "tool-call-parser": "hermes",
        "reasoning-parser": "qwen3",
        "enable-lora": True,
        "lora-modules": [f"sql={tmp_path / 'sql'}", "law=org/law"],
    }
    assert topology.proxy.api_key_file == str(tmp_path / "keys")


@pytest.mark.parametrize("flags", [("--adapter", "sql"), ("--api-key-file", "absent")])
def test_a_bad_adapter_or_key_file_writes_nothing(tmp_path, flags):
    assert run("init", model_folder(tmp_path), *flags, "-o", tmp_path / "t.yaml").returncode == 2
    assert not (tmp_path / "t.yaml").exists()


def test_every_commented_setting_loads_once_it_is_uncommented(tmp_path):
    text = run("init", model_folder(tmp_path), "-o", "-").stdout
    (tmp_path / "t.yaml").write_text(re.sub(r"(?m)^( *)# ([a-z_-]+: )", r"\1\2", text))
    topology = load_topology(str(tmp_path / "t.yaml"))
    assert {"served-model-name", "tool-call-parser", "lora-modules"} <= topology.engine.args.keys()
    assert topology.proxy.api_key_file and topology.proxy.allowed_origins


def test_init_offers_speculation(tmp_path):
    folder = model_folder(tmp_path)
    assert "\n# speculation: true" in run("init", folder, "-o", "-").stdout
    assert "\nspeculation: true" in run("init", folder, "--speculation", "-o", "-").stdout
