"""The official steps for platforms whose install depends on a vendor's stack, and so can't be scripted."""

from pdctl.engine.environment import Build

_USE = """
# Then give it to pdctl, and check it.
export PDCTL_PYTHON=~/vllm/bin/python
pdctl doctor"""

_STEPS: dict[Build, str] = {
    "xpu": """\
# Intel XPU. First install Intel's GPU driver and Level Zero. The image
# vllm/vllm-openai-xpu is ready made; outside it, vLLM offers nightly wheels.
uv venv --python 3.12 ~/vllm && . ~/vllm/bin/activate
uv pip install vllm --index-strategy unsafe-best-match \\
  --extra-index-url https://wheels.vllm.ai/nightly/xpu \\
  --extra-index-url https://download.pytorch.org/whl/xpu \\
  --find-links \\
  https://vllm-project.github.io/vllm-xpu-kernels/whl/vllm-xpu-kernels/
# This NIXL moves KV through host memory. For device buffers, build it on a
# UCX configured --with-ze, as vLLM's docker/Dockerfile.xpu does.
uv pip install nixl
""",
    "rocm": """\
# AMD ROCm. First install ROCm. vLLM's ROCm wheels fit one Python only: with
# any other, uv silently takes the CUDA wheel. 0.35 needs Python 3.14; for
# other releases, see https://wheels.vllm.ai/rocm/vllm.
uv venv --python 3.14 ~/vllm && . ~/vllm/bin/activate
uv pip install vllm --extra-index-url https://wheels.vllm.ai/rocm/
# The version must end in +rocm and a number.
uv pip show vllm
# KV transfer needs NIXL's ROCm build, nixl_rocm: vLLM's
# docker/Dockerfile.rocm shows how it is built.
""",
    "ascend": """\
# Huawei Ascend. First install the NPU driver, then CANN's toolkit, its ops for
# your chip, and NNAL: all 9.1.0 for vllm-ascend 0.23.0. vllm and vllm-ascend
# must have the same number. Load both scripts before each `pdctl up` too.
. /usr/local/Ascend/ascend-toolkit/set_env.sh
. /usr/local/Ascend/nnal/atb/set_env.sh
python3 -m venv ~/vllm && . ~/vllm/bin/activate
# On x86, first: export PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
pip install vllm==0.23.0
pip install vllm-ascend==0.23.0 \\
  --extra-index-url https://mirrors.huaweicloud.com/ascend/repos/pypi/variant \\
  --extra-index-url https://mirrors.huaweicloud.com/ascend/repos/pypi
# KV transfer needs /etc/hccn.conf, and Mooncake built with
# -DUSE_ASCEND_DIRECT=ON.
""",
}


def manual_steps(platform: Build) -> str | None:
    """A commented shell script, or None where `pdctl install` can do the work."""
    return _STEPS[platform] + _USE if platform in _STEPS else None
