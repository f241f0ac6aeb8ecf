import asyncio

import pytest

from pdctl.errors import BadInputError
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.prover import proving
from pdctl.proxy.settings import Settings, read_api_key
from pdctl.topology.load import load_topology
from pdctl.topology.schema import ProxySpec
from tests.proxy.rig import rig, until


def test_the_proxy_takes_a_topologys_keys_with_the_same_defaults():
    assert Settings().max_queue == 4096
    assert Settings.from_document(ProxySpec().model_dump()) == Settings()
    assert Settings.from_document({"max_queue": 0, "connector": "custom", "novel": 1}).max_queue == 0


async def test_the_canary_is_told_how_long_a_lease_lasts(monkeypatch):
    told = []

    async def prove_pair(prefill, decode, facts, *more):
        told.append(facts.lease_seconds)
        await asyncio.Event().wait()

    monkeypatch.setattr(canary, "prove_pair", prove_pair)
    async with rig(alone=True, prove=True, lease_seconds=120) as proxy, proving(proxy.context, is_split=True):
        await until(lambda: told)
    assert told == [120]


def test_the_defaults_are_safe():
    assert (Settings().host, Settings().max_body) == ("127.0.0.1", 32 * 2**20)


def test_the_key_file_wins_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PDCTL_API_KEY", raising=False)
    assert read_api_key(None) is None
    monkeypatch.setenv("PDCTL_API_KEY", "from-env")
    (tmp_path / "key").write_text("from-file\r\n", encoding="utf-16")
    assert (read_api_key(None), read_api_key(tmp_path / "key")) == ("from-env", "from-file")


@pytest.mark.parametrize(
    "text", [None, "", "\n", "two words\nlines", "a\n\tname", "a\tx\na\ty", "a\tx\x1b[2J", "clé", "x" * 5000]
)
def test_a_bad_key_file_is_refused_rather_than_leaving_the_door_open(tmp_path, text):
    if text is not None:
        (tmp_path / "key").write_text(text)
    with pytest.raises(BadInputError):
        read_api_key(tmp_path / "key")


def test_a_topology_takes_origins_and_finds_tls_files_beside_itself(tmp_path):
    def proxy(text, *overrides):
        (tmp_path / "t.yaml").write_text(f"model: org/model\nproxy: {{{text}}}")
        return load_topology(tmp_path / "t.yaml", None, overrides).proxy

    both = ("https://a.example", "http://b:81")
    assert proxy("allowed_origins: [https://A.example/, 'http://b:81']").allowed_origins == both
    assert proxy("", f"proxy.allowed_origins={','.join(both)}").allowed_origins == both
    assert proxy("allowed_origins: []").allowed_origins is None
    secure = proxy("tls_cert_file: tls.crt")
    assert (secure.tls_cert_file, secure.scheme) == (str(tmp_path / "tls.crt"), "https")
    for text, complaint in (
        ("allowed_origins: a.example", "not an origin"),
        ("tls_key_file: k", "certificate"),
    ):
        with pytest.raises(BadInputError, match=complaint):
            proxy(text)
