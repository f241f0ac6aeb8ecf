cpu-op-missing:
  - |
    AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'
op-missing:
  - |
    RuntimeError: Tried to instantiate class '_core_C.ScalarType', but it does not exist!
  - |
    AttributeError: '_OpNamespace' '_moe_C' object has no attribute 'topk_softmax'
extension-absent:
  - |
    ImportError: vllm.vllm_flash_attn requires the CUDA flash attention extensions
  - |
    ModuleNotFoundError: No module named 'vllm._C'
extension-not-needed:
  - |
    INFO Platform plugin ascend is activated
    WARNING Failed to import from vllm._C with ImportError('libcudart.so.12: cannot open shared object file')
  - |
    INFO Automatically detected platform xpu.
    WARNING Failed to import from vllm._C: ModuleNotFoundError("No module named 'vllm._C'")
  - |
    INFO Platform plugin ascend is activated
    WARNING Failed to import from vllm._C with ImportError('libgomp.so.1: cannot open shared object file')
extension-does-not-load:
  - |
    WARNING Failed to import from vllm._C: ImportError('file too short')
    AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'
libnuma-missing:
  - |
    WARNING Failed to import from vllm._C: ImportError('libnuma.so.1: cannot open shared object file')
    AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'
openmp-symbol-missing:
  - |
    ImportError: /env/vllm/_C.abi3.so: undefined symbol: __kmpc_fork_call
op-signature-mismatch:
  - |
    RuntimeError: Inferred operator schema for a C++ kernel function doesn't match
  - |
    RuntimeError: _C::rotary_embedding() expected at most 6 argument(s) but received 8 argument(s).
op-for-other-device:
  - |
    RuntimeError: "cat_cpu" not implemented for 'Float8_e5m2'
  - |
    NotImplementedError: Could not run '_C::rms_norm' with arguments from the 'CPU' backend.
op-registered-twice:
  - |
    RuntimeError: Only a single TORCH_LIBRARY can be used to register the namespace _C; please put all of your definitions in a single block
import-fails:
  - |
    pdctl probe: import of torch failed
compile-fails:
  - |
    File "/env/torch/_dynamo/exc.py", line 1, in unimplemented
    torch._dynamo.exc.Unsupported: call_method
import-slow:
  - |
    pdctl probe: import of torch did not end in 120 s
compile-cache-damaged:
  - |
    RuntimeError: Bytes object is corrupted, checksum does not match.
cpu-mamba2-prefix-cache:
  - |
    Traceback (most recent call last):
      File "/venv/vllm/model_executor/layers/mamba/mamba_mixer2.py", line 880, in conv_ssm_forward
        varlen_states[last_chunk_indices_p]
    IndexError: index 2 is out of bounds for dimension 0 with size 1
