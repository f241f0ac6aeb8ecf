"""Has NIXL's UCX print its resources. Imports neither nixl nor torch."""

import ctypes
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

UCP_PARAM_FIELD_FEATURES = 1
UCP_FEATURE_RMA = 2


def find_library() -> str:
    for folder in sys.path[1:]:
        bundled = sorted(Path(folder).glob("nixl*.libs/libucp*.so*"))
        if bundled:
            # `nixl` has a copy for each CUDA release. It takes torch's, else the newest.
            torch = Path(folder, "torch/version.py")
            has_cuda_12 = torch.exists() and re.search(r"^cuda\b.*= ['\"]12", torch.read_text(), re.MULTILINE)
            return str(bundled[0 if has_cuda_12 else -1])
    if find_spec("nixl") or find_spec("nixl_rocm"):
        return "libucp.so.0"  # built from source, against the system's
    sys.exit("NIXL is not installed")


def main() -> None:
    os.environ.pop("UCX_TLS", None)  # it would hide some of what is on offer
    ucp, libc = ctypes.CDLL(find_library()), ctypes.CDLL(None)
    major, minor, patch = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint()
    ucp.ucp_get_version(ctypes.byref(major), ctypes.byref(minor), ctypes.byref(patch))
    config, context = ctypes.c_void_p(), ctypes.c_void_p()
    params = (ctypes.c_uint64 * 64)(UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_RMA)
    if ucp.ucp_config_read(None, None, ctypes.byref(config)):
        sys.exit("UCX can't read its configuration")
    if ucp.ucp_init_version(major, minor, params, config, ctypes.byref(context)):
        sys.exit("UCX can't start")
    ucp.ucp_context_print_info(context, ctypes.c_void_p.in_dll(libc, "stdout"))
    libc.fflush(None)


if __name__ == "__main__":
    main()
