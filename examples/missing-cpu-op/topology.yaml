# What `vllm serve Qwen/Qwen2.5-7B-Instruct` does on a CPU: one role, and no split.
version: 1
name: qwen
model: Qwen/Qwen2.5-7B-Instruct
platform: cpu
unified: {}
