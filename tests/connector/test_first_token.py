"""Prefill's token starts decode's answer, on vLLM's scheduler and cache tensors, with no model."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("scheduler")]


def test_on_vllms_scheduler(engine_python, tmp_path):
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1"}
    argv = [engine_python, "-m", "tests.connector.first_token_checks", tmp_path]
    run = subprocess.run(argv, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
