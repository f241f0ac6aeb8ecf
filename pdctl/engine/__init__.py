"""What is installed: vLLM environments, their versions, and models."""
