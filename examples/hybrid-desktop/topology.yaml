# Llama 3.2 on the CPU of a desktop with P-cores, E-cores, and GPUs that must stay unused.
version: 1
name: desktop
model: meta-llama/Llama-3.2-1B-Instruct
platform: cpu
engine:
  args: {max-model-len: 8192}
