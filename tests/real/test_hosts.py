"""The recipe for two hosts without Kubernetes, with the real engine in network namespaces. Needs root."""

import os
from contextlib import suppress

import pytest

from pdctl.engine.hub import download_model
from tests.export.cluster import lacking
from tests.export.hosts import TwoHosts, check_recipe

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3000)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPOLOGY = """
model: {model}
platform: cpu
engine:
  python: {python}
  args: {{dtype: float32, max-model-len: 2048}}
  env: {{HF_HUB_OFFLINE: 1}}
prefill: {{kv_cache: 256MiB}}
decode: {{kv_cache: 256MiB}}
"""
PROMPT = "".join(f"Box {number} holds {number * 7 % 23} pears. " for number in range(25)) + "Box 3 holds"


def test_the_recipe_serves_through_a_proven_transfer(engine_python, tmp_path):
    if reason := lacking():
        pytest.fail(f"this test {reason}")
    download_model(MODEL)
    (tmp_path / "chat.yaml").write_text(TOPOLOGY.format(model=MODEL, python=engine_python))
    with TwoHosts(tmp_path / "chat.yaml", tmp_path, patience=900) as hosts:
        check_recipe(hosts, PROMPT)
        print(hosts.log("proxy"), hosts.decode_metrics())
        assert "vllm:nixl_bytes_transferred" in hosts.fetch(f"{hosts.url('decode')}/metrics")[1]
        for role, cpu in hosts.cpus.items():
            for thread in (thread for process in hosts.processes(role) for thread in process.threads()):
                with suppress(ProcessLookupError):
                    assert os.sched_getaffinity(thread.id) == {cpu}
