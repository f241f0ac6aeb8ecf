source: Triton's runtime/ and backends/, vLLM's triton_utils/, torch's inductor, and public reports.
rules:
  - id: triton-placeholder-called
    summary: A Triton kernel was launched while Triton is disabled
    match:
      - 'TypeError: ''(?:function|method)'' object is not subscriptable'
      - '''(?:function|NoneType)'' object has no attribute ''(?:warmup|next_power_of_2|cdiv)'''
      - '''Triton\w*Placeholder'' object has no attribute'
      - '''function'' object has no attribute ''(?:arg_names|cache_key)'''
    explains: [triton-broken]
    cause: >-
      vLLM replaces Triton with a placeholder when it has no working backend for the device, and this model
      or code path launched a kernel anyway. On a CPU that is a gap in this release of vLLM. On an
      accelerator, Triton is missing, of the wrong flavour, or found no driver.
    fix: >-
      On a CPU, upgrade vLLM or install triton-cpu; VLLM_USE_V2_MODEL_RUNNER=0 avoids most kernels. On an
      accelerator, install its own Triton (triton, triton-xpu or triton-ascend), and no other.
    cases:
      - platforms: [cpu]
        cause: >-
          Without triton-cpu, vLLM replaces Triton with a placeholder, and this release still launches a
          Triton kernel for this model or feature.
        fix: Upgrade vLLM, or install triton-cpu. Setting VLLM_USE_V2_MODEL_RUNNER=0 avoids most kernels.
      - platforms: [xpu]
        cause: vLLM found no working Triton for Intel GPUs, and put a placeholder in its stead.
        fix: >-
          Install triton-xpu from PyTorch's XPU index, in the version that torch requires, and no other
          Triton.
      - platforms: [ascend]
        cause: vLLM found no working Triton for Ascend, and put a placeholder in its stead.
        fix: Install the triton-ascend that vllm-ascend pins, after any other Triton.

  - id: triton-wrong-flavour
    summary: PyPI's triton stands where {flavour|the platform's own} belongs
    match:
      - 'cannot import name ''(?:intel|ascend|cpu)'' from ''triton\._C|No module named ''triton\._C\.libtriton\.(?:intel|ascend|cpu)'
    explains: [triton-broken, triton-no-driver, triton-placeholder-called, triton-version-mismatch]
    cause: >-
      PyPI's triton serves NVIDIA and AMD only. Every flavour installs the same `triton` folder, so one
      overwrites the other, and removing one breaks the other.
    fix: >-
      Remove them all, and install only the platform's own: from PyTorch's XPU index, or Ascend's.
    commands:
      - '{uninstall} {tritons}'
      - '{install} {flavour} --extra-index-url https://download.pytorch.org/whl/{platform}'

  - id: triton-no-driver
    summary: Triton finds {count|no} active drivers, and needs exactly one
    match:
      - '(?P<count>\d+) active drivers \('
      - 'Could not find an active GPU backend|Cannot find a working triton installation|TritonMissing'
    cause: >-
      With none, Triton sees no usable GPU: there is none, it is hidden, or Triton does not fit this torch
      or platform. With two, two flavours or two kinds of GPU are present.
    fix: >-
      Where there is no GPU, uninstall Triton or the GPU-only package that calls it. Otherwise check that
      torch sees the GPU, and install the Triton that this torch requires.
    cases:
      - platforms: [xpu]
        summary: There is no working Triton for Intel GPUs
        cause: Intel's build of Triton is not installed, or PyPI's has overwritten it.
        fix: >-
          Install triton-xpu from PyTorch's XPU index, in the version that torch requires, and no other
          Triton. To run without torch.compile, start with `--enforce-eager`.
      - platforms: [ascend]
        summary: There is no working Triton for Ascend
        cause: triton-ascend is not installed, or PyPI's triton has overwritten it.
        fix: Remove every Triton package, and install the triton-ascend that vllm-ascend pins.
      - platforms: [cpu]
        cause: PyPI's triton serves GPUs only, and some code calls it because it is installed.
        fix: Remove it.
        commands:
          - '{uninstall} triton'
      - needs:
          - 'Cannot find a working triton installation'
        summary: torch.compile finds no working Triton
        cause: Triton is not installed, is too old for this torch, or has no build for this system.
        fix: Install the Triton that this torch requires, or start with `--enforce-eager`.

  - id: triton-cpu-missing
    summary: This vLLM needs triton-cpu on x86, and has none
    match:
      - 'vLLM on x86 CPUs requires Triton'
    cause: >-
      From 0.34, vLLM's only model runner on x86 CPUs is built on Triton. PyPI's triton has no CPU backend,
      and triton-cpu is not on PyPI.
    fix: >-
      Install the triton-cpu wheel that vLLM's requirements/cpu.txt names, or let `pdctl install` make an
      engine that works.

  - id: triton-cpu-cannot-compile
    summary: triton-cpu needs a C++ compiler and Python's headers
    explains: [no-cpp-compiler, triton-stub-fails]
    cause: >-
      Where triton-cpu is installed, as it is beside vLLM's official x86 wheel, every step runs a Triton
      kernel. It is compiled during the first request, also with `--enforce-eager`, and a failure kills the
      engine.
    fix: >-
      Install g++ and the headers of the Python that runs vLLM. Without root, `pdctl install --source
      community --allow-community` makes an engine that needs neither.
    commands:
      - sudo apt-get install -y g++ python3-dev

  - id: cpu-fallback-broken
    ruled_out_by: ['vllm=0\.(?:3[3-9]|[4-9]\d)']
    summary: vLLM 0.32.0 fails at its first request on a CPU without Triton
    match:
      - 'assert block_size \* BLOCKS_PER_KV_BLOCK == KV_CACHE_BLOCK_SIZE'
    explains: [triton-not-needed]
    cause: >-
      Without triton-cpu, which has no wheel for Arm, vLLM replaces one kernel with a function that takes
      other arguments. 0.33.0 and the community build of 0.32.0 mend that.
    fix: Upgrade to vLLM 0.33.0, or let pdctl install the release that works on this machine.
    commands:
      - pdctl install

  - id: triton-not-needed
    severity: info
    summary: Triton is disabled, which is harmless here
    match:
      - 'Triton is installed, but doesn''t include CPU backend|Triton is not installed|Triton not installed or not compatible'
    unless:
      - 'object is not subscriptable|XPU device count is zero|x86 CPUs requires Triton'
    platforms: [cpu, ascend]
    cause: On this platform, vLLM runs most models without Triton.
    fix: Nothing to do.

  - id: triton-broken
    kind: symptom
    summary: Triton is missing, or only a part of it is there
    match:
      - 'No module named ''(?:triton|triton\.language|triton\.backends|triton\._C[\w.]*)'''
      - 'module ''triton'' has no attribute|name ''(?:triton|tl)'' is not defined'
      - 'from ''triton'' \(unknown location\)'
      - 'triton\.__spec__ is (?:None|not set)'
    explains: [module-missing]
    cause: >-
      Code imports Triton unconditionally. It is not installed; or removing one flavour left an empty
      `triton` folder; or a folder of that name hides it.
    fix: >-
      Remove every Triton package and what is left of the folder. Then install the platform's own, or on a
      platform without one, upgrade vLLM.
    commands:
      - '{python} -c ''import triton; print(triton.__path__)'''

  - id: triton-kernels-unavailable
    severity: warning
    survivable: true
    summary: The optional package triton_kernels does not fit this Triton
    match:
      - 'Failed to import Triton kernels|No module named ''triton_kernels|from ''triton_kernels'
    explains: [module-missing]
    cause: Only MXFP4 models, such as gpt-oss, need it.
    fix: For those models, install the Triton and triton_kernels that this vLLM pins. Otherwise ignore it.

  - id: triton-version-mismatch
    probe: versions triton
    summary: Triton's version does not fit torch or vLLM
    match:
      - 'cannot import name ''\w+'' from ''triton\.|No module named ''triton\.(?:[a-km-z]|language\.)[\w.]*'''
      - 'module ''triton\.[\w.]+'' has no attribute'
      - '''(?:CompiledKernel|JITFunction|KernelMetadata|CUDAOptions|HIPOptions)'' object has no attribute'
      - 'Cannot set attribute ''src'' directly|Keyword argument \w+ was specified but unrecognised'
      - '''(?:TritonLauncher|CudaDriver|XPUDriver)'' object has no attribute|PY_SSIZE_T_CLEAN macro must be defined'
      - '(?:autotune|jit|ASTSource\.__init__|Autotuner\.__init__|Config\.__init__)\(\) got an unexpected keyword argument ''(?:use_cuda_graph|cache_results|do_not_specialize\w*|constexprs|constants|num_consumer_groups|maxnreg)|module ''triton'' has no attribute ''(?:set_allocator|knobs|constexpr_function|next_power_of_2)'
    unless:
      - 'Failed to import Triton kernels'
    explains: [triton-compile-fails, triton-broken]
    cause: >-
      Each torch pins one Triton, and Triton's inner interfaces change with each release. Another was
      installed over it, or two flavours are mixed.
    fix: >-
      Compare Triton's version with the one that torch requires. If they differ, install that one. If not, the
      caller was written for another Triton. Where the platform has no use for it, remove it.

  - id: no-c-compiler
    summary: Triton needs a C compiler, and finds none
    match:
      - 'Failed to find C(?:\+\+)? compiler'
      - 'No such file or directory: ''(?:[\w/.-]*/)?(?:gcc|cc|clang|icpx|x86_64-linux-gnu-gcc)'''
    cause: Triton compiles its driver stub at first use.
    fix: Install gcc, or point CC at a compiler.
    commands:
      - sudo apt-get install -y build-essential python3-dev

  - id: no-cpp-compiler
    summary: vLLM needs a working C++ compiler
    match:
      - 'InvalidCxxCompiler|No working C\+\+ compiler found|No CMAKE_CXX_COMPILER could be found'
      - 'cannot execute .cc1plus|error trying to exec .cc1plus'
      - 'No such file or directory: ''(?:g\+\+|c\+\+)'''
    explains: [triton-stub-fails]
    cause: On CPUs, torch.compile and triton-cpu build C++ at run time, and g++ is absent or too old.
    fix: >-
      Install g++ 12 or later. Only an engine without triton-cpu can do without it, given both
      `--enforce-eager` and TORCH_COMPILE_DISABLE=1.
    commands:
      - sudo apt-get install -y g++ python3-dev

  - id: python-headers-missing
    summary: Python's header files are not installed
    match:
      - 'Python\.h''?:? (?:No such file|file not found)'
      - 'Could NOT find Python\w* \(missing:.{0,80}(?:INCLUDE_DIRS|Development)|Unable to find python matching'
    explains: [triton-stub-fails, no-cpp-compiler, header-missing]
    cause: Triton and torch.compile build small Python extensions at run time.
    fix: Install the development package of the Python that runs vLLM.
    commands:
      - sudo apt-get install -y python3-dev
    cases:
      - needs:
          - 'Could NOT find Python|Unable to find python matching'
        cause: >-
          CMake finds no development files for this Python. A CMake before 3.26 misses them even where they
          are installed.
        fix: Install the development package of this Python, and use CMake 3.26 or later.
        commands:
          - 'sudo apt-get install -y python3-dev'

  - id: triton-libcuda-missing
    summary: Triton can't link against libcuda
    match:
      - 'cannot find -l(?:cuda\b|:libcuda\.)|libcuda\.so cannot (?:be )?found|No such file or directory: ''/sbin/ldconfig'''
    explains: [triton-stub-fails, link-library-missing]
    cause: >-
      Triton finds the driver's library through ldconfig, and here it is not listed, or lacks the libcuda.so
      link.
    fix: Run `ldconfig`, or name the folder that holds libcuda.so.1 in TRITON_LIBCUDA_PATH and LIBRARY_PATH.

  - id: triton-stub-fails
    kind: wrapper
    summary: Triton could not compile its driver stub
    match:
      - 'Command ''\[.{0,100}(?:gcc|cc|clang|icpx|g\+\+|c\+\+)\\?'',.*returned non-zero'
    explains: [subprocess-failed]
    cause: >-
      The compiler's own message stands just before this, and is not in this text. Usually Python.h is
      missing, or else libcuda, or on an Intel GPU the Level Zero headers.
    fix: >-
      Install the headers: python3-dev, and on an Intel GPU libze-dev.
    commands:
      - sudo apt-get install -y build-essential python3-dev

  - id: triton-cache-unusable
    summary: Triton's cache folder can't be used
    match:
      - '(?:No such file or directory|Permission denied|Read-only file system|Stale file handle|File exists|Directory not empty|Disk quota exceeded).{0,200}(?:\.triton|triton_cache|/triton/[A-Z0-9]{20}|torchinductor)'
      - '(?:cuda_utils|__triton_launcher|hip_utils)[\w.-]*\.so: (?:failed to map|cannot open|undefined symbol|file too short|invalid ELF)'
    explains: [library-missing, undefined-symbol, folder-not-writable]
    cause: >-
      It is not writable, is mounted noexec, holds another version's files, or is shared by processes that
      race in it.
    fix: Give each server a fresh local folder.
    commands:
      - export TRITON_CACHE_DIR="$(mktemp -d)"

  - id: triton-gpu-unsupported
    platforms: [cuda, rocm, unknown]
    summary: Triton can't compile this kernel for this GPU
    match:
      - 'ptxas.{0,20}(?:fatal|error)|PTXASError|is not a recognized processor for this target|Cannot find ptxas'
      - 'type fp8e\w+ not supported in this architecture|fp8e4nv data type is not supported|Conversion from/to f8e4m3nv'
      - 'Triton only supports? (?:CUDA 10|devices of CUDA Capability)|computeCapability not supported|Unsupported conversion from b?f16'
      - 'LLVM ERROR: Cannot select|Triton Error \[CUDA\]: device kernel image is invalid|unsupported target: ''gfx'
      - 'Internal Triton PTX codegen error|mma -> mma layout conversion|Unsupported rounding mode for conversion|ptxas.{0,200}(?:returned non-zero|failed with error code)|Triton only support CUDA'
    explains: [triton-compile-fails, kernel-image-missing]
    cause: >-
      Either the GPU is too old for the kernel's data type (FP8 needs compute capability 8.9, bfloat16 8.0),
      or Triton's bundled ptxas does not fit the GPU or the driver.
    fix: >-
      On an old GPU, use `--dtype half` and no FP8. Otherwise upgrade torch and Triton, or set
      TRITON_PTXAS_PATH to the CUDA toolkit's own ptxas.

  - id: triton-out-of-resources
    summary: A Triton kernel needs more on-chip memory than this GPU has
    match:
      - 'out of resource: (?:shared memory|tensor memory|threads)'
    cause: >-
      The kernel's tile sizes were tuned for a larger GPU. This has nothing to do with /dev/shm or the KV
      cache.
    fix: Use another attention backend or a 16-bit dtype, or upgrade vLLM.

  - id: triton-compile-fails
    probe: versions triton
    heading: true
    kind: symptom
    summary: Triton could not compile a kernel
    match:
      - 'triton\.compiler\.errors\.\w+|PassManager::run failed|MLIRCompilationError'
      - 'CompilationError: at \d+|Triton Error \[(?:CUDA|HIP)\]|bishengir-compile|npu_compiler|TRITON_NPU_COMPILER_PATH|LLVM ERROR'
    cause: >-
      Triton is another version or flavour than the kernel was written for, or does not support this device
      for it.
    fix: >-
      If Triton is not the one that torch requires, install that, and clear ~/.triton/cache. Otherwise choose
      another attention backend.

  - id: triton-sycl-missing
    summary: Triton for Intel GPUs can't find or use the SYCL toolchain
    match:
      - 'sycl headers not found|sycl_arch not recognized|Triton Error \[ZE\]|`?ocloc`? (?:failed|not found)|No such file or directory: ''ocloc''|spirv_utils\S*\.so: '
    explains: [level-zero-error, library-missing]
    cause: >-
      It compiles kernels at run time, with oneAPI's headers and the driver's compiler. One of them is
      absent, or is older than this Triton or this card needs.
    fix: >-
      Load oneAPI's environment or install intel-sycl-rt, update the compute runtime with intel-ocloc, and
      clear ~/.triton/cache.

  - id: triton-cannot-read-source
    summary: Triton can't read a kernel's source
    match:
      - '@jit functions should be defined in a Python file|No function definition found for kernel|''NoneType'' object has no attribute ''start''|could not get source code'
    needs:
      - 'triton'
    cause: >-
      It parses each kernel's text at import. That fails in a frozen program, after files changed under a
      running process, and on early patch releases of Python 3.10.
    fix: Restart from an intact install, on a current Python.

  - id: triton-got-cpu-tensor
    summary: A GPU Triton kernel was given CPU tensors
    match:
      - 'cannot be accessed from Triton \(cpu tensor'
    cause: The code takes an installed Triton for a sign of a GPU, or the weights were offloaded to the CPU.
    fix: For a CPU run, hide the GPUs or remove PyPI's triton. Otherwise turn offloading off.

  - id: triton-disabled
    severity: warning
    survivable: true
    summary: vLLM has disabled Triton on a platform that needs it
    match:
      - 'Triton is installed but \d+ active driver|`triton\.backends` could not be imported|error occurred while checking Triton|Triton not installed or not compatible'
    platforms: [cuda, xpu, rocm]
    leads_to:
      - '\[triton-(?:placeholder-called|broken|no-driver|required)\]|Error.*\btriton'
    cause: >-
      Triton is missing, of the wrong flavour, or sees no device or two kinds. vLLM then puts a placeholder in
      its stead, and the first kernel that is launched fails.
    fix: Check that torch sees the device, and install only this platform's Triton.
    cases:
      - platforms: [xpu]
        cause: >-
          Intel's Triton is missing, PyPI's has overwritten it, or it sees no device. The first kernel that is
          launched fails.
        fix: >-
          Remove every Triton package, and install triton-xpu from PyTorch's XPU index in the version that
          torch requires.

  - id: triton-required
    summary: This model or feature needs Triton, which is not available
    match:
      - 'Error.{0,120}(?:requires [Tt]riton|[Tt]riton is (?:required|not (?:available|installed)))|0 compatible backends for target|Unknown backend device'
    cause: There is no Triton with a backend for this device.
    fix: >-
      Install the platform's own (triton, triton-cpu, triton-xpu or triton-ascend), or turn the feature off.
      On a CPU, set VLLM_USE_V2_MODEL_RUNNER=0.
