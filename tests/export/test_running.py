"""The manifests' commands, with the real proxy and the stand-in engine. tests/real has the same with vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdctl.engine.metrics import parse_metrics
from pdctl.export.stage import HOOKS
from tests.deployment import wait_for
from tests.export.cluster import Cluster, lacking
from tests.export.manifests import AWKWARD, LAYOUTS, export
from tests.standin.environment import make_engine

KEY = {"Authorization": "Bearer open-sesame"}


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
def test_a_deployment_serves_through_its_transfer_and_drains(layout, tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    settings = ("proxy.routing=always", "proxy.api_key_file=/etc/key", "kubernetes.dns_ttl=0")
    sizes = ("engine.args.max-model-len=512", "prefill.kv_cache=64MiB", "decode.kv_cache=64MiB")
    exported = export("two-socket", layout, *settings, *sizes, f"engine.env.NOTE={AWKWARD}")
    with Cluster(
        exported.objects,
        tmp_path,
        engine_python=make_engine(tmp_path / "engine"),
        engine_env={"STANDIN_FAULTS": str(tmp_path), "STANDIN_TOKEN_SECONDS": "0.1"},
        secrets={"PDCTL_API_KEY": "open-sesame"},
    ) as cluster:
        cluster.start(probe_period=0.5)
        shorten_the_waits(cluster)
        (decode,) = cluster.containers("decode")
        assert decode.processes()[0].environ()["NOTE"] == AWKWARD
        proven = parse_metrics(cluster.metrics(decode)).transfers
        assert proven >= 2  # the canary's, without which the proxy would not be ready
        url = f"{cluster.url()}/v1/completions"
        request = {"model": exported.flag(decode.spec["name"], "--served-model-name"), "prompt": "Hi there"}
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
        assert json.loads(text)["choices"][0]["text"].count("w") == 15
