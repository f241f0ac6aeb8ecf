"""Break a private copy of the real engine, see doctor name the fault, run its fix, and see it work again."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

from pdctl.engine.inspection import inspect_engine
from tests.cli.in_process import run

pytestmark = pytest.mark.engine

# Not doctor's own probe: vLLM's way of finding its platform and loading its kernels.
WORKS = """
import torch
from vllm.platforms import current_platform
assert current_platform.is_cpu()
current_platform.import_kernels()
torch.ops._C.init_cpu_memory_env
"""


def private_copy(python, folder, written):
    """Links to every package but the `written` ones: an installer may write through a link."""
    original = Path(python).parent.parent
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to(Path(python).resolve())
    shutil.copy(original / "pyvenv.cfg", folder)
    site = next(original.glob("lib/python*/site-packages"))
    own = folder / site.relative_to(original)
    own.mkdir(parents=True)
    for entry in (original / "lib").iterdir():
        if not (folder / "lib" / entry.name).exists():
            (folder / "lib" / entry.name).symlink_to(entry)
    for entry in site.iterdir():
        if entry.name.startswith(written):
            shutil.copytree(entry, own / entry.name)
        elif not entry.name.startswith("torchvision"):
            (own / entry.name).symlink_to(entry)
    return str(folder / "bin/python")


@pytest.fixture
def copy_engine(engine_python, tmp_path, home):
    yield lambda *own: private_copy(engine_python, tmp_path / "engine", own)
    shutil.rmtree(tmp_path / "engine")


def install(python, requirement):
    command = [find_uv_bin(), "pip", "install", "--python", python, "--no-deps", requirement]
    subprocess.run(command, check=True)


def errors(python, *options):
    done = run("doctor", "--python", python, "--json", *options)
    assert done.stdout, done.stderr
    found = [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
    assert done.returncode == bool(found)
    return found


def runs(python, code, first=":"):
    """Whether the code succeeds, in a shell that has run `first`."""
    folders = os.pathsep.join(inspect_engine(python).library_dirs)
    env = {**os.environ, **({"LD_LIBRARY_PATH": folders} if folders else {})}
    return subprocess.run(["bash", "-ec", f'{first}\n"$0" -c "$1"', python, code], env=env).returncode == 0


def mend(python, rule_id, code=WORKS):
    assert not runs(python, code)
    (finding,) = errors(python)
    assert finding["id"] == rule_id
    assert [each["id"] for each in errors(python, "--quick")] == [rule_id]
    assert runs(python, code, "\n".join(finding["commands"]))
    assert errors(python, "--quick") == []


@pytest.mark.long
def test_a_missing_cpu_extension(copy_engine):
    python = copy_engine("vllm")
    for file in Path(python).parent.parent.glob("lib/*/site-packages/vllm/_C*.so"):
        file.unlink()
    (finding,) = errors(python)
    assert finding["id"] == "extension-absent"
    assert [each["id"] for each in errors(python, "--quick")] == ["extension-absent"]
    subprocess.run(["bash", "-ec", "\n".join(finding["commands"])], check=True)
    # The deep probes load the extension and run an op, so they also show that a sound engine passes.
    assert "loads its native ops" in run("doctor", "--python", python).stdout


@pytest.mark.long
def test_the_intact_engine_has_no_error(engine_python, home):
    assert errors(engine_python) == []


@pytest.mark.long
def test_pypis_cuda_vllm_over_a_cpu_torch(copy_engine):
    python = copy_engine("vllm")
    install(python, f"vllm=={inspect_engine(python).version}")
    mend(python, "cuda-vllm-wrong-torch")


@pytest.mark.long
def test_pypis_torchvision(copy_engine):
    python = copy_engine()
    install(python, "torchvision==0.28.0")
    mend(python, "torchvision-mismatch", "import transformers.processing_utils")


@pytest.mark.long
def test_ucx_tls_asks_for_ze_ipc(engine_python, home, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "ze_ipc")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    agent = "import nixl; assert nixl.nixl_agent('test').backends"
    assert not runs(engine_python, agent)
    (finding,) = errors(engine_python, "--quick")
    assert finding["id"] == "ze-ipc-unavailable"
    assert runs(engine_python, agent, "\n".join(finding["commands"]))
