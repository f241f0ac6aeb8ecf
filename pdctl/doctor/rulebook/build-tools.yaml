source: CMake's, GCC's, Clang's and pip's messages, vLLM's setup.py and cmake/, and public reports.
rules:
  - id: build-target-wrong
    summary: vLLM is being built for CUDA, and there is no CUDA toolkit
    match:
      - 'RuntimeError: Unknown runtime environment|CUDA_HOME is not set|Cannot find CUDA_HOME|No CMAKE_CUDA_COMPILER could be found|Can.t find CUDA or HIP installation'
    cause: >-
      A build from source targets CUDA by default. pip falls back to one when no wheel fits this Python, glibc
      or architecture.
    fix: >-
      Install a wheel for your platform. To build on purpose, set VLLM_TARGET_DEVICE and install that
      platform's requirements first; for CUDA, set CUDA_HOME.
    commands:
      - '{right_vllm}'

  - id: subprocess-failed
    kind: wrapper
    summary: A program that was called failed, and its own message is not in this text
    match:
      - 'CalledProcessError|returned non-zero exit status|subprocess-exited-with-error|did not run successfully|Failed to build (?:installable )?wheels|Could not build wheels|Failed building wheel|Configuring incomplete|CppCompileError|metadata-generation-failed'
    cause: The exception gives only the exit status. The program printed its reason before it.
    fix: Give doctor the whole output, or run the command in the message by itself.

  - id: system-headers-missing
    summary: The compiler does not find the system header {header}
    match:
      - 'fatal error: ''?(?P<header>(?:pthread|stdlib|stdio|stdint|string|assert|math|features|limits|wchar|unistd|time)\.h|cstd\w+|cmath|cassert|algorithm|vector|string|array|atomic|memory|iostream)''?:? (?:No such file|file not found)'
    explains: [header-missing]
    cause: >-
      The compiler that is first on PATH is incomplete: it lacks the C or C++ library's headers, or is a
      toolchain for another system.
    fix: >-
      Put a working compiler first on PATH, or name it in CC and CXX. Install the headers: build-essential on
      Debian, `xcode-select --install` on macOS.

  - id: header-missing
    kind: symptom
    summary: The compiler does not find {header}
    match:
      - 'fatal error: ''?(?P<header>[\w./+-]{1,100})''?:? (?:No such file|file not found)'
    cause: The development files of that library are not installed, or are not on the include path.
    fix: Install the package that holds {header}, or add its folder to CPATH.
    cases:
      - needs:
          - 'level_zero/ze_api\.h|sycl/sycl\.hpp'
        cause: Triton for Intel GPUs compiles against Level Zero's and oneAPI's headers.
        fix: Install libze-dev, and load oneAPI's environment.
      - needs:
          - 'fatal error: ''?omp\.h'
        cause: This compiler has no OpenMP headers.
        fix: Install libomp-dev, or Homebrew's libomp, or use GCC.

  - id: compiler-killed
    summary: The compiler ran out of memory
    match:
      - 'Killed signal terminated program|internal compiler error: Killed|(?:nvcc|cicc|ptxas).{0,40}died due to signal 9|virtual memory exhausted|FAILED: \[code=137\]'
    explains: [killed-for-memory, node-out-of-memory]
    cause: The build runs a job for each CPU, and each takes several GiB.
    fix: Run fewer at once.
    commands:
      - 'export MAX_JOBS=2'

  - id: build-cannot-download
    summary: The build could not download a dependency
    match:
      - 'Failed to clone repository|fatal: unable to access .https?://|Build step for \S+ failed'
    cause: CMake fetches oneDNN, CUTLASS and others with git while it configures.
    fix: >-
      Give the build a network or a proxy, or point it at local copies, such as with
      FETCHCONTENT_SOURCE_DIR_ONEDNN or VLLM_CUTLASS_SRC_DIR.

  - id: toolkit-too-old-for-gpu
    summary: The CUDA toolkit does not know this GPU
    match:
      - 'nvcc fatal +: Unsupported gpu architecture|Unknown CUDA arch \('
    explains: [kernel-image-missing]
    cause: >-
      The nvcc that is used is older than the GPU, or has dropped it. Blackwell needs CUDA 12.8 or later.
    fix: >-
      Point CUDA_HOME at a toolkit of torch's own CUDA version. For FlashInfer's kernels, flashinfer-jit-cache
      needs no compiler.

  - id: link-library-missing
    kind: symptom
    summary: The linker does not find {library}
    match:
      - 'ld(?:\.\w+)?: (?:error: )?(?:cannot find|cannot open|unable to find library|library not found for) (?:-l:?)?(?P<library>[\w.+-]{1,80})'
    cause: >-
      Its development package is not installed, or it lies outside the linker's path. The linker reads
      LIBRARY_PATH, and not LD_LIBRARY_PATH.
    fix: Install the development package of {library}, or add its folder to LIBRARY_PATH.

  - id: source-tree-unusable
    summary: The build can't read vLLM's project files
    match:
      - 'setuptools.scm was unable to detect version|`project\.license` must be valid|invalid pyproject\.toml config'
    cause: >-
      The source has no git tags to take a version from, or setuptools is too old for its pyproject.toml.
    fix: >-
      Build from a git clone, or set SETUPTOOLS_SCM_PRETEND_VERSION; and install vLLM's build requirements
      first.
