source: vLLM's platforms/cpu.py, _custom_ops.py and csrc/, torch's dispatcher, and public reports.
rules:
  - id: cpu-op-missing
    probe: op _C.silu_and_mul
    kind: symptom
    summary: vLLM's CPU extension is absent or did not load, so `{op}` is missing
    match:
      - '''_C(?:_utils)?'' object has no attribute ''(?P<op>init_cpu_\w+)'''
    explains: [op-missing]
    cause: >-
      `{op}` is an op of vLLM's own CPU extension, not of torch. Either the extension is absent, because
      this is PyPI's CUDA wheel; or it did not load, because it was built for another torch or libnuma.so.1
      is missing. A build without NUMA support, as on macOS, may lack the op too.
    fix: >-
      vLLM logs why `import vllm._C` failed, and that tells them apart. `No module named`, or a CUDA
      library: install the CPU build (`pdctl install`). `undefined symbol`: pin the torch that this vLLM was
      built for, or rebuild vLLM. `libnuma`: install libnuma1. If only init_cpu_threads_env is missing,
      VLLM_CPU_OMP_THREADS_BIND=nobind avoids it.

  - id: op-missing
    probe: op {namespace|}.{op}
    kind: symptom
    summary: vLLM's op `{op}` is not registered
    match:
      - '''_OpNamespace'' (?:''(?P<namespace>\w+)'' )?object has no attribute ''(?P<op>\w{1,80})'''
      - '(?:No such operator|operator) (?:_\w*C\w*|vllm|torch_ipex)::(?P<op>\w{1,80})(?: does not exist|$)'
      - 'name ''(?P<op>vllm_ops|vllm_cache_ops|ops)'' is not defined'
      - 'module ''vllm\._custom_ops'' has no attribute ''(?P<op>\w{1,80})''|No compiled (?P<op>\w{1,80})'
      - 'Tried to instantiate class ''(?P<op>[\w.]{1,80})'', but it does not exist'
    cause: >-
      The op comes from a compiled extension, not from torch. Either the extension did not load (it is for
      another platform or torch, or lacks a library); or it is older than the Python code, as in an editable
      or precompiled install; or this build leaves the op out for this CPU or GPU.
    fix: >-
      vLLM logs at its start why an extension does not load. If it does load, rebuild or reinstall vLLM so that the
      binaries match the code, or avoid the quantisation or the feature that calls the op.
    cases:
      - shape: [foreign]
        summary: '{package} calls the op `{op}`, which is not registered'
        cause: >-
          A package registers its ops only if what they are written in loads: its own compiled part, or the
          platform's own Triton. Less often, it was written for a vLLM that had this op.
        fix: Look for the import that failed earlier in the log. {about_package|}
        probe: versions {suspect|}
      - platforms: [cpu]
        cause: >-
          The op comes from vLLM's CPU extension. Either this is not the CPU build, or the extension did not
          load, or it has no such op for this model or quantisation.
        fix: >-
          If the extension does not load, install the CPU build (`pdctl install`). If it
          does, avoid the quantisation or the feature that calls the op.

  - id: extension-absent
    probe: module vllm.{extension|_C}
    summary: vLLM's native extension {extension|_C} is not there
    match:
      - 'No module named \\?''vllm\.(?P<extension>_(?:C|moe_C|rocm_C)\w*|vllm_flash_attn[\w.]*)'
      - 'cannot import name ''(?P<extension>_C|cuda_utils)'' from (?:partially initialized module )?''vllm'''
      - 'vllm_flash_attn requires the CUDA flash attention extensions'
    unless:
      - 'detected platform (?:tpu|hpu|neuron|xpu|openvino)|Platform plugin \w+ is activated'
    platforms: [cpu, cuda, rocm, unknown]
    explains: [extension-does-not-load, cpu-op-missing, op-missing, extension-lacks-ops]
    cause: >-
      Either the install has no compiled part (a failed, Python-only or damaged build, or another platform's
      wheel), or a source checkout in the current folder hides the installed package.
    fix: Leave the vLLM source folder if you are in it. Otherwise reinstall vLLM.
    commands:
      - '{right_vllm}'

  - id: extension-not-needed
    severity: info
    summary: This platform does not need vllm._C
    match:
      - 'Failed to import (?:from )?vllm\._\w*C'
    needs:
      - 'detected platform (?:tpu|hpu|neuron|xpu|openvino)|Platform plugin \w+ is activated|vllm_ascend|vllm_xpu_kernels'
    cause: It brings its kernels in a package of its own.
    fix: Nothing to do.

  - id: extension-does-not-load
    kind: symptom
    survivable: true
    summary: vLLM's native extension did not load
    match:
      - 'Failed to import from vllm\._\w*C'
      - 'dynamic module does not define module export function|vllm/_\w*C\w*[\w.-]*\.so: (?:file too short|invalid ELF)'
    platforms: [cpu, cuda, rocm, xpu, unknown]
    explains: [cpu-op-missing, op-missing]
    cause: >-
      vLLM only logs this, and fails later at the first op that it calls. The loader's reason is in the
      evidence.
    fix: >-
      Reinstall the build of vLLM for this platform and this torch. If a fresh install fails too, that build is
      at fault: take another release.
    commands:
      - '{right_vllm}'

  - id: extension-lacks-ops
    summary: vLLM's extension loads, and lacks ops that the worker calls
    cause: The binaries come from another release or platform than the Python code.
    fix: Reinstall vLLM.
    commands:
      - '{right_vllm}'

  - id: libnuma-missing
    probe: library libnuma.so.1
    summary: libnuma is not installed
    match:
      - 'libnuma\.so[\d.]*: cannot open|numa\.h: No such file|cannot find -lnuma'
    explains:
      - extension-does-not-load
      - cpu-op-missing
      - op-missing
      - library-missing
      - header-missing
      - link-library-missing
    cause: vLLM's CPU extension links libnuma.so.1 and does not bundle it. Without it, none of its ops exist.
    fix: >-
      Install it: libnuma1 on Debian and Ubuntu, numactl-libs on RHEL. To build from source, libnuma-dev.
    commands:
      - sudo apt-get install -y libnuma1
    cases:
      - needs:
          - 'numa\.h: No such file|cannot find -lnuma'
        summary: libnuma's development files are not installed
        cause: >-
          vLLM's CPU extension is compiled against them. A conda compiler does not look in /usr/include.
        fix: Install libnuma-dev (numactl-devel on RHEL, libnuma in conda).
        probe: ''
        commands:
          - 'sudo apt-get install -y libnuma-dev'

  - id: openmp-symbol-missing
    summary: vLLM's extension does not find its OpenMP runtime
    match:
      - '(?:symbol not found|undefined symbol).{0,40}(?:__kmpc_|GOMP_|omp_get_)'
      - 'lib(?:i?omp5?|gomp)\.so[\d.]*: cannot open|Library not loaded: \S*libomp|version `G?OMP_[\d.]+'' not found'
    explains: [extension-does-not-load, cpu-op-missing, op-missing, library-missing, undefined-symbol]
    cause: >-
      The extension was compiled against another OpenMP runtime than the one that is loaded, so it did not
      load and registered no ops.
    fix: >-
      Install the runtime (libgomp1, intel-openmp, or Homebrew's libomp), or rebuild the CPU build of vLLM
      with a compiler whose OpenMP matches torch's.

  - id: op-signature-mismatch
    probe: versions {suspect|}
    summary: vLLM's binaries are from another version than its Python code
    match:
      - '\w+::\w+\(\) (?:expected at most \d+ argument|is missing value for argument|Expected a value of type)'
      - 'Unknown keyword argument ''\w+'' for operator|Overloaded torch operator invoked from Python failed to match'
      - 'Inferred operator schema for a C\+\+ kernel|\w+\(\): incompatible function arguments'
    cause: >-
      The op exists, with other arguments than the caller passes. This follows a `git pull` without a
      rebuild, VLLM_USE_PRECOMPILED with another commit's wheel, or a kernel package of another version.
    fix: Rebuild or reinstall vLLM and its kernel packages from one version.
    cases:
      - shape: [foreign]
        summary: '{package} calls an op of another version than it was written for'
        cause: The op exists, with other arguments than it passes.
        fix: Rebuild {package}, or install its release for this vLLM and torch. {about_package|}

  - id: op-for-other-device
    summary: The op `{op}` has no kernel for {backend}
    match:
      - 'Could not run ''(?P<op>[\w:.]{1,80})'' with arguments from the ''(?P<backend>\w{1,30})'' backend'
      - 'The operator ''(?P<op>[\w:.]{1,80})'' is not currently (?:implemented|supported) (?:for|on) the (?P<backend>\w{1,10})'
      - 'Error.{0,80}?(?P<op>[\w:]{3,60}) is not supported on (?P<backend>CPU|XPU)'
      - '"(?P<op>\w{1,80})" not implemented for ''(?P<backend>Float8\w*|Char|Byte)\'''
    cause: >-
      The extension was built for another device, or this model or quantisation has no kernel on this one.
    fix: >-
      Install the build for this device. If it is the right one, use an unquantised model, or a release that
      supports this one here.

  - id: op-registered-twice
    summary: Two libraries register the same torch ops
    match:
      - 'Only a single TORCH_LIBRARY can be used|Tried to register an operator .{0,400}multiple times'
    cause: Two builds of one extension are loaded, such as files left by an earlier install.
    fix: Uninstall the package, delete what is left of its folder, and install it again.

  - id: import-fails
    probe: import {module}
    kind: wrapper
    summary: >-
      {module} can't be imported
    match:
      - 'pdctl probe: import of (?P<module>\w+) (?:failed|crashed)'
    cause: Doctor imported it in the engine's Python, and that did not succeed.
    fix: See the whole error, and reinstall the package that it names.

  - id: compile-fails
    kind: wrapper
    summary: 'torch.compile could not compile the model: {message}'
    match:
      - 'BackendCompilerFailed|InductorError|torch\._dynamo\.exc\.\w+'
    cause: >-
      If the message names a file or a program, that is the reason. Otherwise the graph holds an op that this
      torch or this backend can't trace, or the compile cache is from another version.
    fix: >-
      Start with `--enforce-eager`. To keep compiling, install the torch that this vLLM requires, and delete
      ~/.cache/vllm/torch_compile_cache.

  - id: import-slow
    severity: warning
    summary: Importing {module} did not end in time
    match:
      - 'pdctl probe: import of (?P<module>[\w.]+) did not end'
    cause: >-
      That shows no fault in the package. A loaded machine or a cold network filesystem is the usual reason; a
      device driver that hangs is a rarer one.
    fix: Run doctor again when the machine is less busy. The command shows which import is slow.
    commands:
      - '{python} -X importtime -c ''import torch'''

  - id: compile-cache-damaged
    summary: torch.compile's cache is damaged, or is another version's
    match:
      - 'pickle data was truncated|Bytes object is corrupted|EOFError: Ran out of input|UnpicklingError'
    needs:
      - 'torch_compile_cache|_inductor/|vllm/compilation/|Bytes object is corrupted'
    cause: A start was cut short while it wrote there, or several engines wrote at once.
    fix: Delete ~/.cache/vllm/torch_compile_cache, and give each engine a VLLM_CACHE_ROOT of its own.

  - id: cpu-mamba2-prefix-cache
    summary: vLLM's CPU code for Mamba2 fails with prefix caching
    match:
      - 'IndexError: index \d+ is out of bounds for dimension 0'
    needs:
      - 'varlen_states\[last_chunk_indices_p\]'
    cause: A prompt longer than one block needs a state from mid-prompt, which the CPU kernel does not return.
    fix: Start vLLM with `--no-enable-prefix-caching`.
