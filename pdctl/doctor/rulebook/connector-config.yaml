source: vLLM's config/kv_transfer.py and its connectors, from 0.10 to 0.35, and public reports.
degrades: true
rules:
  - id: connector-unknown
    degrades: false
    summary: This vLLM has no connector named {connector}
    match:
      - 'Unsupported connector type: (?P<connector>\w{1,60})|Connector ''(?P<connector>\w{1,60})'' is not registered|KeyError: ''(?P<connector>\w{1,60}Connector\w{0,4})'''
      - 'Class (?P<connector>\w{1,60}) not found in'
    cause: >-
      The name is misspelt, or this release is older than the connector, or it was removed:
      SharedStorageConnector became ExampleConnector in 0.13, P2pNcclConnector went in 0.24, and
      PyNcclConnector went with the V0 engine.
    fix: >-
      Name one that this release registers, such as NixlConnector, or upgrade vLLM. A connector from another
      package needs `kv_connector_module_path`.
    cases:
      - needs:
          - 'Unsupported connector type: SharedStorageConnector'
        cause: It was renamed in 0.13.
        fix: Name ExampleConnector, which is for debugging only, or use NixlConnector.
      - needs:
          - 'Unsupported connector type: (?:PyNccl|Simple|LMCache|MooncakeStore)Connector$'
        packages:
          - 'vllm>=0.10.1,<0.19'
        cause: It served the V0 engine, and was removed with it.
        fix: Use NixlConnector, or the V1 class of that package, such as LMCacheConnectorV1.

  - id: connector-for-other-engine
    summary: The connector was written for another version of vLLM's interface
    match:
      - 'Attempting to initialize a V[01] Connector|assert issubclass\(connector_cls, KVConnectorBase|--kv-transfer-config is not supported by the V1'
      - 'Connector\w*\.\w+\(\) (?:takes \d|missing \d|got an unexpected)|Can''t instantiate abstract class \w*Connector|Connector\w*'' object has no attribute'
      - 'deprecated 2-argument constructor|must accept .{0,20}kv_cache_config'
      - 'No module named .vllm\.distributed\.kv_transfer|cannot import name .{0,60} from .vllm\.distributed\.kv_transfer|does not inherit from KVConnectorBase'
    explains: [vllm-ascend-mismatch]
    cause: >-
      V0 connectors don't run on the V1 engine, and the V1 interface changes: from 0.21, a connector must
      take a third argument, kv_cache_config.
    fix: Use the connector's V1 class, in the version of its package that was made for this vLLM.
    cases:
      - needs:
          - 'create_connector_v0|Attempting to initialize a V0 Connector'
        unless:
          - 'in create_connector_v1'
        summary: The connector and the engine are not both V0 or both V1
        cause: >-
          The V0 engine was asked to load the connector. A connector for V1, such as NixlConnector or
          LMCacheConnectorV1, does not run on it.
        fix: >-
          Run the V1 engine: set VLLM_USE_V1=1, and leave out any flag that makes vLLM fall back to V0.
          Otherwise name the V0 class of that connector.

  - id: connector-package-missing
    degrades: false
    summary: The connector's package {module} is not installed
    match:
      - 'No module named ''(?P<module>lmcache|mooncake|mori|flexkv|kvbm|llmd_\w+|\w*connector)[\w.]*''|Please install (?P<module>mooncake)'
      - '(?P<module>Mooncake) (?:is )?not available'
    explains: [module-missing]
    cause: >-
      vLLM registers the connector, and does not bring the library behind it; or kv_connector_module_path is
      not on PYTHONPATH.
    fix: Install it into vLLM's environment. Mooncake's package is mooncake-transfer-engine.

  - id: kv-config-not-json
    degrades: false
    summary: The value of --kv-transfer-config is not valid JSON
    match:
      - 'argument --kv-transfer-config: .{0,400}(?:invalid|cannot be converted|json)|json_invalid.{0,200}kv_connector'
    explains: [flag-rejected]
    cause: >-
      A shell or a manifest removed its quotes or split it at a space, or it has single quotes or a trailing
      comma.
    fix: >-
      Write the JSON with double quotes, on one line, inside single quotes. In a pdctl topology, write it as
      YAML under `transfer.connector`.

  - id: kv-role-wrong
    degrades: false
    summary: kv_role is missing or wrong
    match:
      - 'Please specify kv_(?:disagg_)?role|Unsupported kv_role|Input should be ''kv_producer'''
    explains: [flag-rejected, kv-config-not-json, kv-config-unknown-key]
    cause: Every connector needs a role.
    fix: Set `"kv_role"` to kv_producer on prefill, and kv_consumer on decode.

  - id: nixl-ignores-storage-path
    degrades: false
    severity: warning
    summary: NixlConnector ignores shared_storage_path
    cause: >-
      Only ExampleConnector reads that key, and it is for debugging: a prompt longer than one chunk kills
      decode. NIXL moves KV over UCX, and writes no file.
    fix: >-
      For KV through a tmpfs, use pdctl's TmpfsConnector: set `transfer.connector: tmpfs` and
      `transfer.tmpfs.path` to {path} in the topology. Mounting a tmpfs there may need root.

  - id: kv-config-legacy-keys
    degrades: false
    summary: >-
      {keys|Old keys} in the connector's config: no effect, and rejected by newer releases
    match:
      - '(?:unexpected keyword argument|Unexpected keyword argument.{0,10}) ''(?P<keys>kv_rank|kv_parallel_size|kv_ip|kv_buffer_size)'''
    explains: [flag-rejected, kv-config-not-json, kv-config-unknown-key]
    cause: >-
      They served connectors that have been removed. They do nothing for NixlConnector, and vLLM 0.32 and
      later reject them.
    fix: Remove them.

  - id: kv-config-unknown-key
    degrades: false
    summary: --kv-transfer-config has a key or a value that vLLM does not know
    match:
      - 'validation errors? for KVTransferConfig|KVTransferConfig\S* got an unexpected keyword'
    explains: [flag-rejected, kv-config-not-json]
    cause: >-
      vLLM rejects unknown keys, and the set differs between releases. kv_rank, kv_parallel_size, kv_ip and
      kv_buffer_size are gone in 0.32.
    fix: >-
      Remove {key|the key}, or correct it to {meant|one that this release has}. A connector's own settings
      go inside kv_connector_extra_config.

  - id: kv-buffer-device-wrong
    summary: kv_buffer_device does not fit the platform
    match:
      - 'with \w+ kv_buffer is not supported|\bcpu is not supported\.'
    cause: >-
      Before 0.18 it defaults to cuda on every platform. NIXL on a CPU needs 0.11.1, and `xpu` needs 0.17.
    fix: >-
      Set `"kv_buffer_device": "cpu"`, and upgrade an older vLLM.

  - id: no-connector
    severity: warning
    summary: Requests ask for a KV transfer, and the engine has no connector
    match:
      - 'Got kv_transfer_params, but no KVConnector found'
    cause: >-
      The router speaks the prefill/decode protocol, but this engine was started without a connector, so
      decode computes every prompt again.
    fix: >-
      Start both engines with a `--kv-transfer-config` that names NixlConnector, or run them with `pdctl
      up`.

  - id: handle-invalid
    summary: The proxy did not pass a valid handle between prefill and decode
    match:
      - 'Got invalid KVTransferParams|KeyError: ''(?:kv_transfer_params|remote_(?:block_ids|engine_id|host|port|request_id|bootstrap_addr)|do_remote_\w+|transfer_id)'''
      - 'Request id \S+ does not contain hostname and port|Missing transfer_id in kv_transfer_params'
      - 'KeyError: ''remote_\w+''|Conflict engine id'
    cause: >-
      The proxy speaks another connector's protocol, or an older one; or the request went straight to an
      engine; or prefill has no connector.
    fix: Send requests through the proxy that goes with this connector and this vLLM, such as `pdctl proxy`.

  - id: connector-lacks-hybrid-support
    summary: The connector can't serve this hybrid model
    match:
      - 'Hybrid KV cache manager is disabled but failed|does not support HMA but HMA is enabled|Failed to promote local KV cache specs|use connectors that support HMA'
      - 'HMA should not be enabled unless|requires all sub-connectors to support HMA'
    cause: >-
      The model mixes attention with state-space or sliding-window layers, and needs the hybrid KV cache
      manager (HMA). A connector that does not support HMA switches it off, or refuses it.
    fix: >-
      Use a connector that supports it, such as a recent NixlConnector, with
      `--no-disable-hybrid-kv-cache-manager`; or drop the connector. A model with sliding windows only can
      run with `--disable-hybrid-kv-cache-manager`.

  - id: nixl-state-unsupported
    summary: NIXL can't carry this model's kind of state
    match:
      - 'Conv transfer only supports|Conv split not supported for mamba_type'
    cause: It knows the states of Mamba and of gated delta nets, but not short convolutions such as LFM2's.
    fix: 'Use pdctl''s `connector: tmpfs` on one host, or serve the model unsplit, as a `unified:` role.'

  - id: expandable-segments
    degrades: false
    summary: The connector can't be used with expandable segments
    match:
      - 'incompatible with PYTORCH_CUDA_ALLOC_CONF'
    cause: That allocator can move the KV cache's pages after the connector has registered them.
    fix: Turn it off.
    commands:
      - unset PYTORCH_CUDA_ALLOC_CONF

  - id: connector-setting-conflicts
    summary: The connector lacks a setting that it needs
    match:
      - 'KeyError: ''(?:http_port|proxy_ip|proxy_port|connectors|shared_storage_path)''|assert .{1,4}[dt]p_size.{1,4} in'
    cause: It reads that key without a default.
    fix: Give it in kv_connector_extra_config.

  - id: example-connector-crash
    summary: ExampleConnector loaded less KV than the prompt needs
    match:
      - 'in inject_kv_into_layer|(?:No such file or directory).{0,200}self_attn\S*\.safetensors'
    explains: [example-connector-in-use]
    cause: >-
      It is vLLM's debugging connector. It saves only the first chunk of a prompt (2,048 tokens by default),
      and takes a half-written folder for a hit, so a longer prompt kills the decode engine.
    fix: >-
      Use pdctl's TmpfsConnector (`transfer.connector: tmpfs`), or NixlConnector.

  - id: example-connector-in-use
    degrades: false
    severity: warning
    summary: This connector is for debugging only
    cause: A prompt longer than one prefill chunk kills decode, and it never deletes a file.
    fix: >-
      Use pdctl's TmpfsConnector (`transfer.connector: tmpfs`), or NixlConnector.

  - id: mooncake-fails
    kind: symptom
    summary: Mooncake's transfer engine failed
    match:
      - 'Mooncake.{0,40}(?:initialization failed|transfer failed|registration failed)|No (?:available RNIC|RDMA devices found|matched device found)'
      - '(?:nvlink_transport|rdma_transport|rdma_context|rdma_endpoint|worker_pool|tcp_transport)\.cpp:\d+\]? .{0,100}(?:fail|not found|error)'
      - 'TransferEngine initialization failed|No KV cache tensors were registered with Mooncake'
    explains: [mooncake-peer-silent]
    cause: >-
      It found no usable RDMA device, could not register the cache, or can't reach its peer or its metadata
      server.
    fix: Check the device name and the addresses in its settings. Without RDMA, set its protocol to tcp.

  - id: kv-port-taken
    summary: Two engines use the same kv_port
    match:
      - 'Address already in use.{0,60}:145\d\d'
      - 'KVCacheSendingThread encountered exception.{0,200}Address already in use'
    explains: [port-taken]
    cause: Every engine on a host has the same default, 14579.
    fix: Give each its own `"kv_port"`, far enough apart for one port a rank.

  - id: removed-connector-stalls
    degrades: false
    severity: warning
    summary: This connector is known to stall, and has been removed
    match:
      - 'exception in KV receiving thread|"kv_connector": ?"P2pNcclConnector"|connector with name: P2pNcclConnector'
    unless:
      - 'Unsupported connector type'
    cause: >-
      PyNcclConnector times out when idle. P2pNcclConnector pairs tensors by request id, so it needs its own
      proxy, and hangs where vLLM adds a random suffix to the id.
    fix: >-
      Move to NixlConnector. Meanwhile, for P2pNcclConnector, set VLLM_DISABLE_REQUEST_ID_RANDOMIZATION=1 on
      both sides.

  - id: mooncake-metadata-unreachable
    summary: Mooncake can't reach its metadata server or its master
    match:
      - 'Error from http client|Failed to (?:retrieve|register|update) segment descriptor|Failed to open segment|(?:Unable|Failed) to (?:connect to|find) (?:the )?(?:master|etcd|metadata)'
    needs:
      - 'mooncake|transfer_(?:metadata|task|engine)'
    explains: [mooncake-fails]
    cause: >-
      The server is not running at the configured address, an HTTP proxy is in the way, or the peer's entry
      is gone. A wheel whose HTTP client clashes with another library's gives the same message.
    fix: >-
      Start mooncake_master and the metadata server, and put their host in no_proxy; or set the metadata
      server to P2PHANDSHAKE.

  - id: offload-pool-full
    summary: LMCache's memory pool is full
    match:
      - 'Failed to allocate memory (?:for tensor|block).{0,120}no memory is available'
    cause: The pool is smaller than the KV that is in flight, or entries are never released.
    fix: Raise LMCACHE_MAX_LOCAL_CPU_SIZE, and upgrade LMCache.

  - id: decode-recomputes
    severity: warning
    summary: Decode computes every prompt again
    cause: >-
      Its external prefix cache hit rate stays at zero, so no KV arrives. Most often the proxy does not pass
      prefill's kv_transfer_params on, or speaks another connector's protocol.
    fix: Send requests through the proxy that goes with this connector, such as `pdctl proxy`.
    cases:
      - settings:
          - 'kv_connector=LMCache'
        cause: >-
          Its external prefix cache hit rate stays at zero: it does not find prefill's entries in LMCache.
        fix: Give both sides the same PYTHONHASHSEED, chunk size and storage backend.

  - id: hybrid-manager-off
    summary: The connector made vLLM turn its hybrid KV cache manager off
    match:
      - 'Turning off hybrid kv cache manager'
    leads_to:
      - '\[(?:connector-lacks-hybrid-support|kv-pages-do-not-fit)\]|unify_hybrid_kv_cache_specs|MambaSpec|\bHMA\b'
    cause: >-
      This model mixes attention with state-space or sliding-window layers, and can't be served without that
      manager (HMA). vLLM turns it off for a connector that does not declare support.
    fix: >-
      Use a connector that supports it, such as a recent NixlConnector, with
      `--no-disable-hybrid-kv-cache-manager`; or drop the connector.

  - id: mooncake-peer-silent
    kind: symptom
    involves_peer: true
    summary: Mooncake got no answer from the other side
    match:
      - 'Failed to (?:connect to|register .{1,80} with the Mooncake) bootstrap server|Error registering .{1,80} with bootstrap server|pulling kv_caches for \S+ failed|Failed to receive ACK|Failed to (?:send data to \S+|receive data) after \d+ retries|(?:Send|Receive) failed after all retries|Failed to transfer KV cache for request'
    cause: The peer has died, or its bootstrap or handshake port can't be reached.
    fix: Check the peer's address, and open its kv_port range or VLLM_MOONCAKE_BOOTSTRAP_PORT.

  - id: proxy-drops-handle
    severity: warning
    summary: This example proxy does not pass prefill's handle to decode
    match:
      - 'disagg_(?:proxy_demo|proxy_server|prefill_proxy_server)\.py'
    settings:
      - 'kv_connector=Nixl'
    cause: >-
      It was written for other connectors. NixlConnector needs kv_transfer_params from prefill's answer, so
      decode computes every prompt again.
    fix: Use `pdctl proxy`, or vLLM's toy_proxy_server.py for NIXL.

  - id: proxy-cannot-reach-engine
    kind: symptom
    involves_peer: true
    summary: A proxy or a client lost its connection to an engine
    match:
      - 'ClientConnectorError|ServerDisconnectedError|httpx\.(?:ConnectError|RemoteProtocolError|ReadError)'
      - 'openai\.APIConnectionError|curl: \(7\)'
    unless:
      - 'huggingface|modelscope'
    cause: The engine is not ready yet, has died, or listens on another address.
    fix: Wait for its /health to answer, check the address and port, and put the engine's host in no_proxy.
