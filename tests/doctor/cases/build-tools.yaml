build-target-wrong:
  - |
    RuntimeError: Unknown runtime environment
    ERROR: Failed building wheel for vllm
subprocess-failed:
  - |
    subprocess.CalledProcessError: Command '['cmake', '--build', '.']' returned non-zero exit status 2.
system-headers-missing:
  - |
    CppCompileError: C++ compile error
    /tmp/a.cpp:1:10: fatal error: 'cstdint' file not found
header-missing:
  - |
    a.cpp:1:10: fatal error: zmq.h: No such file or directory
    ERROR: Failed building wheel for vllm
compiler-killed:
  - |
    c++: fatal error: Killed signal terminated program cc1plus
    ninja: build stopped: subcommand failed.
build-cannot-download:
  - |
    fatal: unable to access 'https://example.org/dep.git/': Could not resolve host
    ERROR: Failed building wheel for vllm
toolkit-too-old-for-gpu:
  - |
    nvcc fatal   : Unsupported gpu architecture 'compute_120a'
    RuntimeError: Ninja build failed.
link-library-missing:
  - |
    /usr/bin/ld: cannot find -lze_loader
source-tree-unusable:
  - |
    LookupError: setuptools-scm was unable to detect version for /src.
