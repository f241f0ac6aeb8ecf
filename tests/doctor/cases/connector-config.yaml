connector-unknown:
  - |
    ValueError: Unsupported connector type: PyNcclConnector
  - |
    vllm==0.27.1
    vllm serve m --kv-transfer-config '{"kv_connector":"P2pNcclConnector","kv_role":"kv_producer"}'
connector-for-other-engine:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"PyNcclConnector","kv_role":"kv_producer"}'
    ERROR 01-01 10:00:00 [core.py:1] EngineCore failed to start.
  - |
    TypeError: MyConnector.__init__() takes 3 positional arguments but 4 were given
connector-package-missing:
  - |
    ModuleNotFoundError: No module named 'lmcache'
  - |
    ERROR Failed to create a connector: Mooncake not available
kv-config-not-json:
  - |
    vllm serve: error: argument --kv-transfer-config: Value {kv_connector:NixlConnector} cannot be converted to <function loads>.
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both",}'
kv-role-wrong:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"prefill"}'
nixl-ignores-storage-path:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer","kv_connector_extra_config":{"shared_storage_path":"/kv"}}'
kv-config-legacy-keys:
  - |
    vllm==0.32.0
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer","kv_rank":1}'
kv-config-unknown-key:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer","kv_bufer_device":"cpu"}'
kv-buffer-device-wrong:
  - |
    RuntimeError: xpu with cuda kv_buffer is not supported.
no-connector:
  - |
    WARNING Got kv_transfer_params, but no KVConnector found. Disabling KVTransfer for this request.
handle-invalid:
  - |
    KeyError: 'remote_request_id'
connector-lacks-hybrid-support:
  - |
    ValueError: Connector FooConnector does not support HMA but HMA is enabled.
expandable-segments:
  - |
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
  - |
    ValueError: KV connector NixlConnector is incompatible with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
connector-setting-conflicts:
  - |
    KeyError: 'http_port'
example-connector-crash:
  - |
    File "/env/v1/example_connector.py", line 1, in inject_kv_into_layer
    RuntimeError: shape mismatch: value tensor of shape [2048, 2, 64]
example-connector-in-use:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"ExampleConnector","kv_role":"kv_both"}'
mooncake-fails:
  - |
    E0101 10:00:00.0 1 worker_pool.cpp:1] Worker: Process failed for slice
  - |
    RuntimeError: Mooncake Transfer Engine initialization failed.
kv-port-taken:
  - |
    zmq.error.ZMQError: Address already in use (addr='tcp://192.0.2.1:14579')
removed-connector-stalls:
  - |
    INFO Creating v1 connector with name: P2pNcclConnector and engine_id: 1
mooncake-metadata-unreachable:
  - |
    E0101 10:00:00.0 1 transfer_task.cpp:1] Failed to open segment host:1
offload-pool-full:
  - |
    Failed to allocate memory for tensor(1) because no memory is available
decode-recomputes:
  - |
    INFO non-default args: {'kv_transfer_config': KVTransferConfig(kv_connector='NixlConnector', kv_role='kv_consumer')}
    INFO 03-01 10:00:00 [loggers.py:1] Engine 000: Avg prompt throughput: 900.0 tokens/s, Avg generation throughput: 20.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 3.0%, External prefix cache hit rate: 0.0%
    INFO 03-01 10:00:10 [loggers.py:1] Engine 000: Avg prompt throughput: 900.0 tokens/s, Avg generation throughput: 20.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 3.0%, External prefix cache hit rate: 0.0%
    INFO 03-01 10:00:20 [loggers.py:1] Engine 000: Avg prompt throughput: 900.0 tokens/s, Avg generation throughput: 20.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 3.0%, External prefix cache hit rate: 0.0%
hybrid-manager-off:
  - |
    WARNING Turning off hybrid kv cache manager because `--kv-transfer-config` is set.
    ValueError: Hybrid KV cache manager is disabled but failed to convert the KV cache specs to one unified type.
mooncake-peer-silent:
  - |
    ERROR Failed to connect to bootstrap server http://192.0.2.1:8998 (1): refused
proxy-drops-handle:
  - |
    vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
    python disagg_proxy_demo.py --prefill a --decode b
proxy-cannot-reach-engine:
  - |
    openai.APIConnectionError: Connection error.
  - |
    httpx.ConnectError: All connection attempts failed
nixl-state-unsupported:
  - |
    NotImplementedError: Conv transfer only supports Mamba1, Mamba2 and GDN models, got mamba_type=SHORT_CONV.
