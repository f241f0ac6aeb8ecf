source: vllm-ascend's installation guide and version table, CANN's error codes, and public reports.
platforms: [ascend, cpu, unknown]  # torch is a CPU build on Ascend
rules:
  - id: cann-libraries-missing
    summary: CANN's libraries are not on the library path
    match:
      - 'lib(?:hccl|ascendcl|ascend_protobuf|acl_\w+|ge_\w+|graph\w*|opapi|nnopbase|runtime|c_sec|msprofiler|platform|register)\.so[\d.]*: cannot open'
      - 'No module named ''(?:tbe|te|acl)''|ASCEND_(?:HOME|OPP|TOOLKIT)_(?:PATH|HOME).{0,30}not (?:set|exist|found)'
    explains: [no-platform, library-missing, module-missing, import-fails, torch-npu-broken, npu-init-fails]
    cause: >-
      torch_npu can't load without the CANN toolkit, and vLLM then finds no platform. Replacing PYTHONPATH,
      rather than adding to it, has the same effect.
    fix: Source the toolkit's environment before vLLM starts.
    commands:
      - source /usr/local/Ascend/ascend-toolkit/set_env.sh

  - id: nnal-missing
    summary: NNAL's ATB library is missing, or is of another version
    match:
      - 'libatb\w*\.so: cannot open|undefined symbol: _ZN3atb|check.{0,40}nnal package'
      - '/nnal/\S*\.so: undefined symbol|undefined symbol: _ZNK?\d+(?:Mki|AsdOps|AtbOps)|lib(?:mki|asdops|lcal)\w*\.so: cannot open'
    explains: [no-platform, library-missing, undefined-symbol, import-fails, torch-npu-broken]
    cause: >-
      ATB comes in the NNAL package, which is installed apart from the toolkit and must have the same
      version.
    fix: Install the NNAL that matches CANN, and source its environment.
    commands:
      - source /usr/local/Ascend/nnal/atb/set_env.sh

  - id: npu-driver-not-mounted
    summary: The Ascend driver's libraries are not visible
    match:
      - 'lib(?:ascend_hal|drvdsmi_host|dcmi)\.so: cannot open|npu-smi: (?:command )?not found|No such file or directory: ''npu-smi'''
    explains: [no-platform, library-missing, import-fails, torch-npu-broken]
    cause: They belong to the host's driver, so a container has them only if they are mounted.
    fix: >-
      Mount /usr/local/Ascend/driver, /usr/local/dcmi and npu-smi into the container, and put the driver's
      lib64 folders on the library path.
    commands:
      - export LD_LIBRARY_PATH=/usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common:$LD_LIBRARY_PATH

  - id: mooncake-library-missing
    platforms: []
    summary: Mooncake's library {library} is not on the library path
    match:
      - '(?P<library>(?:lib)?(?:ascend_transport\w*|transfer_engine|mooncake\w*)\.so): cannot open'
    explains: [library-missing]
    cause: >-
      Mooncake installs it in /usr/local/lib, or beside its Python package, where the loader does not look.
    fix: Add that folder to the library path.
    commands:
      - export LD_LIBRARY_PATH=/usr/local/lib:/usr/local/lib64:$LD_LIBRARY_PATH

  - id: torch-npu-mismatch
    probe: versions torch-npu
    summary: torch_npu does not fit this torch
    match:
      - 'torch_npu\S*\.so: undefined symbol: _ZN?K?\d+(?:c10|at|torch)|module ''torch_npu[\w.]*'' has no attribute'
      - '''(?:npu|atb)'' object has no attribute'
    explains: [extension-abi, undefined-symbol, no-platform, op-missing, torch-npu-broken, import-fails]
    cause: >-
      torch_npu is built for one release of torch, and vllm-ascend for one torch_npu. Installing vLLM after
      vllm-ascend replaces torch.
    fix: >-
      Install vLLM first and vllm-ascend after it, so that torch and torch_npu have the versions that
      vllm-ascend pins.

  - id: torch-npu-broken
    kind: symptom
    summary: torch_npu is missing, or did not load
    match:
      - 'No module named ''torch_npu''|Failed to load the backend extension: torch_npu|Failed to import torch_npu|module ''torch'' has no attribute ''npu'''
    explains: [module-missing, no-platform, torch-api-mismatch]
    cause: >-
      Without it, torch has no NPU device. It needs CANN's environment, and the torch of the same version.
    fix: Install the torch_npu that vllm-ascend pins, source CANN's set_env.sh, and see whether it imports.
    commands:
      - '{python} -c ''import torch, torch_npu'''

  - id: vllm-ascend-mismatch
    summary: vllm-ascend does not fit this vLLM
    match:
      - 'InvalidVersion|Invalid vllm version'
    platforms: [ascend]
    explains: [interface-mismatch]
    cause: >-
      The plugin patches vLLM's inner modules, so each release works with the vLLM of the same number only.
    fix: >-
      Install the same release of both, vLLM first. For a build from source, set VLLM_VERSION to that
      release.
    commands:
      - '{install} vllm=={matching}''.*'''

  - id: vllm-ascend-missing
    summary: vllm-ascend is not installed
    match:
      - 'No module named ''vllm_ascend'''
    explains: [module-missing, no-platform]
    cause: vLLM reaches Ascend NPUs only through this plugin.
    fix: Install the release with vLLM's own number.
    commands:
      - '{install} vllm-ascend=={vllm}'

  - id: vllm-ascend-not-shown
    severity: info
    summary: This text can't show whether vllm-ascend is installed
    cause: >-
      vLLM's own report does not list the plugin, without which no NPU is used. A torch that ends in +cpu is
      normal on Ascend.
    fix: Check that it is there, with the same number as vLLM.
    commands:
      - '{python} -m pip show vllm-ascend'

  - id: ascend-kernels-not-built
    summary: vllm-ascend's own kernels are missing
    match:
      - 'No module named ''vllm_ascend\.(?:vllm_ascend_C|_build_info)|cannot import name ''_build_info''|''_C_ascend'' object has no attribute|libvllm_ascend_kernels\.so: cannot open'
    explains: [op-missing, library-missing, vllm-ascend-mismatch, extension-does-not-load]
    cause: The plugin was installed without compiling them, or a source checkout hides the installed package.
    fix: >-
      Reinstall vllm-ascend with CANN's environment loaded, COMPILE_CUSTOM_KERNELS=1 and the right
      SOC_VERSION.

  - id: cann-op-missing
    summary: CANN lacks the operator {op|that was called}
    match:
      - '(?P<op>aclnn\w{1,80}) or \w+ not in libopapi\.so'
      - 'does not has any binary|error (?:code|no) is 561103|Parse dynamic kernel config fail|undefined symbol: (?:acl|Hccl|_ZN2ge)\w+'
      - '(?:ascend-toolkit|/cann)\S*\.so: undefined symbol'
    explains: [npu-call-failed, undefined-symbol]
    cause: >-
      CANN is older than this vllm-ascend needs; or its kernels package for this chip is not installed; or
      the operator is one of vllm-ascend's own, and was not built or is not on ASCEND_CUSTOM_OPP_PATH.
    fix: >-
      Install the CANN toolkit, kernels and NNAL that vllm-ascend's version table names, and reinstall
      vllm-ascend; or use its image for this chip.

  - id: wrong-ascend-chip
    summary: The build, the data type or the feature is for another Ascend chip
    match:
      - 'Unsupported soc.?version|soc.?version.{0,60}(?:not support|invalid|unsupported|does not match)|Current device type: \S+ does not match|Could not determine chip type|Can not support soc_version'
      - 'DT_BFLOAT16.{0,80}(?:not|should be in)|not (?:implemented for|support).{0,30}DT_BFLOAT16'
      - 'RopeOperation setup failed|Current device type.{0,60}not|set env .?SOC_VERSION|Undefined soc_version'
    explains: [npu-call-failed, cann-op-missing]
    cause: >-
      vllm-ascend and CANN's kernels are built for one family: A2, A3 or 310P. The 310P has no bfloat16.
    fix: >-
      Use the image for this chip, or rebuild with its SOC_VERSION. On a 310P, start with `--dtype float16
      --enforce-eager`.

  - id: npu-not-accessible
    summary: The NPU can't be opened
    match:
      - 'error code is (?:507899|507033|107001|507008)|drv(?:Err|Ret\w*)=(?:87|4)\b|dcmi (?:model|module) initialized failed|because the device is used|Invalid device ID|get platform info failed'
      - 'pdctl probe: torch sees no ascend device|aclInit.{0,40}(?:failed|error code)'
      - 'NPU card health status is not OK|[Ff]ailed to (?:get|obtain).{0,20}(?:soc.?version|device count)|DrvMngGetConsoleLogLevel failed.{0,40}libascend|Can.t get ascend_hal device count'
    needs:
      - 'npu|acl|ascend|dcmi|drv'
    platforms: [ascend, unknown]
    explains: [npu-call-failed, no-platform, device-index-wrong]
    cause: >-
      Its device nodes or the driver are not passed in, another container holds it, or
      ASCEND_RT_VISIBLE_DEVICES names a card that is not there. Ids count from 0 inside a container.
    fix: >-
      Pass /dev/davinciN, davinci_manager, devmm_svm and hisi_hdc, mount the driver, and stop any other
      container that uses the card.
    commands:
      - npu-smi info

  - id: npu-init-fails
    summary: CANN's operator compiler did not start
    match:
      - 'AclSetCompileopt.{0,100}500001|Failed to import Python module|GEInitialize failed|Failed to initialize TeConfigInfo'
    explains: [npu-call-failed, module-missing]
    cause: >-
      It runs in Python, and a module that it needs is missing or does not fit: CANN's own, when PYTHONPATH
      was replaced, or decorator, scipy, attrs and psutil, or a NumPy below 2.
    fix: Source CANN's set_env.sh, keep its PYTHONPATH, and install the module that the log names.
    commands:
      - '{install} decorator attrs psutil scipy sympy'

  - id: npu-out-of-memory
    summary: The NPU ran out of memory
    match:
      - 'NPU out of memory|error code is 207001|\bEL0004\b'
    explains: [npu-call-failed, hccl-failed]
    cause: >-
      The weights, the KV cache, graphs and HCCL's buffers don't fit together, or another process holds the
      card.
    fix: >-
      Lower `--gpu-memory-utilization`, `--max-model-len` or `--max-num-batched-tokens`, or use more cards.
      PYTORCH_NPU_ALLOC_CONF=expandable_segments:True reduces fragmentation.

  - id: npu-streams-exhausted
    summary: Graph capture ran out of NPU streams
    match:
      - 'error code is 207008|\bEL0009\b|stream resources are insufficient|Insufficient_Stream_Resources|alloc sq cq fail'
    explains: [npu-call-failed, hccl-failed]
    cause: >-
      Each captured batch size takes streams for every layer and collective, and a card has a fixed number.
    fix: >-
      Capture fewer sizes (cudagraph_capture_sizes), set HCCL_OP_EXPANSION_MODE=AIV, or use
      `--enforce-eager`.

  - id: hccl-failed
    kind: symptom
    heading: true
    summary: HCCL could not connect the NPUs
    match:
      - 'HCCL function error|ERR02200|Hccl\w+ fail|\bE[IJ]00\d\d\b|hccl error'
    explains: [npu-call-failed]
    cause: >-
      The ranks can't reach one another: HCCL_IF_IP or HCCL_SOCKET_IFNAME is wrong, the cards have no
      addresses (/etc/hccn.conf) or differ in their TLS setting, or a process of an earlier run still holds
      HCCL's port. A time-out can also mean that another rank died first.
    fix: >-
      End leftover workers, set HCCL_IF_IP and the three *_SOCKET_IFNAME variables on each host, mount
      /etc/hccn.conf, and test the links with hccn_tool.

  - id: npu-addresses-missing
    degrades: true
    summary: The NPUs' own addresses are not known here
    match:
      - 'device.ip.? is not set correctly|hccn\.conf.{0,40}(?:not|No such)|No such file.{0,40}(?:hccn\.conf|ranktable)'
    explains: [hccl-failed, ascend-transfer-fails, mooncake-fails, npu-call-failed, output-garbage]
    cause: >-
      HCCL and Mooncake read each card's address from /etc/hccn.conf, hccn_tool or a rank table. A container
      has them only if they are mounted. The server may start without them, and then give wrong output.
    fix: >-
      Mount /etc/hccn.conf and /usr/local/Ascend/driver/tools/hccn_tool. If the file lists no address, give
      each card one with hccn_tool.
    commands:
      - 'cat /etc/hccn.conf'

  - id: ascend-transfer-fails
    involves_peer: true
    degrades: true
    summary: Mooncake could not move KV between the NPUs
    match:
      - 'Mooncake transfer failed|ascend_direct_transport\.cpp.{0,20}(?:Failed|timeout)|Transfer slice failed|LLM_(?:LINK_FAILED|NOT_YET_LINK)'
    needs:
      - 'ascend|npu|adxl|hccl|LLM_|transfer failed, ret'
    explains: [mooncake-fails, mooncake-peer-silent]
    cause: >-
      The cards have no link to each other: /etc/hccn.conf is missing, the link timed out, the ports from
      kv_port upward collide, or Mooncake was built without Ascend's direct transport.
    fix: >-
      Mount /etc/hccn.conf, use a kv_port of 28000 or more, and raise ASCEND_CONNECT_TIMEOUT. On one A2
      host, try HCCL_INTRA_ROCE_ENABLE=1; on 0.11, add `"use_ascend_direct": true`.

  - id: npu-call-failed
    heading: true
    kind: symptom
    summary: A call into CANN failed
    match:
      - 'NPU function error|ERR00100|call aclnn\w+ failed|\bE[ZEHL]\d{4}\b|ACL stream synchronize failed|current working operator name is|aicore (?:error|exception)|\w+Operation (?:setup|execute) failed'
      - '\brt[A-Z]\w+ (?:execute )?failed|\bacl(?:rt|nn)\w+.{0,40}(?:failed|error code)|ERR0[0-3]\d{3} (?:PTA|OPS|DIST|GRAPH)|Rectify the fault based on'
      - 'The Inner error is reported as above'
    cause: >-
      The code says no more than that. CANN's own log gives the reason. Calls are asynchronous, so the
      traceback may name a later one.
    fix: >-
      Read ~/ascend/log, and run with ASCEND_LAUNCH_BLOCKING=1 and `--enforce-eager` to find the operator.
      Check that the driver, CANN and torch_npu are those of vllm-ascend's version table.

  - id: cann-versions-mixed
    severity: info
    summary: The library path mixes two CANN versions
    cause: If `latest` is not that same version, libraries of both get loaded.
    fix: Start from a clean shell, and source one set_env.sh only.
    commands:
      - readlink -f /usr/local/Ascend/ascend-toolkit/latest/*

  - id: backend-autoload-off
    severity: info
    summary: TORCH_DEVICE_BACKEND_AUTOLOAD=0 stops torch_npu loading by itself
    cause: That may be on purpose. Code that does not import torch_npu then sees no NPU.
    fix: If it is not, unset it.
    commands:
      - unset TORCH_DEVICE_BACKEND_AUTOLOAD

  - id: npu-driver-too-old
    summary: The Ascend driver is older than this CANN needs
    match:
      - 'driver version.{0,60}(?:does not match|not match|too low|not support(?:ed)? (?:this|the))|upgrade.{0,20}(?:driver|HDK)|undefined symbol: (?:hal|drv)[A-Z]\w+|(?:error code is|result =) 207000'
    needs:
      - 'npu|acl|ascend|cann'
    platforms: [ascend, unknown]
    explains: [npu-call-failed, undefined-symbol, hccl-failed]
    cause: A container brings its own CANN, and uses the host's driver and firmware.
    fix: Upgrade the host's driver and firmware to those that this CANN release names, or use an older image.

  - id: npu-waits-for-rank
    kind: symptom
    summary: An NPU timed out waiting for another rank
    match:
      - 'error code(?: is|:)? ?(?:507048|507046|107020)|fftsplus timeout|wait for compute device to finish failed.{0,40}507048|notify wait.{0,40}timeout'
      - 'SUSPECT REMOTE ERROR'
    explains: [npu-call-failed]
    cause: >-
      A collective never completed: another rank died, ran out of memory or took another path, or the link
      between the cards is down.
    fix: >-
      Read the other ranks' logs for an earlier error, and test the links with hccn_tool. If a rank is merely
      slow, raise HCCL_EXEC_TIMEOUT.

  - id: npu-kernel-fault
    kind: symptom
    summary: A kernel faulted on the NPU
    match:
      - 'error code(?: is|:)? ?(?:507035|507015|507011|507018|507057|507001)|(?:vector core|aicore|aicpu) execution is abnormal|MTE instruction is out of range'
    explains: [npu-call-failed]
    cause: >-
      An operator read out of range or does not support this shape on this chip. It is reported at the next
      synchronisation, so the traceback names another call. Most often CANN's kernels and vllm-ascend are of
      different releases.
    fix: >-
      Use the CANN of vllm-ascend's version table. ASCEND_LAUNCH_BLOCKING=1 with `--enforce-eager` finds the
      operator. If a copy fails, try PYTORCH_NPU_ALLOC_CONF=expandable_segments:False.

  - id: npu-sync-in-capture
    summary: The NPU was synchronised while a graph was being captured
    match:
      - 'error code(?: is|:)? ?1070(?:27|30)|stream is captured'
    explains: [npu-call-failed]
    cause: >-
      A captured stream may not be waited for. ASCEND_LAUNCH_BLOCKING=1 does that after each operator, and so
      do operators that copy to the host.
    fix: Unset it, or start with `--enforce-eager`.
    commands:
      - 'unset ASCEND_LAUNCH_BLOCKING'

  - id: ascend-sleep-mode-off
    severity: info
    summary: vllm-ascend's allocator for sleep mode is not built
    match:
      - 'Failed to import vllm_ascend_C'
    unless:
      - '''_C_ascend'' object has no attribute|enable.sleep.mode.{1,3}True|--enable-sleep-mode'
    cause: Only sleep mode needs it, and this set-up shows no use of that.
    fix: Nothing to do.
