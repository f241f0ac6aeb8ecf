import json
import subprocess
import sys

import pytest

from pdctl.plan.planner import make_plan
from pdctl.plan.render.documents import as_json, as_shell
from pdctl.plan.render.text import draw
from pdctl.topology.load import load_topology, shipped_configs
from pdctl.topology.schema import ProxySpec
from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, engine, machine, plan


def test_the_drawing_shows_who_gets_which_cores():
    host = machine(sockets=2, cores=12)
    lines = draw(plan(host, decode={"replicas": 2}, transfer={"connector": "nixl"}), host)
    assert lines[2:4] == ["socket 0 node 0   x PPPPPPPPPan", "socket 1 node 1   DDDDDn DDDDDn"]


def test_secrets_are_masked_in_every_form():
    host = machine()
    made = plan(host, engine={"env": {"HF_TOKEN": "hush-1"}, "args": {"hf-token": "hush-2"}})
    assert made.instances[0].env["HF_TOKEN"] == "hush-1"
    shell = as_shell(made, ProxySpec(), "python")
    assert "fill them in" in shell
    assert "hush" not in shell + json.dumps(as_json(made)) + "".join(draw(made, host))


def test_the_script_runs_exactly_the_planned_commands(tmp_path):
    recorder = tmp_path / "a recorder"
    recorder.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "os.write(1, json.dumps([sys.argv, os.getenv('NOTE')]).encode() + b'\\n')"
    )
    recorder.chmod(0o700)
    text = 'it\'s $(not) `run`; "here"'
    made = plan(
        machine(has_numactl=False, has_taskset=False),
        using=engine(python=str(recorder)),
        unified={"env": {"NOTE": text}, "args": {"chat-template": text}},
    )
    script = as_shell(made, ProxySpec(api_key_file="/key", fallback=False), str(recorder))
    output = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    proxy, instance = sorted(map(json.loads, output.splitlines()), key=lambda call: call[0][2])
    assert instance == [list(made.instances[0].argv), text]
    assert {"--api-key-file", "--no-fallback", "--unified", made.instances[0].url} <= set(proxy[0])


@pytest.mark.parametrize("path", shipped_configs(), ids=lambda path: path.stem)
def test_every_shipped_config_gives_a_plan(path):
    loaded = load_topology(str(path))
    if loaded.platform == "cpu":
        host, model = machine(cores=2, gib=16), SMOL
    else:
        host, model = machine(devices=cards(loaded.platform, 0, 0)), QWEN_8B
    made = make_plan(loaded, host, engine(), model, SITE)
    assert {instance.role for instance in made.instances} == set(loaded.roles)
