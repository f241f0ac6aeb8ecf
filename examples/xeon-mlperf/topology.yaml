# After Intel's MLPerf v6.1 entry: Llama 3.1 8B in int8 on two Xeon 6980P. This file has not run.
version: 1
name: summaries
model: RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8
platform: cpu
workload: summary
engine:
  args:
    max-model-len: 2668
    max-num-seqs: 128
    enable-prefix-caching: false # the benchmark's articles share no prefix
    enforce-eager: false
prefill:
  args: {max-num-batched-tokens: 16384}
