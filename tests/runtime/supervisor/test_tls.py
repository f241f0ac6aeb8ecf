import ssl

import httpx
import pytest

from tests.deployment import Traffic, wait_for
from tests.proxy.process import make_certificate

pytestmark = pytest.mark.slow


def test_reload_rotates_a_key_and_the_certificate_under_load(deploy, tmp_path):
    (certificate, key), renewed = make_certificate(tmp_path), make_certificate(tmp_path, "renewed")
    (keys := tmp_path / "keys").write_text("sk-steady\talice\nsk-old\tbob\n")
    files = {"api_key_file": keys.name, "tls_cert_file": certificate.name, "tls_key_file": key.name}
    pair = deploy({"proxy": files}).up()
    only_renewed = ssl.create_default_context(cafile=renewed[0])
    pair.http = httpx.Client(
        verify=ssl.create_default_context(cadata=certificate.read_text() + renewed[0].read_text()),
        headers={"authorization": "Bearer sk-steady"},
        trust_env=False,
        timeout=600,
    )

    def status_with(api_key):
        with httpx.Client(
            headers={"x-api-key": api_key}, verify=only_renewed, trust_env=False, timeout=600
        ) as client:
            return client.post(
                f"{pair.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}
            ).status_code

    assert pair.url.startswith("https://")
    with Traffic(pair, ["a b c", "d e f"], 40):
        keys.write_text("sk-steady\talice\nsk-new\tbob\n")
        renewed[0].replace(certificate)
        refused = pair.pdctl("reload")
        assert refused.returncode == 2 and "does not belong" in refused.stderr
        renewed[1].replace(key)
        result = pair.pdctl("reload")
        assert result.returncode == 0 and "certificate has changed" in result.stdout + result.stderr
        assert (status_with("sk-new"), status_with("sk-old")) == (200, 401)
    wait_for(lambda: "client=bob" in pair.pdctl("logs", pair.name).stdout)
    assert "steady" not in str(pair.record()) + pair.pdctl("logs", pair.name).stdout
