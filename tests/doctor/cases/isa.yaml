illegal-instruction:
  - |
    Fatal Python error: Illegal instruction
  - |
    Worker proc VllmWorker-0 died unexpectedly (exit code: -4)
no-avx2:
  - |
    Fatal glibc error: CPU does not support x86-64-v2
dtype-unsupported-on-cpu:
  - |
    RuntimeError: Unable to get JIT kernel for brgemm.
  - |
    RuntimeError: could not create a primitive descriptor for the matmul primitive.
no-native-bfloat16:
  - |
    PyTorch version: 2.13.0+cpu
    Flags: fp asimd aes crc32 atomics
glibc-too-old:
  - |
    ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /env/vllm/_C.abi3.so)
libstdcxx-too-old:
  - |
    ImportError: /opt/conda/lib/libstdc++.so.6: version `CXXABI_1.3.15' not found (required by /env/x.so)
wrong-architecture:
  - |
    exec /usr/bin/python3: exec format error
page-size-unsupported:
  - |
    <jemalloc>: Unsupported system page size
static-tls-exhausted:
  - |
    ImportError: /usr/lib/aarch64-linux-gnu/libgomp.so.1: cannot allocate memory in static TLS block
compiler-lacks-isa:
  - |
    c++: error: unrecognized command-line option '-mamx-bf16'
build-needs-avx512:
  - |
    docker run public.ecr.aws/example/vllm-cpu-release-repo:v0.10.0 --model org/m
cpu-not-identified:
  - |
    RuntimeError: Failed to initialize cpuinfo!
cpu-op-needs-isa:
  - |
    AttributeError: '_OpNamespace' '_C' object has no attribute 'init_shm_manager'
