"""Conversations through pdctl's proxy and through vllm-router's cache-aware policy, on mock engines."""
