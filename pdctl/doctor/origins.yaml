# What doctor says of the code that raised an error. A package that is not listed is blamed by its name alone.
packages:
  - name: vllm
    modules: vllm
    tracker: github.com/vllm-project/vllm
  - name: torch
    modules: torch
    tracker: github.com/pytorch/pytorch
    advice: Each release of vLLM needs one release of torch, built for its platform.
  - name: vllm-ascend
    modules: vllm_ascend\w*
    tracker: github.com/vllm-project/vllm-ascend
    advice: >-
      vllm-ascend works only with the vLLM of the same number, and with the torch_npu, CANN and triton-ascend
      of its version table.
  - name: torch-npu
    modules: torch_npu|torchair
    tracker: github.com/Ascend/pytorch
    advice: torch_npu fits one release of torch and of CANN, which vllm-ascend's version table names.
  - name: vllm-xpu-kernels
    modules: vllm_xpu_kernels
    tracker: github.com/vllm-project/vllm-xpu-kernels
    advice: vLLM's requirements/xpu.txt names the vllm-xpu-kernels that fits.
  - name: intel-extension-for-pytorch
    modules: intel_extension_for_pytorch
    tracker: github.com/intel/intel-extension-for-pytorch
    advice: intel-extension-for-pytorch fits only the torch of the same number.
  - name: nixl
    modules: nixl\w*
    says: \b(?:UCX|NIXL)\b
    tracker: github.com/ai-dynamo/nixl
    advice: >-
      NIXL's wheel brings its own UCX, and has a build for each CUDA (nixl-cu12, nixl-cu13): keep only the one
      for torch's. vLLM may import it even without a connector, so remove it if you transfer no KV with it.
  - name: lmcache
    modules: lmcache\w*
    tracker: github.com/LMCache/LMCache
    advice: Each LMCache is written for a few releases of vLLM, and its wheel is built for one torch and CUDA.
  - name: mooncake-transfer-engine
    modules: mooncake
    tracker: github.com/kvcache-ai/Mooncake
    advice: Mooncake has a build for each platform and CUDA.
  - name: triton
    modules: triton
    tracker: github.com/triton-lang/triton
    advice: Each torch pins one Triton, and each platform has its own. They overwrite one another's files.
  - name: flashinfer-python
    modules: flashinfer(?:_cubin|_jit_cache)?
    tracker: github.com/flashinfer-ai/flashinfer
    advice: >-
      Each vLLM pins one FlashInfer, whose cubin and jit-cache packages need the same version. It keeps what it
      compiled in ~/.cache/flashinfer.
  - name: flash-attn
    modules: flash_attn\w*
    tracker: github.com/Dao-AILab/flash-attention
    advice: flash-attn is built for one torch, and can be removed, since vLLM brings its own copy.
  - name: nvidia-cutlass-dsl
    modules: nvidia_cutlass_dsl|cutlass
    tracker: github.com/NVIDIA/cutlass
  - name: xformers
    modules: xformers
    tracker: github.com/facebookresearch/xformers
    advice: xformers is built for one torch and CUDA.
  - name: deep-gemm
    modules: deep_gemm\w*
    tracker: github.com/deepseek-ai/DeepGEMM
    advice: VLLM_USE_DEEP_GEMM=0 does without DeepGEMM.
  - name: aiter
    modules: aiter
    tracker: github.com/ROCm/aiter
    advice: VLLM_ROCM_USE_AITER=0 does without AITER.
  - name: transformers
    modules: transformers
    tracker: github.com/huggingface/transformers
    advice: transformers must be new enough for the model, and within the range that vLLM requires.
  - name: the model's own code
    modules: transformers_modules
    advice: That code came with the checkpoint, and was written for the transformers in its config.json.
  - name: ray
    modules: ray
    tracker: github.com/ray-project/ray
    advice: On one host, `--distributed-executor-backend mp` does without Ray.

# The first that matches one of vLLM's innermost frames, written as `FILE:LINE in FUNCTION`.
parts:
  - name: KV offloading
    frames: kv_offload|offloading|lmcache
    advice: Run without offloading to confirm it.
  - name: the KV connector
    frames: kv_transfer/|kv_connector|_connector\w*\.py
    cause: >-
      Most often prefill and decode differ, or a handshake or a transfer did not complete; or the connector does
      not support this model's kind of cache.
    advice: Give both sides the same vLLM, tensor-parallel size and block size, and read the other side's log.
  - name: speculative decoding
    frames: spec_decode|_mtp\.py|eagle|rejection_sampler
    advice: Run without `--speculative-config` to confirm it.
  - name: LoRA
    frames: /lora/
    advice: Run without the adapter to confirm it.
  - name: loading the weights
    frames: weight_utils|in \w*(?:load_weights?|weight_loader)
    cause: Most often the checkpoint is quantised or saved in a form that this release does not read.
    advice: Try the original checkpoint.
  - name: quantisation
    frames: /quantization/|kernels/linear/
    cause: Most often this format has no working kernel on this device, or for this shape.
    advice: Try another format, or the unquantised model.
  - name: the expert layers
    frames: fused_moe
    advice: Try without expert parallelism, or with another MoE backend.
  - name: the attention backend
    frames: /attention/
    advice: Try another `--attention-backend`, with `--kv-cache-dtype` and `--block-size` at their defaults.
  - name: structured output
    frames: structured_output|guided_decoding
    advice: Try the request without its schema, or another structured-output backend.
  - name: a tool or reasoning parser
    frames: tool_parsers/|/reasoning/
    advice: Check that the parser is the one for this model.
  - name: multimodal input
    frames: /multimodal/
    advice: Check transformers' version against the model's, or serve text only.
  - name: reading the model's config or tokenizer
    frames: transformers_utils/|/tokenizers/
    cause: Most often the model's files are incomplete, or need another transformers.
    advice: Check the files, and transformers' version against the one in config.json.
  - name: compilation
    frames: compilation/(?:passes|backends|compiler_interface)
    advice: Start with `--enforce-eager` to confirm it.
  - name: the scheduler and its KV cache
    frames: v1/core/
    advice: Try without prefix caching, async scheduling and any connector, one at a time.
  - name: thread and NUMA binding
    frames: cpu_resource_utils|ompmultiprocessing|numa_utils|cpu_binding|in \w*(?:autobind|cpus?_(?:ids?|list))
    cause: Most often the CPUs or NUMA nodes that this process sees are not laid out as it assumes.
    advice: Check what `lscpu -e` shows here. On a CPU, give the lists yourself in VLLM_CPU_OMP_THREADS_BIND.
  - name: shared memory
    frames: /shm_|in \w*_shm\b
    advice: Check `df -h /dev/shm`, and look for an earlier error in the other processes.
  - name: communication between ranks
    frames: /distributed/
    advice: Look for an earlier error in the other ranks, and run on one rank to confirm it.
  - name: the code for this model
    frames: /models/
    advice: Check that this release supports this variant of the model, with these parallel sizes.
