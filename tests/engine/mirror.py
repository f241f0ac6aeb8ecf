"""PyPI, PyTorch's index and vLLM's releases in miniature, on loopback."""

import os
import platform
import sys
from contextlib import contextmanager

from tests.engine.stand_ins import TORCH, WORKING_EXTENSION, make_wheel, serve

# The tested release needs Python 3.11, and these tests fetch no other.
VERSION, NIXL = ("0.32.0", "1.5.0") if sys.version_info >= (3, 11) else ("0.27.1", "1.3.1")


def vllm_files(extension=WORKING_EXTENSION):
    return {"vllm/__init__.py": "", "vllm/_C.abi3.so": extension}


def publish_official(mirror, extension=WORKING_EXTENSION):
    requires = ["torch==2.13.0+cpu", "numpy", "torchvision", "torchaudio"]
    requires.append(f"triton @ {mirror.url}/absent/triton-3.8.0+cpu-py3-none-any.whl")
    folder = mirror.root / f"releases/v{VERSION}"
    wheel = make_wheel(folder, "vllm", f"{VERSION}+cpu", vllm_files(extension), requires)
    return wheel.replace(folder / f"vllm-{VERSION}+cpu-cp38-abi3-manylinux_2_34_{platform.machine()}.whl")


@contextmanager
def mirror_of_everything(root, monkeypatch):
    """Also points every setting at it. vLLM's official wheel is not yet published."""
    for index, name, version, files in [
        ("pypi", "numpy", "2.0", {"numpy.py": ""}),
        ("pypi", "nixl", NIXL, {"nixl_cu13.libs/libnuma-1234.so.1.0.0": "libnuma"}),
        ("pypi", "triton", "3.8.0+cpu", None),
        ("pypi", "torch", "2.13.0", {"torch.py": TORCH}),
        ("pypi", "torchvision", "0.28.0", None),
        ("pypi", "torchaudio", "2.11.0", None),
        ("pytorch", "torch", "2.13.0+cpu", {"torch.py": TORCH}),
        ("pytorch", "torchvision", "0.28.0+cpu", None),
    ]:
        make_wheel(root / index / name, name, version, files)
    make_wheel(root / "pypi/vllm", "vllm", VERSION, vllm_files(), ["torch==2.13.0"])

    def answer(path):
        target = root / path.lstrip("/")
        if target.is_dir():
            page = "".join(f'<a href="{file.name}">{file.name}</a>' for file in target.iterdir())
            return 200, {"Content-Type": "text/html"}, page.encode()
        return (200, {}, target.read_bytes()) if target.is_file() else (404, {}, b"")

    with serve(answer) as mirror:
        mirror.root = root
        for variable in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(variable)
        for variable, value in {
            "CC": "true",  # a compiler that accepts anything
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{mirror.url}/pypi",
            "PIP_FIND_LINKS": str(root / "absent"),
            "PIP_NO_CACHE_DIR": "1",
            "PDCTL_VLLM_RELEASES": f"{mirror.url}/releases",
            "PDCTL_TORCH_INDEX": f"{mirror.url}/pytorch",
            "UV_NO_CACHE": "1",
            "UV_PYTHON_DOWNLOADS": "never",
        }.items():
            monkeypatch.setenv(variable, value)
        yield mirror
