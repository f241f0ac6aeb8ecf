"""Two hosts without Kubernetes, with the stand-in engine. tests/real has the same with vLLM."""

import pytest
import yaml

from tests.export.cluster import lacking
from tests.export.hosts import PROXY, TwoHosts, check_recipe
from tests.standin.environment import make_engine, make_model


@pytest.fixture
def chat(tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    engine = {
        "python": make_engine(tmp_path / "engine"),
        "args": {"dtype": "float32", "max-model-len": 2048},
        "env": {"STANDIN_FAULTS": str(tmp_path)},
    }
    topology = {"model": make_model(tmp_path / "model"), "platform": "cpu", "engine": engine}
    topology |= {role: {"kv_cache": "4MiB"} for role in ("prefill", "decode")}
    (tmp_path / "chat.yaml").write_text(yaml.safe_dump(topology))
    return tmp_path / "chat.yaml"


@pytest.mark.slow
def test_the_recipe_serves_through_a_proven_transfer(chat, tmp_path):
    with TwoHosts(chat, tmp_path, patience=300) as hosts:
        check_recipe(hosts, list(range(300)))


@pytest.mark.slow
def test_with_a_key_in_the_shell_only_the_proxy_can_use_the_engines(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "hush")
    with TwoHosts(chat, tmp_path, patience=300) as hosts:
        hosts.start()
        hosts.wait_for_health("ok")
        assert hosts.text(PROXY, list(range(300)), "salt")
        for role in ("prefill", "decode"):
            assert hosts.fetch(f"{hosts.url(role)}/v1/completions", {"prompt": "a"})[0] == 401
