"""The whole protocol for each kind of layer, on vLLM's scheduler and cache tensors, with no model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.connector.rig_cases import CASES

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("scheduler")]


@pytest.fixture(scope="module")
def results(engine_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1"}
    argv = [engine_python, "-m", "tests.connector.rig_checks", folder]
    run = subprocess.run(argv, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("check", "model", "is_staged"), CASES)
def test_protocol(results, check, model, is_staged):
    result = results[f"{check} {model} {is_staged}"]
    assert result == "passed", result
