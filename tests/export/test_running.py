"""The manifests' commands, with the real proxy and a mock engine. tests/real has the same with vLLM."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pdctl.engine.metrics import parse_metrics
from pdctl.engine.versions import SERVER_MODULE
from pdctl.export.stage import HOOKS
from tests.deployment import wait_for
from tests.export.cluster import Cluster, lacking
from tests.export.manifests import AWKWARD, LAYOUTS, export

KEY = {"Authorization": "Bearer open-sesame"}


@pytest.fixture
def site(tmp_path):
    """What the engine's image would have installed."""
    server = tmp_path / "site" / f"{SERVER_MODULE.replace('.', '/')}.py"
    server.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("mock_engine.py"), server)
    (tmp_path / "site/nixl.py").touch()
    return tmp_path / "site"


def shorten_the_waits(cluster):
    """An idle engine then stays for 0.3 s, and the proxy hears of the end at once."""
    for engine in cluster.containers("prefill") + cluster.containers("decode"):
        command = engine.spec["lifecycle"]["preStop"]["exec"]["command"]
        command[command.index("drain") + 2] = "0"
        hooks = engine.pod.volume("pdctl") / HOOKS
        hooks.write_text(hooks.read_text().replace("QUIET_SECONDS = 3.0", "QUIET_SECONDS = 0.3"))
    for proxy in cluster.containers("proxy"):
        proxy.spec["lifecycle"]["preStop"]["sleep"]["seconds"] = 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_deployment_serves_through_its_transfer_and_drains(layout, site, tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    settings = ("proxy.routing=always", "proxy.api_key_file=/etc/key", "kubernetes.dns_ttl=0")
    exported = export("two-socket", layout, *settings, f"engine.env.NOTE={AWKWARD}")
    with Cluster(
        exported.objects,
        tmp_path,
        engine_python=sys.executable,
        engine_env={"PYTHONPATH": str(site)},
        secrets={"PDCTL_API_KEY": "open-sesame"},
    ) as cluster:
        cluster.start(probe_period=0.5)
        shorten_the_waits(cluster)
        (decode,) = cluster.containers("decode")
        proven = parse_metrics(cluster.metrics(decode)).transfers
        assert proven >= 2  # the canary's, without which the proxy would not be ready
        url = f"{cluster.url()}/v1/completions"
        request = {"model": exported.flag(decode.spec["name"], "--served-model-name"), "prompt": "Hi"}
        assert cluster.fetch(url, {**request, "max_tokens": 1})[0] == 401
        assert cluster.fetch(f"http://{decode.pod.ip}:8100/health")[0] == {"pod": 0, "split": 200}[layout]

        with ThreadPoolExecutor() as pool:
            # It takes longer than an idle engine stays.
            answer = pool.submit(cluster.fetch, url, {**request, "max_tokens": 15}, KEY)
            wait_for(lambda: answer.done() or parse_metrics(cluster.metrics(decode)).transfers > proven)
            assert parse_metrics(cluster.metrics(decode)).transfers == proven + 1
            assert set(cluster.delete(cluster.pods)) == {0}
        status, text = answer.result()
        assert status == 200, text
        assert json.loads(text)["choices"][0]["text"] == AWKWARD
