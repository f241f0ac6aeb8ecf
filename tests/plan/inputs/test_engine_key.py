import json
import os
import subprocess

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.render.documents import as_json, as_shell
from tests.export.cluster import resolve
from tests.export.manifests import LAYOUTS, export
from tests.plan.builders import engine, machine, plan

HOST = machine(has_numactl=False, has_taskset=False)
GUARD = "--middleware pdctl_connector.guard.RequireKey"


@pytest.mark.parametrize(
    "given",
    [
        {"engine": {"args": {"api-key": "hush"}}},
        {"engine": {"env": {"VLLM_API_KEY": "hush"}}},
        {"prefill": {"args": {"api-k": ["hush"]}}, "decode": {"env": {"VLLM_API_KEY": "hush"}}},
    ],
)
def test_the_key_goes_by_the_environment_and_is_never_shown(given):
    made = plan(HOST, **given)
    assert [each.env["VLLM_API_KEY"] for each in made.instances] == ["hush"] * 2
    shown = [each.argv for each in made.instances], json.dumps(as_json(made)), as_shell(made, "python"), made
    assert "hush" not in str(shown)


@pytest.mark.parametrize(
    "given",
    [
        {"prefill": {"args": {"api-key": "hush"}}},
        {"engine": {"env": {"VLLM_API_KEY": "hush"}}, "decode": {"args": {"api-key": "hush2"}}},
        {"engine": {"args": {"api-key": ["hush", "hush2"]}}},
        {"engine": {"args": {"api-key": "hush now"}}},
    ],
)
def test_keys_that_the_proxy_could_not_send_are_refused(given):
    with pytest.raises(BadInputError, match="key") as error:
        plan(HOST, **given)
    assert "hush" not in f"{error.value.message} {error.value.fix}"


def test_a_script_gives_the_key_to_its_engine_and_its_proxy_or_starts_neither(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] || echo "$VLLM_API_KEY $PDCTL_ENGINE_KEY $*"')
    python.chmod(0o700)
    made = plan(HOST, using=engine(python=str(python)), unified={"args": {"api-key": "hush"}})
    command = ["sh", "-c", as_shell(made, str(python))]

    def run(**env):
        return subprocess.run(command, env={"PATH": os.defpath, **env}, capture_output=True, text=True)

    proxy, server = sorted(run(VLLM_API_KEY="hush").stdout.splitlines())
    assert proxy.startswith("hush hush -m pdctl proxy") and server.startswith("hush hush") and GUARD in server
    assert made.instances[0].env["PYTHONPATH"] == "/connector"
    assert run().returncode and not run().stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pods_take_the_key_from_the_secret(layout):
    exported = export("one-socket", layout, "engine.args.api-key=hush")
    assert "hush" not in exported.text and "--from-file=VLLM_API_KEY" in exported.warnings
    for name, container in exported.containers.items():
        argv, env = resolve(container, secrets={"VLLM_API_KEY": "stored"})
        assert env["VLLM_API_KEY"] == env["PDCTL_ENGINE_KEY"] == "stored"
        assert name == "proxy" or GUARD in " ".join(argv)
