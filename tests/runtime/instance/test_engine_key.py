"""Other users of the host can't call the engines that `up` starts."""

import stat
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from pdctl.bench.loadgen.connect import server_of
from pdctl.engine.versions import OLD_SERVER_MODULE
from pdctl.errors import BadInputError
from pdctl.runtime.client import find_status
from pdctl.runtime.instance.engine_key import check_key_is_kept, with_key
from tests.plan import builders

CLOSED = ("/v1/completions", "/v1/load_lora_adapter", "/invocations", "/pooling", "/score", "/tokenize")


def status_of(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(
        url, json={"prompt": "a", "max_tokens": 1}, headers=headers, trust_env=False
    ).status_code


@pytest.mark.slow
def test_engines_take_a_private_key_that_lasts_and_shows_nowhere(deploy, monkeypatch):
    pair = deploy()
    pair.env["PDCTL_API_KEY"] = pair.http.headers["x-api-key"] = "a-client-key-0123456789"
    key = pair.up().key_file.read_text().strip()
    assert stat.S_IMODE(pair.key_file.stat().st_mode) == 0o600
    pair.process("decode-0").kill()
    pair.wait_for_restart("decode-0", 1)
    pair.change({"prefill": {"args": {"max-num-seqs": 7}}})
    assert pair.pdctl("reload", pair.name).returncode == 0

    for url in map(pair.engine_url, ("prefill-0", "decode-0")):
        assert {
            status_of(url + path, sent) for path in CLOSED for sent in (None, pair.env["PDCTL_API_KEY"])
        } == {401}
        assert {httpx.get(url + path, trust_env=False).status_code for path in ("/health", "/metrics")} == {
            200
        }
        assert status_of(url + "/v1/completions", key) == 200
    assert pair.text("a b c") == pair.text("a b c", on="decode-0")
    assert status_of(pair.url + "/v1/completions", key) == 401

    monkeypatch.setenv("PDCTL_HOME", str(pair.home))
    engine = server_of(find_status(pair.name), {"X-Api-Key": pair.env["PDCTL_API_KEY"]}).one_engine()
    assert engine.headers == {"Authorization": f"Bearer {key}"}

    shown = [pair.up_output, str(pair.processes()), pair.pdctl("status", "--json").stdout]
    shown += [
        path.read_text(errors="replace")
        for path in pair.key_file.parent.rglob("*")
        if path.is_file() and path != pair.key_file
    ]
    assert not [text for text in shown if key in text]
    pair.down()
    assert not pair.key_file.exists()


@pytest.mark.slow
def test_the_topologys_key_is_used_in_its_place(deploy):
    pair = deploy({"engine": {"env": {"VLLM_API_KEY": "our-own"}}}).up()
    url = pair.engine_url("decode-0") + "/tokenize"
    assert (status_of(url), status_of(url, "our-own")) == (401, 200)
    assert pair.text("a b c") == pair.text("a b c", on="decode-0")


def test_a_release_that_would_store_vllms_variable_does_not_get_it(home, monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "secret")
    instance = builders.plan(builders.machine()).instances[0]
    settings = instance.settings.with_env({"VLLM_API_KEY": "secret"})
    started = with_key(replace(instance, launcher=("python", "-m", OLD_SERVER_MODULE), settings=settings))
    assert [name for name, value in started.env.items() if value == "secret"] == ["PDCTL_ENGINE_KEY"]
    assert Path(started.env["PYTHONPATH"].split(":")[-1], "pdctl_connector/guard.py").exists()


def test_a_reload_cannot_change_the_key(monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "secret")
    same, other = (
        builders.plan(builders.machine(), engine={"env": {"VLLM_API_KEY": key}}) for key in ("secret", "new")
    )
    check_key_is_kept(*same.instances)
    with pytest.raises(BadInputError, match="can't change"):
        check_key_is_kept(*other.instances)
