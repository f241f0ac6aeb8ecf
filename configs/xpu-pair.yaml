# Prefill on one Intel GPU and decode on another.
# The model suits a 24 GiB Arc Pro B60. KV goes through shared host memory.
version: 1
model: Qwen/Qwen3-8B
platform: xpu
prefill: {devices: [0]}
decode: {devices: [1]}
