"""vLLM's V2 model runner, the only one from 0.34 on.

It needs Triton, and no index has Triton's CPU backend. So its small kernels run in Triton's interpreter,
which is slow but reads and writes the same memory.
"""

import subprocess
import sys

import pytest

from tests.deployment import merged
from tests.real.pairs import answers_alone, assert_blocks_are_free, assert_split_answers_equal
from tests.real.tiny import make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

LENGTHS = (2, 127, 128, 129, 300, 700)
SITE_CUSTOMIZE = """
import sys
from unittest.mock import Mock
from triton.backends import Backend, backends

# vLLM uses Triton on CPUs only if it lists such a backend.
backends["cpu"] = Backend(None, None)
# The interpreter can't run the kernel for top-k, so vLLM's own version in torch takes its place.
kernel = sys.modules["vllm.v1.sample.ops.topk_topp_triton"] = Mock()
kernel.apply_top_k_top_p_triton = lambda *args: sys.modules[
    "vllm.v1.sample.ops.topk_topp_sampler"
].apply_top_k_top_p_pytorch(*args)
"""


@pytest.fixture(scope="module")
def v2(engine_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "triton==3.7.1"]
    subprocess.run([*install, "--python", engine_python, "--target", folder], check=True)
    (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    return {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}


@pytest.mark.parametrize(
    ("kind", "tmpfs"), [("llama", {}), ("gemma3", {"staging": "12MiB"})], ids=["pools", "staged windows"]
)
def test_a_split_under_v2_gives_the_answers_of_one_engine_under_v1(
    stage, engine_python, tmp_path, v2, kind, tmpfs
):
    small = {"max-model-len": 1024, "max-num-seqs": 8}
    model = {"model": make_tiny_model(engine_python, tmp_path, kind), "engine": {"args": small}}
    expected = answers_alone(stage, model, LENGTHS)
    pair = stage.fresh(
        merged(model, {"engine": {"env": v2}, "transfer": {"connector": "tmpfs", "tmpfs": tmpfs}})
    ).up()
    assert pair.pdctl("logs", pair.name, "-n", 2000).stdout.count("Using V2 Model Runner") >= 2
    assert_split_answers_equal(pair, expected, LENGTHS, at_once=False)
    assert_split_answers_equal(pair, expected, LENGTHS, at_once=True)
    assert_blocks_are_free(pair)
