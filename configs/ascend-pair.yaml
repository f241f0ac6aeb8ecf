# Prefill on one Ascend NPU and decode on another.
# KV goes through Mooncake, which needs /etc/hccn.conf.
version: 1
model: Qwen/Qwen3-8B
platform: ascend
prefill: {devices: [0]}
decode: {devices: [1]}
