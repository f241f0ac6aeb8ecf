"""The whole protocol for each kind of layer, on vLLM's scheduler and cache tensors, with no model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from pdctl.engine.inspection import inspect_engine
from pdctl.engine.versions import Feature, supports
from tests.connector.rig_cases import CASES

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("scheduler")]


def run_in_engine(python, module, folder, **env):
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1", **env}
    argv = [python, "-m", f"tests.connector.{module}", folder]
    run = subprocess.run(argv, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.fixture(scope="module")
def results(engine_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    run_in_engine(engine_python, "rig_checks", folder)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("check", "model", "is_staged"), CASES)
def test_protocol(results, check, model, is_staged):
    result = results[f"{check} {model} {is_staged}"]
    assert result == "passed", result


def test_prefills_token_starts_decodes_answer(engine_python, tmp_path):
    run_in_engine(engine_python, "first_token_checks", tmp_path)


def test_speculation_keeps_every_way_to_sample(engine_python, tmp_path):
    if not supports(inspect_engine(engine_python).version, Feature.MODEL_RUNNER_CHOICE):
        pytest.skip("this vLLM has no V1 runner")
    run_in_engine(
        engine_python, "runner_checks", tmp_path, VLLM_USE_V2_MODEL_RUNNER="0", TORCH_COMPILE_DISABLE="1"
    )
