# Prefill and decode on one socket: pdctl divides its NUMA nodes, or else its cores.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
platform: cpu
fallback: split
prefill: {socket: 0}
decode: {socket: 0}
