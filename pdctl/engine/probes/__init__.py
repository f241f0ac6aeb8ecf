"""Scripts that run in the engine's interpreter: see probe.py."""
