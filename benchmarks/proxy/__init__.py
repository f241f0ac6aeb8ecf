"""pdctl's proxy beside vllm-router and vLLM's toy proxy, on mock engines."""
