"""Runs in the engine's Python: imports what vLLM will, and counts torch's devices.

It stands alone, and names each step first, so that a crash or a hang can be laid at its door.
"""

import json
import resource
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from typing import Any

MODULES = ("torch", "torch_npu", "torchvision", "torchaudio", "torchcodec", "triton", "nixl")


def answer(**facts: Any) -> None:
    print("\npdctl-answer", json.dumps(facts), flush=True)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    del sys.path[0]
    failures = {}
    for name in MODULES:
        answer(step=name)
        try:
            if name == "torch" or find_spec(name):
                import_module(name)
        except Exception:
            failures[name] = traceback.format_exc()
            answer(failures=failures)
            if name == "torch":
                break
    else:
        answer(step="torch")
        torch = sys.modules["torch"]
        kinds = [kind for kind in ("cuda", "xpu", "npu") if hasattr(torch, kind)]
        answer(usable=[kind for kind in kinds if getattr(torch, kind).is_available()])
    answer(finished=True)


if __name__ == "__main__":
    main()
