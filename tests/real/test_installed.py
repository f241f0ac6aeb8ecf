"""pdctl as a user gets it: installed outside the checkout, and run from a folder with spaces."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from uv import find_uv_bin

from tests.real.pairs import MODEL

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The git URL has only what is committed."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([find_uv_bin(), "build", "-q", "--wheel", "--out-dir", folder, ROOT], check=True)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def pdctl_home(tmp_path_factory):
    """Shared, so that the engine is installed once and found again by the others."""
    return tmp_path_factory.mktemp("users") / "my home"


def install(tool, source, folder):
    if tool == "pip":
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", source], check=True)
    else:
        places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
        argv = [find_uv_bin(), "tool", "install", "-q", "--python", sys.executable, source]
        subprocess.run(argv, env={**os.environ, **places}, check=True)
    return folder / "bin/pdctl"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_it_installs_an_engine_and_serves(stage, sources, pdctl_home, tmp_path, tool, source):
    stage.clear()
    command, folder = install(tool, sources[source], tmp_path / "my tools"), tmp_path / "my work"
    folder.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PDCTL_", "PYTHON"))}
    env["PDCTL_HOME"] = str(pdctl_home)

    def pdctl(*args):
        result = subprocess.run([command, *args], cwd=folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    pdctl("install", "--allow-community", "--source", "community")
    try:
        status = json.loads(pdctl("up", "--topology", "two-socket.yaml", "--model", MODEL, "-d", "--json"))
        assert status["transfer"]["verified"] and status["python"].startswith(str(pdctl_home))
        body = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 4}
        reply = httpx.post(f"{status['url']}/v1/completions", json=body, trust_env=False, timeout=300)
        assert reply.json()["choices"][0]["text"]
    finally:
        pdctl("down")
