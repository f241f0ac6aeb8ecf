import pytest

from pdctl.errors import BadInputError
from pdctl.proxy.settings import Settings, read_api_key
from pdctl.topology.schema import ProxySpec


def test_the_proxy_takes_a_topologys_keys_and_only_the_queue_has_another_default():
    assert Settings().max_queue == 4096
    assert Settings.from_document(ProxySpec().model_dump()) == Settings(max_queue=1024)
    assert Settings.from_document({"max_queue": 0, "connector": "custom", "novel": 1}).max_queue == 0


def test_the_defaults_are_safe():
    assert (Settings().host, Settings().max_body) == ("127.0.0.1", 32 * 2**20)


def test_the_key_file_wins_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PDCTL_API_KEY", raising=False)
    assert read_api_key(None) is None
    monkeypatch.setenv("PDCTL_API_KEY", "from-env")
    (tmp_path / "key").write_text("from-file\r\n", encoding="utf-16")
    assert (read_api_key(None), read_api_key(tmp_path / "key")) == ("from-env", "from-file")


@pytest.mark.parametrize("text", [None, "", "\n", "two\nlines", "x" * 5000])
def test_a_bad_key_file_is_refused_rather_than_leaving_the_door_open(tmp_path, text):
    if text is not None:
        (tmp_path / "key").write_text(text)
    with pytest.raises(BadInputError):
        read_api_key(tmp_path / "key")
