cuda-vllm-wrong-torch:
  - |
    vllm==0.24.0
    torch==2.11.0+cpu
    flashinfer-python==0.6.9
  - |
    ImportError: libc10_cuda.so: cannot open shared object file: No such file or directory
vllm-for-other-platform:
  - |
    vllm 0.26.0+xpu
    $ vllm serve org/model --device cpu
torch-for-other-platform:
  - |
    AssertionError: Torch not compiled with XPU enabled
torch-without-cuda:
  - |
    AssertionError: Torch not compiled with CUDA enabled
no-platform:
  - |
    RuntimeError: Failed to infer device type, please set the environment variable `VLLM_LOGGING_LEVEL=DEBUG`
two-platforms:
  - |
    RuntimeError: Only one platform plugin can be activated, but got: ['cuda', 'cpu']
cuda-major-mismatch:
  - |
    vLLM Version : 0.24.0
    [pip3] torch==2.11.0+cu128
    [pip3] flashinfer-python==0.6.9
cuda-runtime-missing:
  - |
    ImportError: libcudart.so.13: cannot open shared object file: No such file or directory
mixed-cuda-packages:
  - |
    nvidia-nccl-cu12==2.27.3
    nvidia-nccl-cu13==2.28.9
    torch==2.11.0
cuda-libraries-clash:
  - |
    ImportError: /env/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommWindowRegister
wrong-torch-version:
  - |
    vllm==0.27.1+cpu
    torch==2.11.0+cpu
    AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'
extension-abi:
  - |
    ImportError: /env/vllm/_C.abi3.so: undefined symbol: _ZN3c104cuda9SetDeviceEab
undefined-symbol:
  - |
    ImportError: /env/lib/libfoo.so: undefined symbol: foo_init
library-missing:
  - |
    node:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file
    ImportError: libacme.so.2: cannot open shared object file: No such file or directory
  - |
    ImportError: libGL.so.1: cannot open shared object file: No such file or directory
torchvision-mismatch:
  - |
    RuntimeError: operator torchvision::nms does not exist
  - |
    torch==2.9.1
    torchvision==0.22.0
torchaudio-mismatch:
  - |
    OSError: Could not load this library: /env/torchaudio/lib/_torchaudio.abi3.so
  - |
    torch==2.8.0+cpu
    torchaudio==2.11.0
torchcodec-mismatch:
  - |
    RuntimeError: Could not load libtorchcodec. Likely causes:
lazy-import-failed:
  - |
    ModuleNotFoundError: Could not import module 'ProcessorMixin'. Are this object's requirements defined correctly?
torch-api-mismatch:
  - |
    AttributeError: module 'torch' has no attribute 'float8_e8m0fnu'
transformers-mismatch:
  - |
    ValueError: 'aimv2' is already used by a Transformers config, pick another name.
numpy-mismatch:
  - |
    ImportError: Numba needs NumPy 2.2 or less. Got NumPy 2.3.
vllm-metadata-missing:
  - |
    importlib.metadata.PackageNotFoundError: No package metadata was found for vllm
package-shadowed:
  - |
    AttributeError: module 'vllm_ascend' has no attribute 'register'
  - |
    ImportError: cannot import name 'LLM' from 'vllm' (unknown location)
module-missing:
  - |
    bash: vllm: command not found
  - |
    ModuleNotFoundError: No module named 'uvloop'
python-unsupported:
  - |
    TypeError: type 'queue.SimpleQueue' is not subscriptable
  - |
    ImportError: cannot import name 'StrEnum' from 'enum'
  - |
    Python version : 3.10.12
    vLLM Version : 0.33.0
uv-run-resyncs:
  - |
    $ VLLM_CPU_KVCACHE_SPACE=8 uv run vllm serve org/model
gpus-unused:
  - |
    PyTorch version: 2.13.0+cpu
    GPU 0: NVIDIA GeForce RTX 3060
windows-unsupported:
  - |
    ModuleNotFoundError: No module named 'resource'
source-build-fails:
  - |
    ERROR: Failed building wheel for vllm
requirements-conflict:
  - |
    ERROR: No matching distribution found for torch==2.13.0+cpu
pin-broken:
  - |
    vllm 0.27.1 requires torch==2.13.0, but you have torch 2.11.0 which is incompatible.
cuda-kernels-on-other-platform:
  - |
    $ vllm serve m --device cpu
    ModuleNotFoundError: No module named 'xformers'
built-for-other-python:
  - |
    ImportError: /env/a.so: undefined symbol: _PyThreadState_UncheckedGet
torch-install-broken:
  - |
    ImportError: /env/torch/lib/libtorch_cpu.so: undefined symbol: iJIT_IsProfilingActive
windows-lacks-extension:
  - |
    File "C:\env\Lib\site-packages\vllm\cuda.py", line 1, in <module>
    ModuleNotFoundError: No module named 'vllm._C'
kernel-left-out:
  - |
    ImportError: /src/vllm/_moe_C.abi3.so: undefined symbol: _Z12fancy_gatherRN2at6TensorES1_
fell-back-to-v0:
  - |
    WARNING --some-flag is not supported by the V1 Engine. Falling back to V0.
    ValueError: XPU backend only supports V1.
engine-version-wrong:
  - |
    NotImplementedError: VLLM_USE_V1=1 is not supported with --guided-decoding-backend.
optional-package-missing:
  - |
    ImportError: Please install vllm[video] for video support
torchvision-missing:
  - |
    ModuleNotFoundError: No module named 'torchvision'
interface-mismatch:
  - |
    ImportError: cannot import name 'cdiv' from 'vllm.utils' (/env/vllm/utils/__init__.py)
  - |
    ImportError: cannot import name 'autotuner' from 'flashinfer'
  - |
    TypeError: EngineArgs.__init__() got an unexpected keyword argument 'old'
