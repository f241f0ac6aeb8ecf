# Prefill on one AMD GPU and decode on another.
# KV goes through NIXL, so the engine needs the nixl_rocm package.
version: 1
model: Qwen/Qwen3-4B
platform: rocm
prefill: {devices: [0]}
decode: {devices: [1]}
