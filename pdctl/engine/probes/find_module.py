"""Whether a module can be found. Imports neither it nor the packages above it, which may import vLLM."""

import json
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

if __name__ == "__main__":
    sys.path[0] = ""  # as under `python -m`
    top, *rest = sys.argv[1].split(".")
    spec = find_spec(top) if top else None
    for name in rest:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    print("\npdctl-answer", json.dumps({"found": bool(spec)}))
