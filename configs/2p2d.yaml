# Two prefill and two decode engines. With fewer than four cores, they share.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
platform: cpu
oversubscribe: true
prefill: {replicas: 2}
decode: {replicas: 2}
