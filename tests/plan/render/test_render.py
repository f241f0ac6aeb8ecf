import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from pdctl.plan.planner import make_plan
from pdctl.plan.render.documents import as_json, as_shell
from pdctl.plan.render.text import draw
from pdctl.topology.load import load_topology, shipped_configs
from tests.connector.test_protocol import leave_dead_pool
from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, engine, machine, plan


def test_the_drawing_shows_who_gets_which_cores():
    host = machine(sockets=2, cores=12)
    lines = draw(plan(host, decode={"replicas": 2}, transfer={"connector": "nixl"}), host)
    assert lines[2:4] == ["socket 0 node 0   x PPPPPPPPPan", "socket 1 node 1   DDDDDn DDDDDn"]


def test_secrets_are_masked_in_every_form():
    host = machine()
    made = plan(host, engine={"env": {"HF_TOKEN": "hush-1"}, "args": {"hf-token": "hush-2"}})
    assert made.instances[0].env["HF_TOKEN"] == "hush-1"
    shell = as_shell(made, "python")
    assert "fill them in" in shell
    assert "hush" not in shell + json.dumps(as_json(made)) + "".join(draw(made, host))


@pytest.mark.parametrize("for_terminal", [False, True])
def test_the_script_runs_exactly_the_planned_commands(tmp_path, for_terminal):
    recorder = tmp_path / "a recorder"
    recorder.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "os.write(1, json.dumps([sys.argv, os.getenv('NOTE')]).encode() + b'\\n')"
    )
    recorder.chmod(0o700)
    text = 'it\'s $(not) `run`; "here"\tbos_token="<s>"\r\n\x1b[0m\x85\uff5c\n'
    made = plan(
        machine(has_numactl=False, has_taskset=False),
        using=engine(python=str(recorder)),
        unified={"env": {"NOTE": text}, "args": {"chat-template": text}},
        proxy={"api_key_file": "/key", "fallback": False},
    )
    script = as_shell(made, str(recorder), for_terminal=for_terminal)
    assert ("\x1b" in script) != for_terminal
    output = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    proxy, instance = sorted(map(json.loads, output.splitlines()), key=lambda call: call[0][2])
    instance[0].remove(made.fingerprint_alias)
    assert instance == [list(made.instances[0].argv), text]
    assert {"--api-key-file=/key", "--no-fallback", "--unified", made.instances[0].url} <= set(proxy[0])


def test_the_scripts_proxy_is_pinned_and_set_as_under_up():
    made = plan(machine(sockets=2, cores=12), decode={"args": {"max-num-seqs": 8}})
    words = shlex.split(as_shell(made, "python").partition("# proxy")[2].replace("\\\n", ""))
    assert words[:3] == ["taskset", "-c", "0"]
    assert {"--max-queue=4096", "--max-active=8", "--connector=tmpfs"} <= set(words)


@pytest.mark.slow
def test_the_script_frees_an_earlier_runs_pool(tmp_path):
    leave_dead_pool(tmp_path)
    assert list(tmp_path.glob("*.pool"))
    script = as_shell(plan(machine(), site=replace(SITE, kv_dir=str(tmp_path))), sys.executable)
    (line,) = (line for line in script.splitlines() if "free_dead_pools" in line)
    subprocess.run(["sh", "-c", line], check=True)
    assert not list(tmp_path.glob("*.pool"))


@pytest.mark.parametrize("path", shipped_configs(), ids=lambda path: path.stem)
def test_every_shipped_config_gives_a_plan(path):
    loaded = load_topology(str(path))
    if loaded.platform == "cpu":
        host, model = machine(cores=2, gib=16), SMOL
    else:
        host, model = machine(devices=cards(loaded.platform, 0, 0)), QWEN_8B
    made = make_plan(loaded, host, engine(), model, SITE)
    assert {instance.role for instance in made.instances} == set(loaded.roles)
