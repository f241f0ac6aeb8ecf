# Prefill on one socket and decode on the other, with KV through a tmpfs.
# It runs anywhere: with only one socket, the cores are split instead.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
platform: cpu
fallback: split
prefill: {socket: 0}
decode: {socket: 1}
