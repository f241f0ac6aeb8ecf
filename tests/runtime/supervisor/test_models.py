"""Adapters that change under load, and models that generate nothing."""

import pytest

from tests.deployment import Traffic, wait_for
from tests.standin.environment import make_model

pytestmark = pytest.mark.slow

UNIFIED = {"prefill": None, "decode": None, "unified": {"kv_cache": "4MiB"}}


def test_reload_adds_and_removes_adapters_with_no_outage(deploy, tmp_path):
    for name in ("sql", "chat, v2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").touch()
    sql, chat = f"sql={tmp_path}/sql", {"name": "chat", "path": f"{tmp_path}/chat, v2"}
    pair = deploy({"engine": {"args": {"enable-lora": True, "max-loras": 8, "lora-modules": [sql]}}}).up()
    pids = [each["pid"] for each in pair.status()["instances"]]

    def reload(*modules):
        pair.change({"engine": {"args": {"lora-modules": list(modules)}}})
        result = pair.pdctl("reload")
        listed = [card["id"] for card in pair.http.get(f"{pair.url}/v1/models").json()["data"]]
        return result.returncode, listed[1:], result.stderr

    with Traffic(pair, ["one two three"], 20):
        assert reload(chat)[:2] == (0, ["chat"])
        assert pair.text("one two", model="chat")
        status, listed, error = reload(f"lost={tmp_path}/lost")
        assert (status, listed) == (1, ["chat"]) and "the adapter lost could not be loaded" in error
        for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/adapters"):
            body = {"lora_name": "sql", "lora_path": f"{tmp_path}/sql"}
            assert pair.http.post(pair.url + path, json=body).status_code == 404
        assert reload()[:2] == (0, [])
    assert [each["pid"] for each in pair.status()["instances"]] == pids
    assert pair.pdctl("restart", pair.status()["instances"][0]["name"]).returncode == 0
    # The other engine still has KV that the first `chat` made.
    pids = {each["pid"] for each in pair.status()["instances"]}
    assert reload(f"chat={tmp_path}/sql")[:2] == (0, ["chat"])
    assert pids.isdisjoint(each["pid"] for each in pair.status()["instances"])


def test_an_embedding_model_is_proven_watched_and_healed(deploy, faults, tmp_path):
    model = make_model(tmp_path / "bert", architectures=["BertModel"], model_type="bert")
    deployment = deploy({**UNIFIED, "unified": {}, "model": model, "supervisor": {"freeze_timeout": 3}})
    (faults / "unified.nan").touch()
    result = deployment.try_up()
    assert result.returncode == 1 and "not finite" in result.stderr
    (faults / "unified.nan").unlink()
    assert deployment.up().status()["transfer"]["connector"] == "none"

    def embed():
        return deployment.http.post(f"{deployment.url}/v1/embeddings", json={"model": model, "input": "a b"})

    assert f"curl {deployment.url}/v1/models" in deployment.up_output
    vector = embed().json()["data"][0]["embedding"]
    (faults / "unified.hang").touch()
    assert embed().status_code >= 500
    deployment.wait_for_restart("unified-0", 1)
    assert "frozen" in deployment.instance("unified-0")["last_error"]
    wait_for(lambda: embed().status_code == 200)
    assert embed().json()["data"][0]["embedding"] == vector
