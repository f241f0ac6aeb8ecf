import subprocess

import pytest

from tests.deployment import Deployment, merged
from tests.standin.environment import make_engine, make_model


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """The stand-in's Python, and a model for it."""
    folder = tmp_path_factory.mktemp("standin")
    return make_engine(folder / "engine"), make_model(folder / "model")


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return tmp_path / "faults"


@pytest.fixture
def deploy(standin, faults, tmp_path):
    """Makes deployments of the stand-in, and checks that each leaves nothing behind."""
    python, model = standin
    base = {
        "model": model,
        "fallback": "split",
        "engine": {"env": {"STANDIN_FAULTS": str(faults)}},
        "prefill": {"kv_cache": "4MiB"},
        "decode": {"kv_cache": "4MiB"},
        "proxy": {"routing": "always"},
    }
    made = []

    def make(topology=None):
        made.append(Deployment(tmp_path, python, merged(base, topology or {})))
        return made[-1]

    yield make
    for deployment in made:
        deployment.down()
    for deployment in made:
        assert deployment.leftovers() == []


@pytest.fixture
def mounter(tmp_path):
    """Mounts a tmpfs of a given size. Skips where this user may not."""
    points = []

    def mount(size):
        points.append(tmp_path / f"tmpfs-{len(points)}")
        points[-1].mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "test", points[-1]]).returncode:
            pytest.skip("mounting needs root")
        return points[-1]

    mount("4k")
    yield mount
    for point in points:
        subprocess.run(["umount", "--lazy", point], check=True)
