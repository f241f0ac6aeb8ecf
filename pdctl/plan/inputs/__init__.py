"""Stage 1: the topology's settings, read once, and every refusal that needs no hardware."""
