"""Each engine's flags and environment."""
