source: Level Zero's ze_api.h, torch.xpu, oneCCL, vLLM's platforms/xpu.py, and public reports.
platforms: [xpu, cpu, unknown]  # vLLM may fall back to the CPU where it finds no card
rules:
  - id: xpu-not-visible
    probe: device xpu
    fatal_warning: true
    summary: torch sees no Intel GPU
    match:
      - 'XPU device count is zero|No XPU devices are available|No device of requested type available|Can''t initialize Level Zero|ZE_RESULT_ERROR_UNINITIALIZED|zeInit.{0,40}(?:failed|78000001)'
      - 'pdctl probe: torch sees no xpu device'
      - 'Number of dpcpp devices should be greater than zero|The device index is out of range|PI_ERROR_DEVICE_NOT_FOUND|No platforms found'
    explains: [triton-disabled, no-platform, triton-no-driver, level-zero-error]
    cause: >-
      One link is missing: oneAPI's environment is not loaded, /dev/dri is not passed in or is closed to
      this user, ZE_AFFINITY_MASK names no card, or the compute runtime is absent or older than the card.
    fix: >-
      If the image has oneAPI, source its setvars.sh before vLLM starts. Pass `--device /dev/dri`, join the
      render group, and install a current libze-intel-gpu1.
    commands:
      - ls -l /dev/dri; sycl-ls

  - id: oneapi-mismatch
    summary: >-
      {library|A library} of oneAPI is missing, or is of another release
    match:
      - '(?P<library>lib(?:sycl|mkl_\w+|ur_\w+|ccl|pti\w*|svml|imf|intlc|umf|mpi|fabric|ze_loader|OpenCL|dnnl)\.so[\d.]*): (?:cannot open|undefined symbol|version)'
      - 'version .LIBUR_LOADER|undefined symbol: (?:_ZNK?4sycl|_ZN3ccl|ur[A-Z]\w+|ze[A-Z]\w+)'
    explains:
      - library-missing
      - undefined-symbol
      - extension-does-not-load
      - op-missing
      - no-platform
      - import-fails
    cause: >-
      An XPU torch is built against one oneAPI release, and its wheels bring that runtime. Here the runtime
      is not on the library path, or a system oneAPI of another release comes first.
    fix: >-
      Use the torch XPU build that matches the installed oneAPI, or vLLM's XPU image. With pip's runtime,
      don't source a system setvars.sh; with a build from source, do. libze_loader comes from the package
      libze1.

  - id: xpu-packages-missing
    summary: A package of the XPU build is missing
    match:
      - 'No module named ''(?P<module>vllm_xpu_kernels|intel_extension_for_pytorch|oneccl_bindings_for_pytorch)'
      - 'xccl is not enabled in this torch build|Distributed package doesn''t have XCCL|name ''ipex'' is not defined'
      - 'No backend type associated with device type xpu'
    platforms: [xpu, unknown]
    explains: [module-missing, no-platform, op-missing]
    cause: >-
      vLLM's XPU build needs its kernel package, and a torch with XCCL, in the versions of its
      requirements/xpu.txt.
    fix: Install the XPU build as a whole, or use the image vllm/vllm-openai-xpu.
    commands:
      - pdctl install --platform xpu

  - id: dri-by-path-missing
    summary: oneCCL can't open the cards through /dev/dri/by-path
    match:
      - 'opendir failed: could not open device directory|(?:init|fill)_device_fds'
    explains: [oneccl-failed]
    cause: >-
      oneCCL lists /dev/dri/by-path and opens every card in it. `--device` does not bring that folder into a
      container, or brings only some of the cards.
    fix: Add `-v /dev/dri/by-path:/dev/dri/by-path`, and pass all of /dev/dri.

  - id: xpu-peer-access-fails
    summary: One Intel GPU can't open another's memory
    match:
      - 'ze(?:MemOpenIpcHandle|MemGetIpcHandle)|mem_to_ipc_handle'
    needs:
      - 'error|fail|exception'
    explains: [oneccl-failed, level-zero-error]
    cause: >-
      oneCCL shares buffers between cards through Level Zero IPC. That fails where the kernel and the
      compute runtime don't fit together, or the PCIe path does not allow peer access.
    fix: >-
      Upgrade the kernel and the compute runtime together. Try CCL_TOPO_P2P_ACCESS=0 and
      CCL_ZE_IPC_EXCHANGE=sockets, or use pipeline parallelism or a replica for each card.

  - id: oneccl-failed
    heading: true
    kind: symptom
    summary: oneCCL could not connect the ranks
    match:
      - 'CCL_ERROR|oneCCL: \S+ .{0,60}EXCEPTION|failed to initialize ATL'
    cause: >-
      Its transport did not start: libfabric's providers are not found, /dev/shm is too small, or two
      installs of oneCCL are mixed.
    fix: >-
      Load the environment of the oneCCL that torch uses, set CCL_ATL_TRANSPORT=ofi and FI_PROVIDER=tcp, and
      give the container `--ipc=host`.

  - id: xpu-out-of-memory
    summary: The Intel GPU ran out of memory or resources
    match:
      - 'XPU out of memory|(?:UR|ZE|PI)_(?:RESULT_)?ERROR_OUT_OF_(?:DEVICE_MEMORY|RESOURCES|HOST_MEMORY)|\b0x70000003\b'
      - 'can ?not allocate memory block with size larger than 4GB'
      - 'Allocation is out of device memory'
    explains: [level-zero-error]
    cause: >-
      The weights, the KV cache and the activations don't fit, or one allocation is above the card's limit.
      Between cards, the driver gives the same code for a refused peer copy.
    fix: >-
      Lower `--gpu-memory-utilization`, `--max-model-len` and `--max-num-batched-tokens`, or use a smaller
      or quantised model.

  - id: xpu-device-lost
    summary: The Intel GPU hung, and the driver reset it
    match:
      - '_ERROR_DEVICE_LOST|\b0x70000001\b|xe \S+ .{0,60}(?:Engine reset|Timedout job)|GPU HANG|Abort was called at \d+ line'
    explains: [level-zero-error, oneccl-failed]
    cause: >-
      A kernel faulted or ran too long. It is usually a fault in the kernel driver, the firmware or the
      compute runtime; memory pressure and traffic between cards bring it out.
    fix: >-
      Read the kernel's log, and update the kernel, the GuC firmware and the compute runtime. Meanwhile try
      `--enforce-eager` and a lower `--gpu-memory-utilization`.
    commands:
      - sudo dmesg | grep -E 'xe |i915'

  - id: xpu-graph-fails
    summary: An operation can't be recorded in an XPU graph
    match:
      - 'ext_oneapi_get_graph|do(?:es)? not support sycl_graph|(?:SYCL|XPU) ?graph.{0,60}(?:not supported|failed)|(?:cannot|can not) be (?:called|used).{0,60}(?:command graph|recording)'
    explains: [oneccl-failed, level-zero-error]
    cause: >-
      Graph capture records every operation of a step, and oneCCL's collectives and some kernels don't support
      that in this release.
    fix: Start with `--enforce-eager`, or use one card for each engine.

  - id: xpu-feature-unsupported
    summary: This Intel GPU or its driver lacks a feature that vLLM uses
    match:
      - 'doesn''t support querying the available free memory|Only XE2|XE2 cutlass kernel|Required aspect \w+ is not supported|_ERROR_UNSUPPORTED_FEATURE'
      - 'Unsupported gpu_arch|SYCL (?:kernel|feature).{0,60}not supported|was built for 1 devices|could not create an engine|No kernel named \S+ was found'
      - 'FP64 data type is unsupported|Double type is not supported on this platform|Unsupported (?:XPU )?(?:device )?architecture.{0,30}(?:xe|XPU)|Error: Current platform can NOT'
    explains: [level-zero-error]
    cause: >-
      The kernels are built for recent discrete cards (Battlemage and Max). Integrated and older GPUs, and
      old drivers, lack parts of what they need.
    fix: >-
      Update the compute runtime. Try `--attention-backend TRITON_ATTN` and `--dtype half`, or use a
      supported card.

  - id: level-zero-error
    heading: true
    kind: symptom
    summary: Level Zero reported an error
    match:
      - '(?:UR|ZE)_RESULT_ERROR_\w+|PI_ERROR_\w+|Error: UR (?:error|backend failed)|Native API failed|Triton Error \[ZE\]'
      - '\bze[A-Z]\w+.{0,60}(?:0x)?7[08][0-9a-f]{6}\b'
    cause: >-
      The GPU runtime refused a call. Most often the compute runtime, the kernel driver and torch's oneAPI
      don't fit one another.
    fix: Update the compute runtime, or use vLLM's XPU image. UR_L0_DEBUG=1 shows the call.
