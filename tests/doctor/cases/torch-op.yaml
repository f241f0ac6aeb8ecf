cpu-op-missing:
  - |
    AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'
op-missing:
  - |
    AttributeError: '_OpNamespace' '_moe_C' object has no attribute 'topk_softmax'
extension-absent:
  - |
    ModuleNotFoundError: No module named 'vllm._C'
extension-not-needed:
  - |
    INFO Automatically detected platform xpu.
    WARNING Failed to import from vllm._C: ModuleNotFoundError("No module named 'vllm._C'")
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
    RuntimeError: _C::rotary_embedding() expected at most 6 argument(s) but received 8 argument(s).
op-for-other-device:
  - |
    NotImplementedError: Could not run '_C::rms_norm' with arguments from the 'CPU' backend.
op-registered-twice:
  - |
    RuntimeError: Only a single TORCH_LIBRARY can be used to register the namespace _C; please put all of your definitions in a single block
import-fails:
  - |
    pdctl probe: import of torch hung
