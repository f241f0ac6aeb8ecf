source: vLLM's NIXL connector, the messages in NIXL 1.5 and UCX 1.23, and public reports.
degrades: true
rules:
  - id: nixl-missing
    probe: import nixl
    summary: NIXL can't be imported
    match:
      - 'Error: NIXL is not available|No module named ''(?:nixl|rixl)\w*(?:\._\w+)?''|No NIXL backend found'
      - 'NIXL >= \S+ is required|pdctl probe: import of nixl (?:failed|crashed)'
      - '''NoneType'' object is not callable.{0,40}Nixl|Please install NIXL'
    explains: [module-missing, import-fails]
    cause: >-
      NixlConnector needs the nixl package in vLLM's own environment. It is absent, too old, or built for
      another platform.
    fix: Install it. An Intel GPU needs a NIXL whose UCX was built `--with-ze`, and ROCm needs nixl_rocm.
    commands:
      - '{install} nixl=={nixl|''1.*''}'
    cases:
      - platforms: [rocm]
        cause: NixlConnector needs AMD's build of NIXL on ROCm, and it does not import.
        fix: Install it as vLLM's Dockerfile.rocm does, or use vLLM's ROCm image. PyPI's nixl is for CUDA.
        probe: ''
      - packages:
          - 'nixl'
        cause: >-
          The package is installed, and does not import: the backend for this CUDA (nixl-cu12 or nixl-cu13) is
          missing, or a library of it does not load.
        fix: See the real error.

  - id: nixl-for-other-cuda
    degrades: false
    summary: NIXL is installed for another CUDA than torch's
    match:
      - 'detected CUDA (?P<torch_cuda>\d+) but nixl-cu\d+ is not installed'
    explains: [nixl-missing, cuda-runtime-missing]
    cause: The nixl package loads nixl-cu12 or nixl-cu13, whichever matches torch.
    fix: Install the matching one, and remove the other.
    commands:
      - '{install} nixl-cu{torch_cuda}'

  - id: nixl-plugin-missing
    summary: NIXL can't load its {backend|UCX} plugin
    match:
      - 'unsupported backend ''?(?P<backend>\w+)|backend ''(?P<backend>\w+)'' not found|No plugins available|Failed to load plugin|KeyError: ''(?P<backend>UCX)'''
      - 'lib(?:nixl\w*|uc[pstm]|plugin_\w+)\.so[\d.]*: (?:cannot open|undefined symbol)|undefined symbol: uc[pst]_'
      - 'Worker failed with error ''''(?P<backend>UCX|LIBFABRIC)'''''
      - 'Plugin API version mismatch|Plugin directory does not exist|Failed to find nixl_plugin_init'
    needs:
      - 'nixl|ucx|libuc[pstm]'
    explains: [nixl-backend-error, nixl-peer-lost, library-missing, undefined-symbol, nixl-missing]
    cause: >-
      The plugin is not in NIXL's plugin folder, or the UCX library that it links is missing or of another
      version.
    fix: >-
      Use the nixl wheel, which bundles both, with NIXL_PLUGIN_DIR unset. With your own build, point
      NIXL_PLUGIN_DIR at its plugins, and put its UCX on LD_LIBRARY_PATH.

  - id: ze-ipc-unavailable
    fatal_warning: true
    summary: UCX_TLS asks for ze_ipc, which this UCX does not have
    match:
      - 'transports? \S*''ze_ipc''\S* (?:is|are) not available'
    explains:
      - ucx-transport-unavailable
      - nixl-backend-error
      - ze-ipc-requested
      - ucx-no-route
      - ucx-nothing-usable
    cause: >-
      ze_ipc is an unmerged proposal (openucx/ucx#11218), and `ze` in UCX's list is only an alias. UCX just
      warns of the unknown name, but NIXL has then been seen to fail at start. No working card-to-card path
      between Intel GPUs is known.
    fix: >-
      Leave ze_ipc out, here and in the topology. Stage KV through host memory (`"kv_buffer_device":
      "cpu"`), and on one host use shared memory rather than TCP (not yet run on an Intel GPU).
    commands:
      - export UCX_TLS={usable|sm,self,tcp}

  - id: ze-ipc-requested
    degrades: false
    severity: warning
    summary: UCX_TLS asks for ze_ipc, which no UCX release has
    cause: >-
      It exists only in an unmerged proposal, and no working card-to-card path between Intel GPUs is known.
    fix: >-
      Stage KV through host memory (`"kv_buffer_device": "cpu"`), over shared memory.
    commands:
      - export UCX_TLS=sm,self,tcp

  - id: ze-ipc-copy-fails
    summary: The card-to-card copy through ze_ipc failed
    match:
      - 'ze_ipc\w*(?:\.c)?.{0,120}failed'
    explains:
      - nixl-backend-error
      - ze-ipc-requested
      - xpu-out-of-memory
      - level-zero-error
      - nixl-transfer-failed
    cause: >-
      0x70000003 is ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, not INVALID_ARGUMENT (0x78000004). The driver also
      returns it when the kernel refuses peer DMA between cards under different PCIe root ports, so memory
      may well be free. That is the likely cause, though unproven; the other is that ze_ipc, which is
      unmerged code, mishandles the peer's memory. No working card-to-card path is known.
    fix: >-
      Stage KV through host memory (`"kv_buffer_device": "cpu"`), over shared memory rather than TCP (not yet
      run on an Intel GPU). Don't force the kernel's peer-DMA allow-list: that has silently corrupted data.
    commands:
      - export UCX_TLS=sm,self,tcp

  - id: ucx-no-gpu-support
    summary: The UCX that NIXL loaded has no GPU support
    match:
      - 'VRAM memory is detected as host|UCX (?:CUDA|ROCm) support was not found|no memory domain supports registering (?:cuda|rocm|ze)'
      - 'transports? \S*''(?:cuda|rocm|ze_copy|gdr_copy)\w*''\S* (?:is|are) not available'
    explains: [nixl-backend-error, ucx-transport-unavailable, nixl-registration-failed]
    cause: >-
      Either it was built without CUDA, ROCm or Level Zero; or it did not find its modules (a system UCX
      came first, or UCX_MODULE_DIR is wrong); or UCX_TLS leaves the GPU transports out. It then can't
      register GPU memory.
    fix: >-
      Put cuda_copy,cuda_ipc (or rocm, or ze_copy) in UCX_TLS, and point UCX_MODULE_DIR at the wheel's
      nixl_cu*.libs/ucx, or install a NIXL and UCX built for this GPU. `"kv_buffer_device": "cpu"` avoids
      the need.
    cases:
      - settings:
          - 'UCX_TLS=(?:(?:tcp|sm|shm|self|rc\w*|ud\w*|dc\w*|ib|posix|sysv|cma),?)+$'
        platforms: [cuda, unknown]
        summary: UCX_TLS leaves out the GPU transports
        cause: UCX can't register GPU memory without them.
        fix: Add cuda_copy and cuda_ipc to it, or let UCX choose.
        commands:
          - 'export UCX_TLS=all'

  - id: ucx-transport-unavailable
    degrades: false
    summary: UCX_TLS names {transport}, which this UCX does not have
    match:
      - 'transports? ''(?P<transport>\w{1,30})''\S* (?:is|are) not available'
    explains: [nixl-backend-error, ucx-nothing-usable, ucx-no-route]
    cause: >-
      The library that NIXL loads was built without it, or its device is not visible here. UCX only warns,
      and goes on with what is left, if anything. A system's `ucx_info` may describe another library.
    fix: >-
      Name only transports that it has, here and in the topology. For RDMA, give the container
      /dev/infiniband and rdma-core.
    commands:
      - export UCX_TLS={usable|all}

  - id: ucx-device-unavailable
    degrades: false
    summary: UCX_NET_DEVICES names a device that is not there
    match:
      - 'network devices? \S+ (?:is|are) not available'
    explains: [nixl-backend-error, ucx-nothing-usable, ucx-no-route]
    cause: >-
      The name is another host's, lacks its port (mlx5_0:1), or the device is not passed into this
      container.
    fix: Name one of the devices that the message lists, or let UCX choose.
    commands:
      - export UCX_NET_DEVICES=all

  - id: ucx-nothing-usable
    summary: UCX has no usable transport
    match:
      - 'no usable transports/devices|Failed to (?:create|initialize) UCX (?:context|worker)'
    explains: [nixl-backend-error]
    cause: UCX_TLS and UCX_NET_DEVICES together leave nothing that exists on this machine.
    fix: Let UCX choose.
    commands:
      - unset UCX_TLS UCX_NET_DEVICES

  - id: ucx-no-route
    summary: No transport in UCX_TLS can reach the peer
    match:
      - 'no (?:active messages|remote registered memory access|auxiliary|copy across memory types) transport|Destination is unreachable'
    explains: [nixl-backend-error, nixl-handshake-failed, nixl-transfer-failed]
    cause: >-
      NIXL needs a transport that carries messages and handles a peer's failure. Shared memory and the GPU
      transports alone don't, and RDMA needs a route to the peer.
    fix: Keep tcp in UCX_TLS, and name an interface in UCX_NET_DEVICES that reaches the peer.
    commands:
      - export UCX_TLS=all

  - id: ucx-no-protocol
    summary: UCX has no way to copy between these two kinds of memory
    match:
      - 'cannot find remote protocol for|UCX.{0,40}no protocol for|ucp_device\.c.{0,40}invalid memh'
    explains: [nixl-backend-error, nixl-transfer-failed]
    cause: >-
      No transport that both sides have can reach this GPU's memory: UCX_TLS lacks the GPU's copy transport,
      the network card has no GPUDirect, or this UCX release is older than the GPU or its CUDA.
    fix: >-
      Allow every transport, and upgrade NIXL with its UCX. Otherwise stage through host memory with
      `"kv_buffer_device": "cpu"` on both sides.
    commands:
      - 'export UCX_TLS=all'

  - id: ucx-tcp-only
    degrades: false
    severity: info
    summary: KV moves over TCP only
    cause: Between processes of one host, shared memory is several times faster.
    fix: If both sides are on one host, allow it. They must share IPC and PID namespaces.
    commands:
      - export UCX_TLS=sm,self,tcp

  - id: memlock-limit
    summary: The limit on locked memory is too low for RDMA
    match:
      - 'Please set max locked memory|ibv_(?:reg_mr|create_cq|create_qp)\w*.{0,200}Cannot allocate memory|RLIMIT_MEMLOCK'
      - 'failed to create \w+ QP.{0,160}Cannot allocate memory'
    explains: [nixl-backend-error, nixl-registration-failed, nccl-failed]
    cause: RDMA pins the whole KV cache.
    fix: >-
      Lift the limit: `--ulimit memlock=-1 --cap-add IPC_LOCK` for a container, LimitMEMLOCK=infinity under
      systemd.
    commands:
      - ulimit -l unlimited

  - id: nixl-registration-failed
    summary: The KV cache could not be registered for transfer
    match:
      - 'ibv_reg_(?:dmabuf_)?mr.{0,200}failed|failed to register (?:address|memory)|Couldn''t enable GPUDirect RDMA|registerMem: registration failed|Failed to ucp_mem_map'
      - 'registration failed for the specified or all|no available backends for mem type|requires GPUDirect RDMA support'
    explains: [nixl-backend-error]
    cause: >-
      The network card can't map this memory. For GPU memory it needs GPUDirect (nvidia_peermem, or dmabuf)
      and a UCX with GPU support; for host memory, a high enough memlock limit.
    fix: >-
      Load nvidia_peermem and lift `ulimit -l`; or leave RDMA out of UCX_TLS; or stage through host memory
      with `"kv_buffer_device": "cpu"`.

  - id: ptrace-restricted
    summary: One process may not read the other's memory
    match:
      - 'process_vm_(?:read|write)v.{0,200}(?:not permitted|No such process)|pidfd_getfd.{0,60}(?:failed|not permitted)'
    explains: [nixl-backend-error, nixl-transfer-failed, oneccl-failed]
    cause: >-
      UCX's cma transport, and Level Zero's exchange of handles, need ptrace rights and one PID namespace.
    fix: >-
      Share the PID namespace and add the capability SYS_PTRACE, or lower kernel.yama.ptrace_scope.
      Otherwise leave cma out: UCX_TLS=^cma.

  - id: gpu-ipc-fails
    summary: One process can't open the other's GPU memory
    match:
      - 'cuIpcOpenMemHandle.{0,200}(?:failed|error|invalid)|cuMemImportFromShareableHandle.{0,100}failed|cuda_ipc\w*\.c.{0,200}failed'
    explains: [nixl-backend-error, nixl-transfer-failed]
    cause: >-
      cuda_ipc needs both GPUs visible to both processes, in one IPC and PID namespace, or between hosts a
      working IMEX channel.
    fix: Share those, or leave the transport out.
    commands:
      - export UCX_TLS=^cuda_ipc

  - id: nixl-wrong-peer
    summary: Decode shook hands with another engine than prefill
    match:
      - 'Remote NIXL agent engine ID mismatch'
    explains: [nixl-handshake-failed, nixl-transfer-failed]
    cause: >-
      The side channel's address led elsewhere. Between hosts, it was left at localhost, so decode reached
      itself. On one host, two engines share a port. Or prefill restarted, and has a new id.
    fix: >-
      Set VLLM_NIXL_SIDE_CHANNEL_HOST to each host's routable address, and give each engine its own
      VLLM_NIXL_SIDE_CHANNEL_PORT.

  - id: side-channel-cannot-bind
    summary: NIXL's side channel can't listen on its address
    match:
      - 'ZMQError: (?:Address already in use|Cannot assign requested address|No such device)'
    needs:
      - 'nixl|:5600|:5557'
    explains: [port-taken, address-not-local]
    cause: >-
      Each engine on a host needs a port of its own (plus one for each data-parallel rank), on an address of
      that host.
    fix: >-
      Give each engine its own VLLM_NIXL_SIDE_CHANNEL_PORT, and set VLLM_NIXL_SIDE_CHANNEL_HOST to a local
      address.

  - id: roles-disagree
    probe: roles
    summary: Prefill and decode are configured differently
    match:
      - 'NIXL compatibility hash mismatch|Failed to decode Nixl(?:HandshakePayload|AgentMetadata)'
      - 'Number of KV (?:layers|cache groups) must match|KV cache sizes must match between P and D|Heterogeneous TP expects same kv_cache_layout|same KV cache (?:plan|groups) on'
      - 'assert \w*\.?(?:attn_backend_name|backend_name) =='
      - 'KV group count mismatch|KV cache layout mismatch'
      - 'length mismatch at index pair|different descriptor list sizes|assert (?:num_local_blocks|len\(local_block_descs_ids\))'
      - 'assert .{0,40}nixl_agent_meta\.num_blocks'
      - 'push (?:group|block)-count mismatch|Remote is missing locally owned layers|must match between P and D|require identical P/D geometry|NIXL transfer regions must name the same|Packed MLA page sizes must match|unpairable SSM state slots|Different NIXL cache-group layouts|Decode allocated more KV pages than'
      - 'Packed KV block rows differ|Engine \S+ (?:does not hold the KV layers|holds KV layer|did not advertise the layers)|KV layer \S+ spans \d+ NIXL regions on|decode needs \d+ blocks, prefill sent|Remote KV (?:pages do not cover|metadata does not contain layer)|P num blocks less than D|local blocks\(\d+\) < remote blocks|Producer has fewer pages'
    explains: [nixl-handshake-failed, nixl-transfer-failed, nixl-backend-error, output-garbage]
    cause: >-
      KV is copied byte for byte, so both sides need the same vLLM, model, dtype, KV cache dtype, layout and
      attention backend.
    fix: Start both from one image with the same flags, as one pdctl topology does.

  - id: block-sizes-differ
    probe: roles
    summary: Prefill and decode have different KV block sizes
    match:
      - 'block size \d+ is not divisible by (?:remote|local) block size|(?:Heterogeneous|Different local/remote) block sizes are not supported|identical P/D block sizes|matching (?:P/D )?(?:logical|physical).{0,20} block sizes'
      - 'different block size is not supported|heterogeneous physical_blocks_per_logical|HMA does not support block size|Only nP < nD supported'
      - 'Block sizes of P .{0,30} must be divisible|remote_block_size.{0,20}(?:not divisible|==)'
      - 'P node block_size\(\d+\) > D block_size'
    explains: [nixl-handshake-failed, nixl-transfer-failed]
    cause: >-
      The connector can't pair these blocks. With a hybrid model, vLLM derives the block size from the
      tensor-parallel size, so they can differ without any flag.
    fix: Use the same tensor-parallel size and `--block-size` on both sides.

  - id: parallel-sizes-do-not-pair
    probe: roles
    summary: The two sides' parallel sizes can't be paired
    match:
      - 'Remote P worker KV layer cache must be of shape|remote P KV block_len \S+ must equal|Decode TP cannot be smaller than prefill|tensor.parallel size \S+ is not divisible by (?:remote|local)'
      - 'TP size must be divisible by|assert tp_ratio|Use matching TP sizes|Heterogeneous TP (?:head|is not)|same side of the KV-head sharding'
      - 'Nixl\w* ?connectors?.{0,40}support.{0,30}(?:pipeline_parallel|PP\b|context_parallel)|DCP sizes must divide|prefill_tp_size.{0,60}decode_tp_size'
      - 'prefill TP size.{0,10} must be|decode pp size must be 1|assert self\.block_len\w* == |nixl_agent_meta\.block_len'
      - 'NixlConnector PCP|Replicated PCP cannot be paired|require matching DCP sizes|does not support decode TP greater than|PP push with packed KV'
      - 'requires? (?:matching TP|local TP >= remote TP)|PP stages of engine \S+ do not hold|remote.cp.size ?\(\d+\).{0,30}(?:integer multiple|divisible)|with heterogeneous TP|support heterogeneous TP'
    explains: [nixl-handshake-failed, nixl-transfer-failed]
    cause: >-
      The connector splits KV by head between ranks. That fails where the sizes don't divide, where there
      are more ranks than KV heads (so heads are replicated), or with pipeline stages. A different dtype or
      block size gives the same message.
    fix: >-
      Use the same tensor-parallel size on both sides, within the number of KV heads, and no pipeline
      parallelism; or upgrade vLLM.

  - id: nixl-handshake-failed
    heading: true
    kind: symptom
    involves_peer: true
    summary: Decode could not shake hands with prefill
    match:
      - 'Handshake (?:with \S+ )?failed|handshake_(?:setup_)?failed|zmq\.error\.Again|loadRemoteMD.{0,60}(?:error|fail)'
      - 'No remote agents for engine'
    needs:
      - 'nixl|loadRemoteMD|handshake_'
    explains: [nixl-transfer-failed]
    cause: >-
      Prefill's side channel did not answer, or its answer was refused. Prefill has died, or it listens on
      localhost only, or a firewall blocks its port.
    fix: >-
      Set VLLM_NIXL_SIDE_CHANNEL_HOST on prefill to an address that decode can reach, and open
      VLLM_NIXL_SIDE_CHANNEL_PORT (5600).
    cases:
      - needs:
          - 'remote_host''?[:=] ?''?(?:localhost|127\.0\.0\.1)'
        cause: >-
          Prefill gave localhost as its address, and nothing answered there. That works only where both share
          a network namespace.
        fix: Set VLLM_NIXL_SIDE_CHANNEL_HOST on prefill to an address that decode can reach.
      - settings:
          - 'VLLM_NIXL_SIDE_CHANNEL_HOST=0\.0\.0\.0'
        cause: Prefill passes its side channel's address to decode, and 0.0.0.0 leads decode to itself.
        fix: Set VLLM_NIXL_SIDE_CHANNEL_HOST to prefill's own routable address.
      - settings:
          - 'VLLM_NIXL_SIDE_CHANNEL_HOST=[^l]'
        cause: >-
          Prefill's side channel has an address, and did not answer there. Prefill has died or is stuck, or
          its port is blocked.
        fix: Check that decode can connect to VLLM_NIXL_SIDE_CHANNEL_PORT (5600) on that address.

  - id: nixl-peer-lost
    involves_peer: true
    summary: The connection to the other engine was lost
    match:
      - 'NIXL_ERR_REMOTE_DISCONNECT|NIXL_ERR_NOT_FOUND|NIXL lost the connection|UCX.{0,200}(?:Endpoint timeout|Connection reset by remote peer|Connection refused)|Transport retry +count exceeded'
      - 'tcp_ep.{0,80}(?:send|recv)\(\d+\) failed|UCX.{0,100}connect\(.{0,100}failed|Unexpected UCX error'
      - 'metadata for remote agent .{0,80} not found|remote agent was invalidated|UCX AM send failed'
    explains: [nixl-transfer-failed, nixl-backend-error]
    cause: >-
      The peer died or restarted, so its metadata is stale; or UCX chose an interface or an RDMA device that
      does not reach it.
    fix: Name an interface that reaches the peer in UCX_NET_DEVICES, and restart both engines.

  - id: nixl-region-not-registered
    summary: NIXL was given KV blocks outside the memory that it registered
    match:
      - 'NIXL_ERR_NOT_FOUND'
    needs:
      - 'in register_kv_caches'
      - 'prep_?xfer_?dlist'
    explains: [nixl-peer-lost]
    cause: >-
      This is the engine's own cache, at start, so no peer is involved. The blocks' addresses or device number
      differ from the registered ones: older connectors take the rank for the device, which fails when ranks
      span hosts, or they misjudge the model's KV layout.
    fix: >-
      Upgrade vLLM and NIXL. Meanwhile keep each engine's ranks on one host, with the default attention
      backend.

  - id: kv-lease-expired
    severity: warning
    involves_peer: true
    summary: Prefill freed KV blocks before decode read them
    match:
      - 'Releasing expired KV blocks|Potentially invalid KV blocks for unrecognized request|lease ran out before the read'
      - 'Force freed expired request|Unrecognized request \S+ notif'
    cause: >-
      Decode was too busy to fetch them in time, or never got the request's kv_transfer_params, or can't reach
      prefill's side channel, or the client went away.
    fix: >-
      Check that the proxy passes prefill's kv_transfer_params on, and between hosts set
      VLLM_NIXL_SIDE_CHANNEL_HOST. Under load, add decode capacity or lengthen the lease
      (`transfer.lease_seconds`).

  - id: nixl-backend-error
    heading: true
    kind: symptom
    summary: NIXL's UCX backend failed
    match:
      - 'NIXL_ERR_(?:BACKEND|INVALID_PARAM|NOT_SUPPORTED|MISMATCH|UNKNOWN|NOT_ALLOWED)'
      - 'createBackend: backend (?:initialization|creation)|nixl_agent\.cpp:\d+\] \w+: .{0,80}fail'
    explains: [nixl-transfer-failed]
    cause: >-
      The code says no more than that; UCX's own reason comes before it. At start, it is usually a UCX
      without support for this GPU, a second UCX on the library path, one built without `--enable-mt`, or a
      UCX_TLS or UCX_NET_DEVICES that does not fit the machine.
    fix: >-
      Run again with UCX_LOG_LEVEL=info. Unset UCX_TLS and UCX_NET_DEVICES, and take other UCX installs off
      LD_LIBRARY_PATH. Build a UCX of your own with `--enable-mt` and support for this GPU.
    cases:
      - settings:
          - 'LD_LIBRARY_PATH=.*(?:hpcx|/ucx)'
        cause: >-
          The code says no more than that. LD_LIBRARY_PATH names another UCX, which may be loaded in place of
          the one that NIXL was built with.
        fix: Take it off LD_LIBRARY_PATH. If that does not help, run with UCX_LOG_LEVEL=info.

  - id: nixl-transfer-failed
    heading: true
    kind: symptom
    involves_peer: true
    summary: A KV transfer failed
    match:
      - 'NIXL transfer failure|Transfer failed with state|KV load failure|Failing \d+ request\(s\) due to KV'
    cause: Decode could not read prefill's blocks. By default it then fails the request.
    fix: >-
      Look for an earlier UCX or handshake error in both engines' logs. `"kv_load_failure_policy":
      "recompute"` keeps requests alive meanwhile.

  - id: ucx-versions-mixed
    summary: Another UCX is loaded than the one NIXL was built with
    match:
      - 'UCP API version is incompatible|UCX.{0,60}does not support multi.?thread|UCX version is less than|/hpcx/ucx/lib/libucs\S*\(ucs_handle_error'
      - 'UCP (?:library )?version is incompatible|UC[TS] (?:API )?version is incompatible'
    explains: [nixl-backend-error, segmentation-fault, nixl-peer-lost]
    cause: >-
      A system UCX, such as the distribution's or HPC-X's, comes first on the library path, or is loaded
      beside the wheel's own. It is too old, or was built without `--enable-mt`.
    fix: Take it off LD_LIBRARY_PATH, or build NIXL against it.

  - id: rdma-access-fails
    involves_peer: true
    summary: The RDMA card could not read or write the KV cache
    match:
      - '(?:Local protection|Remote access|Remote invalid request|Remote operation|Remote OP) (?:error )?on \w+|IBV_WC_(?:LOC_PROT|REM_ACCESS)_ERR|No zero-copy protocol found'
      - 'UCX +ERROR.{0,80}(?:completion\S* with error|Work Request Flushed)'
    explains: [nixl-backend-error, nixl-transfer-failed, nixl-peer-lost]
    cause: >-
      GPUDirect does not work between this card and this GPU (no nvidia_peermem, or ACS or the IOMMU is in
      the way), or the peer has freed the memory or gone away.
    fix: >-
      Load nvidia_peermem, and turn ACS off or set `iommu=pt`. To confirm it, leave RDMA out of UCX_TLS, or
      use `"kv_buffer_device": "cpu"`.

  - id: rdma-device-unusable
    summary: UCX picked an RDMA device that does not work here
    match:
      - 'UCX +ERROR.{0,60}(?:ibv_(?:create_ah|open_device|create_qp|create_cq|query_gid|modify_qp)|mlx5dv_\w+|rdma_create_event_channel|uct_iface_open)'
      - 'UCX +ERROR.{0,60}(?:failed to open mlx|bind\(.{0,80}Cannot assign)'
    explains: [nixl-backend-error, nixl-peer-lost, segmentation-fault]
    cause: >-
      UCX uses every device that it finds, including those that are not passed into the container, have no
      address, or lie on another fabric than the peer's.
    fix: >-
      Name only the right ones in UCX_NET_DEVICES (for RoCE, also set UCX_IB_GID_INDEX), or leave RDMA out.
    commands:
      - export UCX_TLS=^ib

  - id: rdma-queue-refused
    summary: The RDMA card's driver refuses UCX's queues
    match:
      - 'UCX +ERROR.{0,80}(?:failed to create \w+ QP|create_(?:qp|cq|srq)\w*\().{0,160}(?:Invalid argument|not supported|not implemented|Remote I/O)'
    explains: [rdma-device-unusable, ucx-nothing-usable, nixl-backend-error, segmentation-fault]
    cause: >-
      Either rdma-core's libraries don't fit the kernel's driver, as with an image's own beside the host's
      OFED; or the card lacks something that UCX asks for, such as inline data or shared receive queues.
    fix: >-
      Use the rdma-core that goes with the host's driver. For a card other than NVIDIA's, try
      UCX_TLS=rc_verbs,tcp or NIXL's libfabric backend. The command leaves RDMA out.
    commands:
      - 'export UCX_TLS=^ib'

  - id: libfabric-fails
    summary: NIXL's libfabric backend has no working network card
    match:
      - 'fi_(?:getinfo|mr_reg\w*|domain|endpoint|enable|av_insert|read|writedata)\b.{0,40}failed|No EFA devices|initialization error for ''LIBFABRIC''|libfabric_\w+\.cpp.{0,12}(?:Failed|.{0,80} failed)'
    explains: [nixl-backend-error, nixl-transfer-failed]
    cause: >-
      The EFA devices are not passed in, or the libfabric that is loaded lacks their provider or GPU support.
    fix: >-
      Give the container the EFA devices and the libfabric of AWS's installer, and check them with the
      command. Without EFA, use the UCX backend.
    commands:
      - 'fi_info -p efa'

  - id: nixl-layout-unsupported
    summary: The NIXL connector can't handle this model's KV layout
    match:
      - 'All (?:non-mamba )?kv cache tensors must have the same (?:size|number of blocks)'
      - 'KV cache view cannot be partitioned into NIXL regions|KV cache tensor has too few blocks|layer spans multiple NIXL regions|NIXL host staging does not preserve|Mixed-device KV registration is only'
      - 'which NIXL cannot split|cannot be split into kernel blocks|NIXL pull does not yet support'
    cause: >-
      This release expects every layer's cache to have one shape, and the model, or its draft model, has
      several.
    fix: Upgrade vLLM on both sides, or turn speculative decoding off.

  - id: kv-wait-endless
    kind: symptom
    involves_peer: true
    summary: Requests wait for a KV transfer that never ends
    cause: >-
      The engine runs nothing, and its waiting requests hold their place until the connector reports their KV
      as received. That report never came: the transfer was lost, or failed without saying so.
    fix: >-
      Read both sides' connector messages, with VLLM_LOGGING_LEVEL=DEBUG, and restart decode to free the
      requests. Check that decode can reach prefill's transfer ports.
    cases:
      - needs:
          - 'Running: 0 reqs.{0,120}KV cache usage: (?:9\d|100)\.'
        summary: The KV cache is held by transfers that never end
        cause: >-
          The cache is full while nothing runs. Its blocks are kept for transfers that have not completed, so
          no waiting request can start.
        fix: >-
          Read both sides' connector messages, and restart this engine. Check that the proxy sends each
          prefilled request on to decode, and limit the requests in flight.

  - id: peer-stopped
    summary: The other side was stopped before this transfer
    cause: It was told to shut down, so its KV and its side channel were gone when they were asked for.
    fix: Start it again. Take an engine out of the proxy, and let its transfers end, before you stop it.
