port-taken:
  - |
    OSError: [Errno 98] Address already in use
address-not-local:
  - |
    RuntimeError: [enforce fail at device.cc:83] ifa != nullptr. Unable to find address for: eth0
model-gated:
  - |
    OSError: You are trying to access a gated repo.
hub-unreachable:
  - |
    OSError: We couldn't connect to 'https://huggingface.co' to load the files, and couldn't find them in the cached files.
model-not-found:
  - |
    huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/models/x'.
  - |
    OSError: Can't load tokenizer for '/models/a'.
model-files-damaged:
  - |
    safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge
model-unsupported:
  - |
    ValueError: Model architectures ['NewForCausalLM'] are not supported for now.
old-cpu-worker:
  - |
    TypeError: ModelInputForCPU.__init__() got an unexpected keyword argument 'selected_token_indices'
flag-rejected:
  - |
    vllm: error: unrecognized arguments: --disable-log-requests
heads-do-not-divide:
  - |
    ValueError: Total number of attention heads (9) must be divisible by tensor parallel size (2).
  - |
    AssertionError: 30 is not divisible by 4
too-many-open-files:
  - |
    OSError: [Errno 24] Too many open files
disk-full:
  - |
    OSError: [Errno 28] No space left on device: '/data/hub/blob'
request-rejected:
  - |
    ERROR ValueError: This model's maximum context length is 4096 tokens. However, you requested 5000 tokens.
model-inspection-failed:
  - |
    ValueError: Model architectures ['LlamaForCausalLM'] failed to be inspected. Please check the logs for more details.
segmentation-fault:
  - |
    Segmentation fault (core dumped)
engine-died:
  - |
    vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.
unknown-error:
  - |
    socket.herror: [Errno 1] Unknown host
  - |
    ZeroDivisionError: division by zero
setting-refused:
  - |
    NotImplementedError: Beam pruning is not supported with pipeline stages.
shutdown-noise:
  - |
    INFO:     Application startup complete.
    INFO:     Shutting down
    RuntimeError: Event loop is closed
engine-hangs:
  - |
    INFO 03-01 10:00:00 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: 4.0%
    INFO 03-01 10:00:10 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: 4.0%
    INFO 03-01 10:00:20 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: 4.0%
start-hangs:
  - |
    INFO 03-01 10:00:00 [pynccl.py:1] vLLM is using nccl==2.27.5
stopped-while-starting:
  - |
    KeyboardInterrupt: terminated
interrupted-while-starting:
  - |
    INFO Initializing a V1 LLM engine (v0.20.0)
    KeyboardInterrupt
start-timed-out:
  - |
    TimeoutError: Timed out waiting for engine core processes to start.
worker-timed-out:
  - |
    TimeoutError: RPC call to execute_model timed out.
weights-do-not-fit-model:
  - |
    KeyError: 'layers.0.mlp.down_proj.weight_scale'
config-unreadable:
  - |
    ERROR Unable to read the config file at a.yaml. Check path correctness
main-guard-missing:
  - |
    RuntimeError: An attempt has been made to start a new process before the
service-variable-clash:
  - |
    ValueError: invalid literal for int() with base 10: 'tcp://192.0.2.1:80'
folder-not-writable:
  - |
    PermissionError: [Errno 13] Permission denied: '/.config'
user-unknown:
  - |
    KeyError: 'getpwuid(): uid not found: 1234'
host-name-unknown:
  - |
    socket.gaierror: [Errno -2] Name or service not known
quantisation-flag-wrong:
  - |
    ValueError: Cannot find the config file for gptq
output-garbage:
  - |
    Prompt: 'Hello', Generated text: '!!!!!!!!!!!!!!!!!!!!'
requests-fail:
  - |
    INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 500 Internal Server Error
