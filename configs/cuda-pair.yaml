# Prefill on one NVIDIA GPU and decode on another.
# KV goes from card to card with NIXL.
version: 1
model: Qwen/Qwen3-4B
platform: cuda
prefill: {devices: [0]}
decode: {devices: [1]}
