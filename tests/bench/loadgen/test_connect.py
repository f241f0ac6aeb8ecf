import pytest

from pdctl.bench.loadgen.connect import connect, make_headers, split_url
from pdctl.errors import BadInputError, PdctlError
from tests.proxy.mock_engine import MODEL, timed_engine


def test_connecting_explains_refusals():
    with timed_engine(api_key="k") as engine:
        with pytest.raises(PdctlError, match="HTTP 401"):
            connect(engine.url)
        with pytest.raises(PdctlError, match="no such model") as caught:
            connect(engine.url, "other", make_headers("k"))
        assert MODEL in caught.value.fix
        assert connect(engine.url + "/v1/", headers=make_headers("k")).max_model_len == 4096
    with pytest.raises(PdctlError, match="no answer"):
        connect(engine.url)


def test_urls_and_headers():
    assert split_url("localhost:81/a/v1/chat/completions") == (
        "http://localhost:81/a",
        "/v1/chat/completions",
    )
    for url in (
        "ftp://localhost",
        "http://",
        "http://u:p@localhost",
        "http://localhost:99999",
        "http://[::1",
    ):
        with pytest.raises(BadInputError):
            split_url(url)
    with pytest.raises(BadInputError):
        make_headers(None, ["A=b\r\nC: d"])
