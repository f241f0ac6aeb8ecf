"""What the engines need, what the machine has, and the KV caches that fit."""
