import pytest

from pdctl.bench.loadgen.connect import connect, make_headers, split_url
from pdctl.errors import BadInputError, PdctlError
from tests.bench.scripted import MODEL, scripted


def test_connecting_explains_refusals():
    with scripted(key="k") as script:
        with pytest.raises(PdctlError, match="HTTP 401"):
            connect(script.url)
        with pytest.raises(PdctlError, match="no such model") as caught:
            connect(script.url, "other", make_headers("k"))
        assert MODEL in caught.value.fix
        assert connect(script.url + "/v1/", headers=make_headers("k")).max_model_len == 4096
    with pytest.raises(PdctlError, match="no answer"):
        connect(script.url)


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
