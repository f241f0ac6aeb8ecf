"""A virtual environment and a model folder that pdctl takes for real ones."""

import json
import sysconfig
import venv
from pathlib import Path

from tests.standin.machine import GNU_OPENMP

ROOT = Path(__file__).parent.parent.parent
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
    "vocab_size": 1000,
}
ENTRY = "from tests.standin.server import main\nif __name__ == '__main__':\n    main()\n"
# Only a spare imports it. Like torch, it makes OpenMP read its variables.
WORKER = """\
import ctypes
from tests.standin import faults, worker
faults.on_import()
ctypes.CDLL(None).omp_get_max_threads()
"""
REGISTRY = """\
_TEXT_GENERATION_MODELS = {
    "LlamaForCausalLM": ("llama",),
    "MixtralForCausalLM": ("mixtral",),
}
_EMBEDDING_MODELS = {
    "BertModel": ("bert",),
}
"""


def make_engine(folder, intel_openmp_from=None):
    """It computes with GNU's OpenMP, unless it is given a real engine's Python to take Intel's from."""
    venv.create(folder, symlinks=True)
    if intel_openmp_from:
        (folder / "lib/libiomp5.so").symlink_to(Path(intel_openmp_from).parents[1] / "lib/libiomp5.so")
    site = Path(sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder}))
    files = {
        "project.pth": str(ROOT),
        "vllm/__init__.py": "",
        "vllm/sampling_params.py": "class SamplingParams: ...\n",
        "vllm/_C.abi3.so": "",
        "vllm/_C_AVX2.abi3.so": "",
        "vllm/_C_AVX512.abi3.so": "",
        "vllm/entrypoints/launchers/api_server/entry.py": ENTRY,
        "vllm/plugins.py": "def load_general_plugins(): ...\n",
        "vllm/v1/executor/multiproc_executor.py": "",
        "vllm/v1/worker/cpu_worker.py": WORKER,
        "vllm/model_executor/models/registry.py": REGISTRY,
        "vllm-0.32.0+cpu.dist-info/METADATA": "Name: vllm\nVersion: 0.32.0+cpu\n",
        "nixl/__init__.py": "raise ImportError('the stand-in only plays NIXL')\n",
        "nixl-1.5.0.dist-info/METADATA": "Name: nixl\nVersion: 1.5.0\n",
        "torch-2.13.0+cpu.dist-info/METADATA": "Name: torch\nVersion: 2.13.0+cpu\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    (site / "torch/lib").mkdir(parents=True)
    (site / "torch/lib" / GNU_OPENMP).symlink_to(next(Path("/usr/lib").glob(f"*/{GNU_OPENMP}")))
    return str(folder / "bin/python")


def make_model(folder, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}))
    (folder / "tokenizer.json").write_text("{}")
    header = json.dumps({"weight": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    return str(folder)
