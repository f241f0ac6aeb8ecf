source: CUDA's, NVML's, NCCL's and ROCm's errors, torch.cuda, and public reports.
rules:
  - id: nvidia-driver-too-old
    platforms: [cuda, unknown]
    summary: The NVIDIA driver is older than this build's CUDA needs
    match:
      - 'NVIDIA driver on your system is too old|driver version is insufficient for CUDA runtime|cudaErrorInsufficientDriver|unsatisfied condition: cuda>='
      - 'PTX was compiled with an unsupported toolchain|cudaErrorUnsupportedPtxVersion|undefined symbol: (?:cu[A-Z]|nvml)\w+|API call is not supported in the installed CUDA driver'
      - 'NVMLError_FunctionNotFound|named symbol not found.{0,40}cudaGetDeviceCount'
    explains: [no-platform, undefined-symbol, gpu-not-visible, nccl-failed]
    cause: >-
      CUDA 13 needs driver 580, and CUDA 12 needs 525; kernels that ship as PTX need a driver as new as
      their toolkit. PyPI's default wheels are built for CUDA 13 from torch 2.11 and vLLM 0.20.
    fix: >-
      Upgrade the driver, or install torch and vLLM built for an older CUDA (such as the cu129 wheels or
      image). On a data-centre GPU, NVIDIA's cuda-compat package also works.

  - id: driver-parts-mismatch
    platforms: [cuda, unknown]
    summary: The driver's libraries and its kernel module differ
    match:
      - 'Driver/library version mismatch|Error 80[34]\b|unsupported display driver / cuda driver combination|forward compatibility was attempted|NVMLError_LibRmVersionMismatch'
    explains: [no-platform, gpu-not-visible]
    cause: >-
      The driver was upgraded without a reboot; or the image's cuda-compat library hides the host's, and is
      older than it or does not support this GPU.
    fix: >-
      Reboot after a driver upgrade. In a container, take /usr/local/cuda/compat off the library path and
      out of /etc/ld.so.conf.d.

  - id: fabric-manager-down
    platforms: [cuda, unknown]
    summary: NVIDIA's fabric manager is not running
    match:
      - 'Error 802\b|system not yet initialized'
    explains: [gpu-not-visible]
    cause: On a host with NVSwitch, CUDA starts only when a fabric manager of the driver's own version runs.
    fix: Install that version, and start it.
    commands:
      - sudo systemctl enable --now nvidia-fabricmanager

  - id: nvidia-driver-missing
    probe: device cuda
    summary: No NVIDIA driver is visible
    match:
      - '(?:libcuda|libnvidia-ml)\.so(?:\.1)?: cannot open|Found no NVIDIA driver|NVML Shared Library Not Found|NVMLError_(?:DriverNotLoaded|LibraryNotFound)'
      - 'couldn''t communicate with the NVIDIA driver|could not select device driver|CUDA driver is a stub library'
      - 'NVIDIA Driver was not detected|No supported GPU\(s\) detected|libnvidia-ml\.so\S*.{0,30}(?:not found|load library failed)'
    platforms: [cuda, unknown]
    explains: [no-platform, library-missing, extension-does-not-load, op-missing]
    cause: >-
      This is the CUDA build of vLLM. Either the container was started without the GPU, or the driver is not
      installed, or the host has no NVIDIA GPU and needs another build.
    fix: >-
      With a GPU, start the container with `--gpus all` (it needs the NVIDIA Container Toolkit), and check
      `nvidia-smi`. Without one, install the CPU build: `pdctl install --platform cpu`.

  - id: cuda-build-on-other-host
    blames_vllm: true
    summary: This is the CUDA build of vLLM, on a {platform} set-up
    match:
      - '(?:libcuda\.so\.1): cannot open|Found no NVIDIA driver'
    platforms: [cpu, xpu, rocm]
    explains: [no-platform, library-missing, extension-does-not-load, op-missing, cpu-op-missing]
    cause: >-
      PyPI's `vllm` needs NVIDIA's driver, and has no kernels for any other device. No flag changes that.
    fix: Install the build for this platform.
    commands:
      - '{right_vllm}'

  - id: gpu-not-visible
    probe: device {platform|cuda}
    platforms: [cuda, rocm, cpu, unknown]
    kind: symptom
    summary: The GPU can't be used from this process
    match:
      - 'No (?:CUDA|HIP) GPUs are available|no (?:CUDA|ROCm)-capable device is detected|CUDA (?:unknown error|driver initialization failed)|Unexpected error from cudaGetDeviceCount|Failed to initialize NVML|NVMLError_(?:Unknown|NoPermission|GpuIsLost)'
      - 'device\(s\) is/are busy or unavailable|pdctl probe: torch sees no (?:cuda|rocm) device|Unable to open /dev/kfd|AMDSMI_STATUS_(?:DRIVER_NOT_LOADED|NO_PERM)'
      - 'Error (?:500|304|101|100|999): |CUDA error: initialization error|HSA_STATUS_ERROR_OUT_OF_RESOURCES'
      - 'CUDA (?:driver )?error: unknown error'
      - 'no GPUs found!'
    explains: [no-platform]
    cause: >-
      The visible-devices variable is empty or wrong, the container lacks the device or lost it at a cgroup
      reload, the card is in exclusive mode, or the driver is in a bad state. Under WSL, Windows' driver or
      WSL itself may be too old.
    fix: >-
      Check `nvidia-smi` or `rocm-smi` where vLLM runs, and CUDA_VISIBLE_DEVICES. Restart the container, or
      reload nvidia_uvm. ROCm needs /dev/kfd, /dev/dri, and the groups video and render.
    cases:
      - platforms: [rocm]
        cause: >-
          The container lacks the AMD devices, the user may not open them, or HIP_VISIBLE_DEVICES names none.
        fix: >-
          Pass /dev/kfd and /dev/dri, join the groups video and render, and check `rocm-smi` where vLLM runs.
      - settings:
          - 'CUDA_VISIBLE_DEVICES=(?:-1)?$'
        cause: CUDA_VISIBLE_DEVICES hides every GPU.
        fix: Unset it, or name a GPU.
        commands:
          - 'unset CUDA_VISIBLE_DEVICES'

  - id: kernel-image-missing
    summary: This build has no kernels for {gpu|this GPU}
    match:
      - 'no kernel image is available|is not compatible with the current PyTorch installation|cudaErrorNoKernelImageForDevice'
      - 'invalid device function|hipErrorNoBinaryForGpu|device kernel image is invalid|Cannot read \S*TensileLibrary|Unsupported gpu architecture'
      - 'HSA_STATUS_ERROR_INVALID_ISA|CUBLAS_STATUS_ARCH_MISMATCH|does not include kernels for this GPU'
      - 'hipErrorInvalidDeviceFunction|rocBLAS error: Could not (?:load|initialize Tensile)'
    cause: >-
      The wheel or the image was not compiled for this GPU's compute capability: the card is older than it
      supports, or newer than its CUDA or ROCm.
    fix: >-
      Use a build that covers the card (Blackwell needs CUDA 12.8 or later), or build from source with
      TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH set for it.
    cases:
      - platforms: [rocm]
        cause: The build was not compiled for this card's gfx architecture.
        fix: Use an image that covers the card, or build with PYTORCH_ROCM_ARCH set for it.
      - needs:
          - 'sm_1[02]\d\w? is not compatible|RTX 50\d0|RTX PRO \d+ Blackwell|NVIDIA G?B[123]0+\b'
        cause: The card is a Blackwell, and this torch, vLLM or add-on has no kernels for it.
        fix: Install a current vLLM and torch, built for CUDA 12.8 or later.
      - needs:
          - 'sm_[567][0-2] is not compatible|Tesla (?:P\d+|V100|M\d0)|GTX 10\d0'
        cause: The card is older than this build supports.
        fix: >-
          Use an older release or CUDA variant that still covers it, or build from source with
          TORCH_CUDA_ARCH_LIST set for it.

  - id: gpu-too-old-for-feature
    ruled_out_by: ['gpu=.*(?:RTX 50\d0|Blackwell|\bG?B[123]0+\b)']
    platforms: [cuda, rocm, unknown]
    summary: >-
      {gpu|This GPU} is too old for this data type, quantisation or attention backend
    match:
      - 'Bfloat16 is only supported on GPUs with compute capability|is not supported for the current GPU\. Minimum capability|Quantization scheme is not supported for the current GPU'
      - 'only supports Ampere GPUs or newer|FlashInfer requires (?:GPUs with )?sm\d|Error.{0,100}(?:requires|only supported on).{0,40}compute capability'
      - 'No valid attention backend found.*compute capability|Error: Cannot use FA version'
    explains: [attention-backend-unfit]
    cause: bfloat16 and FlashAttention need compute capability 8.0, and FP8 and FP4 need more.
    fix: Start with `--dtype half`, and use a quantisation and an attention backend that the card supports.

  - id: attention-backend-unfit
    kind: symptom
    summary: No attention backend fits this model, device and settings
    match:
      - 'No valid (?:attention|(?:CPU )?MLA prefill) backend found|is not valid for this configuration|is not supported for vit attention'
      - '--kv-cache-dtype \S+ is not supported by|does not support block.size|Head size \d+ is not supported'
      - 'Unsupported head.?(?:size|dim)|Sinks are only supported in|CPU attention configuration: head_dim'
    cause: >-
      The message gives each backend's reason: the head size, the KV cache's data type, the block size, the
      device, or a package that did not import.
    fix: >-
      Remove `--attention-backend`, `--kv-cache-dtype` and `--block-size`, or install the package that it
      names.

  - id: device-index-wrong
    summary: More devices are asked for than are visible
    match:
      - 'invalid device ordinal|World size \(\d+\) is larger than the number of available|number of required \w+ exceeds the total|local.rank \d+ is out of bounds|exceeds the number of visible|NVMLError_InvalidArgument|Duplicate GPU detected'
      - 'invalid literal for int\(\) with base 10: ''(?:GPU|MIG)-'
      - 'must be less than or equal to the number of visible devices|local_world_size \(\d+\) must be less'
      - 'device >= 0 && device < num_gpus|CUDA_VISIBLE_DEVICES is set to empty|Inconsistent GPU visibility env'
      - 'is out of range for (?:\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK|assigned_physical)|for logical device \d+ is not visible|Non-integer device ID|exceeds assigned_physical_gpu_ids|Invalid device index \d+, must be in range'
      - 'Error computing (?:assigned_physical_gpu_ids|device indices)|Error setting \w+_VISIBLE_DEVICES|Cannot provide a placement group|Current node has no \w+ available|Not enough resources to allocate|--device-ids provides \d+ devices'
    explains: [nccl-failed]
    cause: >-
      The parallel sizes multiply to more devices than this process sees, or the visible-devices variable
      names one that is not there, or names it in a form that this release can't read, such as a MIG slice's
      UUID. One process can use only one MIG slice.
    fix: Lower the parallel sizes, or make more devices visible, by their numbers.
    cases:
      - needs:
          - 'visible devices \(0\)|available \w+ \(0\)'
        summary: No device is visible
        cause: >-
          The driver is not loaded, the device nodes are not passed in, or the visible-devices variable names
          none.
        fix: >-
          Make the vendor's tool (nvidia-smi, npu-smi, rocm-smi or sycl-ls) show the devices where vLLM runs.

  - id: device-used-before-fork
    summary: The device was initialised before the workers were forked
    match:
      - 'Cannot re-initialize (?:CUDA|XPU|NPU) in forked subprocess'
    cause: A forked process can't use its parent's device context.
    fix: Start the workers afresh.
    commands:
      - export VLLM_WORKER_MULTIPROC_METHOD=spawn

  - id: rocm-libraries-missing
    probe: library {library}
    summary: ROCm's library {library} is missing
    match:
      - '(?P<library>lib(?:amdhip64|hipblas\w*|rocblas|amd_smi|rccl|hsa-runtime64|roctx64|MIOpen)\.so[\d.]*): cannot open'
    explains: [library-missing, no-platform, extension-does-not-load, op-missing]
    cause: >-
      The wheel was built for another major version of ROCm than the one installed, or ROCm is not on the
      library path.
    fix: Install the ROCm release that the wheel names, or use vLLM's ROCm image.

  - id: cuda-toolkit-missing
    platforms: [cuda, unknown]
    summary: A kernel is compiled at run time, and the CUDA toolkit is missing
    match:
      - 'Could not find nvcc|CUDA_HOME environment variable is not set|nvcc: (?:command )?not found|No such file or directory: ''\S*(?:nvcc|ninja)'''
      - 'fatal error: (?:cu(?:rand|blas|da_)\w*|nvrtc|nv/target)(?:\.h)?: No such file|cannot find -lcudart'
      - '(?:Unable to|Cannot|Failed to) find nvcc'
    explains: [header-missing, link-library-missing]
    cause: FlashInfer and DeepGEMM build kernels at first use, with nvcc and ninja.
    fix: Install the CUDA toolkit of torch's version and set CUDA_HOME, or install flashinfer-jit-cache.

  - id: gpu-fault
    kind: symptom
    summary: The GPU faulted
    match:
      - 'illegal memory access|illegal instruction was encountered|unspecified launch failure|uncorrectable (?:ECC|NVLink) error|fallen off the bus|NVRM: Xid|Memory access fault by GPU'
      - 'device-side assert triggered'
    cause: >-
      A kernel has a bug for this model, shape or card; or, where the kernel's log shows ECC or bus errors,
      the hardware is failing.
    fix: >-
      Look for Xid lines in `dmesg`. Try `--enforce-eager` and another attention backend;
      CUDA_LAUNCH_BLOCKING=1 finds the kernel.
    cases:
      - needs:
          - 'device-side assert triggered'
        summary: A kernel was given an index that is out of range
        cause: Most often a token id is outside the vocabulary, or a position is beyond the model's limit.
        fix: >-
          Use the model's own tokenizer, and keep `--max-model-len` within its limit. CUDA_LAUNCH_BLOCKING=1
          finds the kernel.

  - id: nccl-failed
    heading: true
    kind: symptom
    summary: NCCL could not connect the ranks
    match:
      - 'NCCL error|nccl(?:System|Internal|UnhandledCuda|Remote)Error|Watchdog caught collective operation timeout'
    cause: >-
      Its own message says little. The usual causes are a small /dev/shm, peer access that the host's IOMMU
      or ACS blocks, the wrong network interface, or a rank that died first.
    fix: >-
      Run with NCCL_DEBUG=INFO to see the reason. Give the container `--ipc=host`, and try
      NCCL_P2P_DISABLE=1 and NCCL_SOCKET_IFNAME.
    cases:
      - needs:
          - 'Watchdog caught collective operation timeout'
        summary: A collective timed out
        cause: >-
          One rank never joined it: that rank died, hangs or took another path.
        fix: >-
          Read the other ranks' logs for an earlier error. On one host, try NCCL_P2P_DISABLE=1, and add
          `--disable-custom-all-reduce`.

  - id: device-permission
    summary: This user may not open the accelerator
    match:
      - 'Permission denied.{0,10}/dev/(?:dri|kfd|nvidia|davinci)|/dev/(?:dri|kfd|nvidia|davinci)\S*.{0,20}Permission denied'
    explains: [gpu-not-visible, xpu-not-visible, npu-not-accessible, no-platform]
    cause: The device node belongs to a group that the user is not in.
    fix: Join the group and log in again. For a container, use `--group-add` with the host's group id.
    commands:
      - sudo usermod -aG {group|render} "$USER"

  - id: device-node-missing
    summary: The accelerator is on the bus, and its device node is missing
    explains: [gpu-not-visible, xpu-not-visible, npu-not-accessible]
    cause: A container sees the host's devices in /sys even when they are not passed in.
    fix: >-
      Pass the device in: `--gpus all`, or `--device` for each node.

  - id: kernel-build-fails
    kind: wrapper
    summary: A kernel could not be compiled at run time
    match:
      - 'Ninja build failed|ninja: build stopped|NVCC compilation failed'
    explains: [subprocess-failed]
    cause: >-
      The compiler's own message stands near this. Usually the CUDA toolkit is of another version than
      torch's, or too old for the GPU, or the compiler was killed for lack of memory.
    fix: >-
      Point CUDA_HOME at a toolkit of torch's version, lower MAX_JOBS, and delete ~/.cache/flashinfer; or
      install flashinfer-jit-cache.

  - id: gpu-peer-access-fails
    summary: One GPU can't open another's memory
    match:
      - 'custom_all_reduce\w*\.cuh?:\d+|peer access is not supported between|hipIpc(?:Get|Open)MemHandle failed|peer mapping resources exhausted'
    explains: [nccl-failed]
    cause: >-
      The driver claims peer access that the PCIe path, the IOMMU or the virtual machine does not give.
      Expandable segments can't be shared either.
    fix: >-
      Start with `--disable-custom-all-reduce` and NCCL_P2P_DISABLE=1, and unset PYTORCH_CUDA_ALLOC_CONF. On
      ROCm, try the other value of HSA_ENABLE_IPC_MODE_LEGACY.

  - id: gpu-feature-withheld
    platforms: [cuda, rocm, unknown]
    summary: The driver does not offer a feature here
    match:
      - 'CUDA (?:driver )?error: operation not supported(?:$|[^ ]| +[^o ])|UVA is not available|NVMLError_NotSupported|NVML_SUCCESS == '
      - 'CUDA driver error: device not ready'
      - 'pinned.{0,80}operation not supported'
    cause: >-
      A vGPU, a MIG slice, WSL or a board with unified memory lacks parts of NVML, of pinned memory or of
      virtual memory management. On a MIG slice, running out of memory looks the same.
    fix: >-
      Unset PYTORCH_CUDA_ALLOC_CONF, turn sleep mode and offloading off, lower `--gpu-memory-utilization`,
      and upgrade vLLM. On a vGPU, enable unified memory.

  - id: cuda-library-call-fails
    kind: symptom
    summary: cuBLAS or cuDNN refused a call
    match:
      - 'CUBLAS_STATUS_(?:INVALID_VALUE|NOT_INITIALIZED|NOT_SUPPORTED|EXECUTION_FAILED|INTERNAL_ERROR)|CUDNN_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR|SUBLIBRARY_LOADING_FAILED)'
    cause: >-
      Either a system CUDA on LD_LIBRARY_PATH is mixed with torch's own libraries, or the GPU has no memory
      left for the library's workspace, or an earlier kernel faulted.
    fix: >-
      Take the system's CUDA off LD_LIBRARY_PATH. If that does not help, lower `--gpu-memory-utilization`.
    commands:
      - 'unset LD_LIBRARY_PATH'

  - id: pynvml-clash
    summary: The package pynvml hides nvidia-ml-py
    match:
      - 'module ''pynvml'' has no attribute|You are using a deprecated .pynvml. package'
    explains: [no-platform]
    cause: Both install a module of that name, and vLLM needs the one from nvidia-ml-py.
    fix: Keep only that one.
    commands:
      - '{uninstall} pynvml'
      - '{reinstall} nvidia-ml-py'

  - id: nvlink-multicast-fails
    platforms: [cuda, unknown]
    survivable: true
    summary: NCCL can't use NVLink's multicast (NVLS)
    match:
      - 'nvls\.cc:\d+ NCCL WARN|Failed to bind NVLink SHARP'
    explains: [nccl-failed]
    cause: >-
      The fabric manager is not running, or was restarted without a reset of the GPUs, or this virtual
      machine has only a part of the fabric.
    fix: Reset the GPUs and restart the fabric manager, or turn NVLS off.
    commands:
      - 'export NCCL_NVLS_ENABLE=0'

  - id: graph-capture-fails
    kind: symptom
    summary: An operation can't be recorded in a CUDA graph
    match:
      - 'operation not permitted when stream is capturing|previous error during capture|(?:cuda|hip)ErrorStreamCapture\w+'
    cause: A kernel, a collective or a plugin waits for the device while a graph is being captured.
    fix: Start with `--enforce-eager`, or with `-cc.cudagraph_mode=PIECEWISE`.

  - id: rocm-kernel-files-unreadable
    summary: hipBLASLt can't load its kernel files
    match:
      - 'rocblaslt error: (?:Could not load|Cannot read)'
    explains: [kernel-image-missing]
    cause: This build has none for the card, or the ranks have reached the limit on open files.
    fix: If the file exists, raise `ulimit -n`. Otherwise set TORCH_BLAS_PREFER_HIPBLASLT=0.
