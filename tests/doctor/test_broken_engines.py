"""Break a private copy of the real engine, see doctor confirm the fault, and see `--fix` mend it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import installed_dir
from pdctl.topology.load import load_topology
from tests.cli.in_process import run
from tests.engine.stand_ins import write_files

pytestmark = [pytest.mark.engine, pytest.mark.long]

# Not doctor's own probe: vLLM's way of finding its platform and loading its kernels.
WORKS = """
import torch
from vllm.platforms import current_platform
assert current_platform.is_cpu()
current_platform.import_kernels()
torch.ops._C.init_cpu_memory_env
"""


def link(source, target):
    try:
        os.link(source, target)
    except OSError:  # another filesystem
        shutil.copy2(source, target)


@pytest.fixture
def python(engine_python, home):
    """The Python of this home's installed engine. Its files are hard links: never write to one."""
    ignore = shutil.ignore_patterns("torchvision-*", "torchvision.libs", "pdctl-install.json")
    original = Path(engine_python).parent.parent
    shutil.copytree(original, installed_dir(), symlinks=True, copy_function=link, ignore=ignore)
    # The same everywhere, whether or not the install could reach a CPU build of torchvision.
    shutil.rmtree(site() / "torchvision", ignore_errors=True)
    receipt = json.loads((original / "pdctl-install.json").read_text())
    receipt["packages"].pop("torchvision", None)
    (installed_dir() / "pdctl-install.json").write_text(json.dumps(receipt))
    yield str(installed_dir() / "bin/python")
    shutil.rmtree(home)


def site():
    return next(installed_dir().glob("lib/python*/site-packages"))


def install_over(requirement, folder):
    """As pip would, but by renaming, since an installer may write through a link."""
    command = [find_uv_bin(), "pip", "install", "--python", installed_dir(), "--no-deps", "--target", folder]
    subprocess.run([*command, requirement], check=True)
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        target = site() / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def runs(python, code, **variables):
    folders = os.pathsep.join(inspect_engine(python).library_dirs)
    env = {**os.environ, **({"LD_LIBRARY_PATH": folders} if folders else {}), **variables}
    return subprocess.run([python, "-c", code], env=env).returncode == 0


def mend(rule_id, *options):
    """Returns what it printed."""
    done = run("doctor", "--fix", "--yes", *options)
    print(done.stdout, done.stderr)
    (error,) = [block for block in done.stdout.split("\n\n") if block.startswith("error:")]
    assert f"[{rule_id}]" in error and "Confirmed: " in error
    assert done.returncode == 0 and "loads its native ops" in done.stdout
    return done.stderr


def test_the_intact_engine_needs_no_fix(python):
    done = run("doctor", "--fix", "--yes")
    assert (done.returncode, "In the engine" in done.stderr) == (0, False)


def test_a_missing_cpu_extension(python):
    for file in site().glob("vllm/_C*.so"):
        file.unlink()
    mend("extension-absent")
    assert runs(python, WORKS)


def test_pypis_cuda_vllm_over_a_cpu_torch(python, tmp_path):
    engine = inspect_engine(python)
    for own in site().glob("vllm-*.dist-info"):  # the official CPU wheel has PyPI's name, and so is replaced
        shutil.rmtree(own)
    install_over(f"vllm=={engine.version}", tmp_path / "wheel")
    mend("cuda-vllm-wrong-torch")
    assert runs(python, WORKS)
    assert inspect_engine(python).packages == engine.packages


def test_pypis_torchvision(python, tmp_path):
    install_over("torchvision==0.28.0", tmp_path / "wheel")
    assert "+ " not in mend("torchvision-mismatch")  # nothing else of the engine is taken for damaged
    assert runs(python, "import transformers.processing_utils")


def test_ucx_tls_asks_for_ze_ipc(engine_python, home, tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    agent = "import nixl; assert nixl.nixl_agent('test').backends"
    assert not runs(engine_python, agent, UCX_TLS="ze_ipc")
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048, "num_hidden_layers": 2}
    config |= {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 1000}
    text = "model: .\ntransfer:\n  connector: nixl\nengine:\n  env:\n    UCX_TLS: ze_ipc\n"
    write_files(tmp_path, {"config.json": json.dumps(config), "model.safetensors": "", "t.yaml": text})
    options = ("--topology", tmp_path / "t.yaml", "--python", engine_python)
    assert "-    UCX_TLS: ze_ipc" in mend("topology-impossible", *options)
    assert load_topology(str(tmp_path / "t.yaml")).transfer.ucx_tls == "auto"
    plan = json.loads(run("plan", "--json", *options).stdout)
    assert runs(engine_python, agent, UCX_TLS=plan["transfer"]["ucx_tls"])


def test_ze_ipc_in_the_shell_is_for_the_user_to_mend(engine_python, home, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "ze_ipc")
    done = run("doctor", "--python", engine_python, "--quick", "--json")
    finding = json.loads(done.stdout)["findings"][0]
    assert (finding["id"], finding["status"]) == ("ze-ipc-unavailable", "confirmed")
    assert finding["commands"] == ["export UCX_TLS=sm,self,tcp"]
