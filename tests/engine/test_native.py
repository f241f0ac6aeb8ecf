import pytest

from pdctl.engine.inspection import inspect_engine
from pdctl.engine.native import NativeOps, probe_native_ops
from tests.engine.stand_ins import TORCH, WORKING_EXTENSION, make_environment


def probe(folder, extension, torch=TORCH, **options):
    files = {"torch.py": torch, "vllm/__init__.py": "", "vllm/_C.abi3.so": extension}
    return probe_native_ops(make_environment(folder, files), **options)


def test_ops_that_load(tmp_path):
    assert probe(tmp_path, WORKING_EXTENSION) == NativeOps(True, "vllm._C")


def test_library_dirs_reach_the_loader(tmp_path):
    ops = probe(tmp_path, "import os; raise OSError(os.environ['LD_LIBRARY_PATH'])", library_dirs=["/a"])
    assert not ops.ok
    assert ops.error.startswith("OSError: /a")


def test_missing_ops(tmp_path):
    ops = probe(tmp_path, WORKING_EXTENSION + "del _C.rms_norm")
    assert (ops.ok, ops.missing_ops) == (False, ("rms_norm",))


def test_a_crash_that_shows_only_when_an_op_runs(tmp_path):
    crash = "import os, signal; _C.silu_and_mul = lambda *_: os.kill(os.getpid(), signal.SIGILL)"
    ops = probe(tmp_path, WORKING_EXTENSION + crash)
    assert (ops.ok, ops.extension, ops.signal) == (False, "vllm._C", "SIGILL")


def test_a_gpu_build_is_judged_before_what_a_cpu_build_left(tmp_path):
    files = {
        "torch.py": TORCH,
        "vllm/__init__.py": "",
        "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so": "",
        "vllm/_C_stable_libtorch.abi3.so": "",
        "vllm/_C.abi3.so": "",
    }
    ops = probe_native_ops(make_environment(tmp_path, files))
    assert (ops.ok, ops.extension) == (False, "vllm._C_stable_libtorch")


def test_a_broken_torch(tmp_path):
    ops = probe(tmp_path, WORKING_EXTENSION, torch="raise ImportError('undefined symbol')")
    assert ops == NativeOps(False, None, "ImportError: undefined symbol")


def test_a_hang(tmp_path):
    ops = probe(tmp_path, "import time; time.sleep(600)", timeout=0.2)
    assert not ops.ok
    assert "did not end" in ops.error


@pytest.mark.engine
def test_the_real_engine(engine_python):
    ops = probe_native_ops(engine_python, inspect_engine(engine_python).library_dirs)
    assert ops.ok, ops.error
    assert ops.extension.startswith("vllm._C")
