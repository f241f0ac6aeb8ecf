"""Proving that KV moves between engines: the canary, which `up` runs too, and the proxy's use of it."""
