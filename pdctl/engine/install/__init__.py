"""`pdctl install`: make a vLLM environment, whole or not at all."""
