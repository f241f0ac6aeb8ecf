# No split: plain engines behind the same proxy, to compare against.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
platform: cpu
unified: {}
