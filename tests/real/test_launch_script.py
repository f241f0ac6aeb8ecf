import json
from pathlib import Path

import pytest

from tests.real.pairs import LENGTHS, assert_split_answers_equal

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_a_cache_on_prefill_runs_beside_a_nested_nixl(lone_answers, stage, tmp_path):
    log = tmp_path / "prompts"
    cache = {
        "kv_connector": "WitnessConnector",
        "kv_connector_module_path": "witness_connector",
        "kv_connector_extra_config": {"log": str(log)},
    }
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}

    def flags(*connectors):
        config = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": connectors}}
        return {"kv-transfer-config": json.dumps(config), "tensor-parallel-size": 1, "host": "localhost"}

    pair = stage.fresh(
        {
            "engine": {"args": {"distributed-executor-backend": "mp", "kv-cache-memory-bytes": "512M"}},
            "prefill": {"args": flags(cache, nixl), "env": {"PYTHONPATH": str(Path(__file__).parent)}},
            "decode": {"args": flags(nixl)},
        }
    ).up()
    transfer = pair.status()["transfer"]
    assert (transfer["connector"], transfer["verified"]) == ("nixl", True)
    assert_split_answers_equal(pair, lone_answers, LENGTHS, at_once=True)
    assert set(LENGTHS[1:]) <= set(map(int, log.read_text().split()))
