"""Stage 4: what the engines need, what the machine has, and the caches, context and steps that fit."""
