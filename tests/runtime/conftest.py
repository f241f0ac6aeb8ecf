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
        "supervisor": {"spare": False},  # the stand-in has no slow imports, so they would only add processes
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
