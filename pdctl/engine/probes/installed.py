"""Where this interpreter looks for packages, and where its vLLM is. Imports none of them."""

import json
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    vllm = find_spec("vllm")
    answer = {
        "python_version": ".".join(map(str, sys.version_info[:3])),
        "prefix": sys.prefix,
        "path": sys.path[1:],
        "vllm": vllm.origin if vllm else None,
    }
    print("\npdctl-answer", json.dumps(answer))
