triton-placeholder-called:
  - |
    AttributeError: 'function' object has no attribute 'arg_names'
  - |
    kernel[grid](
    TypeError: 'function' object is not subscriptable
triton-wrong-flavour:
  - |
    torch==2.13.0+xpu
    triton==3.7.0
    triton-xpu==3.7.2
triton-no-driver:
  - |
    RuntimeError: 2 active drivers ([<class 'XPUDriver'>, <class 'CudaDriver'>]). There should only be one.
triton-cpu-missing:
  - |
    INFO Automatically detected platform cpu.
    INFO Triton not installed or not compatible; certain GPU-related functions will not be available.
    RuntimeError: vLLM on x86 CPUs requires Triton (triton-cpu).
triton-not-needed:
  - |
    INFO Automatically detected platform cpu.
    INFO Triton not installed or not compatible; certain GPU-related functions will not be available.
triton-broken:
  - |
    ValueError: triton.__spec__ is None
  - |
    AttributeError: module 'triton' has no attribute 'language'
triton-kernels-unavailable:
  - |
    ERROR Failed to import Triton kernels. Please make sure your triton version is compatible.
triton-version-mismatch:
  - |
    TypeError: autotune() got an unexpected keyword argument 'cache_results'
  - |
    ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'
cpu-fallback-broken:
  - |
    Traceback (most recent call last):
      File "/env/lib/python3.12/site-packages/vllm/utils/cpu_triton_utils.py", line 31, in _compute_slot_mapping_kernel_impl
        assert block_size * BLOCKS_PER_KV_BLOCK == KV_CACHE_BLOCK_SIZE
    RuntimeError: Boolean value of Tensor with more than one value is ambiguous
no-c-compiler:
  - |
    RuntimeError: Failed to find C compiler. Please specify via CC environment variable or set triton.knobs.build.impl.
no-cpp-compiler:
  - |
    gcc: fatal error: cannot execute 'cc1plus': execvp: No such file or directory
      File "/env/lib/python3.12/site-packages/triton/runtime/build.py", line 140, in _build
    subprocess.CalledProcessError: Command '['/usr/bin/gcc', '/tmp/a/main.cpp', '-O3']' returned non-zero exit status 1.
  - |
    torch._inductor.exc.InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, 'g++')
python-headers-missing:
  - |
    /tmp/x/main.c:5:10: fatal error: Python.h: No such file or directory
  - |
    -- Could NOT find Python (missing: Python_INCLUDE_DIRS)
    ERROR: Failed building wheel for vllm
triton-libcuda-missing:
  - |
    /usr/bin/ld: cannot find -lcuda: No such file or directory
triton-stub-fails:
  - |
    subprocess.CalledProcessError: Command '['/usr/bin/gcc', '/tmp/a/cuda_utils.c', '-O3', '-shared']' returned non-zero exit status 1.
triton-cache-unusable:
  - |
    PermissionError: [Errno 13] Permission denied: '/.triton'
triton-gpu-unsupported:
  - |
    RuntimeError: Internal Triton PTX codegen error
  - |
    ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'
triton-out-of-resources:
  - |
    triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.
triton-compile-fails:
  - |
    RuntimeError: PassManager::run failed
triton-sycl-missing:
  - |
    RuntimeError: Triton Error [ZE]: 0x78000011
triton-cannot-read-source:
  - |
    File "/env/triton/runtime/jit.py", line 1, in __init__
    AttributeError: 'NoneType' object has no attribute 'start'
triton-got-cpu-tensor:
  - |
    ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)
triton-disabled:
  - |
    INFO Automatically detected platform cuda.
    INFO Triton is installed but 0 active driver(s) found (expected 1).
  - |
    INFO Automatically detected platform cuda.
    INFO Triton is installed but 0 active driver(s) found (expected 1).
    TypeError: 'function' object is not subscriptable
triton-required:
  - |
    ValueError: Model Runner V2 requires Triton.
