"""The exported CPU manifests' own commands and environments, with the real engine. Needs root."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from pdctl.engine.hub import download_model
from pdctl.engine.metrics import parse_metrics
from tests.deployment import wait_for
from tests.export.cluster import Cluster, lacking

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPOLOGY = f"""
model: {MODEL}
platform: cpu
engine:
  args: {{dtype: float32, max-model-len: 2048}}
  env: {{HF_HUB_OFFLINE: 1}}
prefill: {{kv_cache: 256MiB}}
decode: {{kv_cache: 256MiB}}
proxy: {{routing: always}}
supervisor: {{drain_timeout: 5min}}
kubernetes:
  pdctl_image: registry.example.com/pdctl:1
  model_cache: {{claim: models}}
  dns_ttl: 0
  prefill: {{cpus: 1}}
  decode: {{cpus: 1}}
"""
PROMPT = "".join(f"Box {number} holds {number * 7 % 23} pears. " for number in range(25)) + "Box 3 holds"
KV_BYTES_A_TOKEN = 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32


def complete(fetch, url, salt, tokens=12):
    request = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    status, text = fetch(f"{url}/v1/completions", {**request, "cache_salt": salt})
    assert status == 200, text
    return json.loads(text)


def cpus_of_threads(container):
    cpus = set()
    for thread in (thread for process in container.processes() for thread in process.threads()):
        with suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(thread.id)
    return cpus


@pytest.mark.parametrize(("layout", "connector"), [("pod", "tmpfs"), ("split", "nixl")])
def test_manifests_serve_through_a_proven_transfer(layout, connector, engine_python, pdctl, tmp_path):
    if reason := lacking():
        pytest.fail(f"this test {reason}")
    download_model(MODEL)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/hub").symlink_to(Path(HF_HUB_CACHE))
    (tmp_path / "real.yaml").write_text(TOPOLOGY)
    done = pdctl("export", "kubernetes", "-t", tmp_path / "real.yaml", "--set", f"kubernetes.layout={layout}")
    assert done.returncode == 0, done.stderr
    objects, volumes = list(yaml.safe_load_all(done.stdout)), {"model-cache": tmp_path / "cache"}

    with Cluster(objects, tmp_path, engine_python=engine_python, volumes=volumes) as cluster:
        cluster.start()
        (prefill,), (decode,) = cluster.containers("prefill"), cluster.containers("decode")
        assert (prefill.pod is decode.pod) == (layout == "pod")
        url = cluster.url()

        proven = parse_metrics(cluster.metrics(decode))
        assert proven.transfers >= 2  # the canary's, without which the proxy would not be ready
        assert "pdctl_failed_canaries_total 0" in cluster.fetch(f"{url}/metrics")[1]

        answer = complete(cluster.fetch, url, "through-the-proxy")
        wait_for(lambda: parse_metrics(cluster.metrics(decode)).transfers > proven.transfers, 60, "its count")
        text = cluster.metrics(decode)
        metrics = parse_metrics(text)
        assert f"vllm:{connector}_bytes_transferred" in text
        assert (
            metrics.transfer_bytes - proven.transfer_bytes
            >= (answer["usage"]["prompt_tokens"] - 1) * KV_BYTES_A_TOKEN
        )
        assert metrics.failed_loads == 0
        alone = complete(prefill.pod.sandbox.fetch, "http://127.0.0.1:8100", "alone")
        assert answer["choices"][0]["text"] == alone["choices"][0]["text"]
        print(f"{layout}: {answer['usage']['prompt_tokens']} tokens, {metrics}")

        for engine in (prefill, decode):
            assert cpus_of_threads(engine) == set(engine.cpus)
            assert engine.passes("livenessProbe")

        with ThreadPoolExecutor() as pool:
            # Long enough to outlast the least time that an engine stays.
            in_flight = pool.submit(complete, cluster.fetch, url, "draining", 200)
            wait_for(
                lambda: in_flight.done() or parse_metrics(cluster.metrics(decode)).running, 600, "decode"
            )
            statuses = cluster.delete([decode.pod])
        assert in_flight.result()["usage"]["completion_tokens"] == 200
        assert set(statuses) == {0}
        if layout == "split":
            assert cluster.delete([prefill.pod]) == [0]
