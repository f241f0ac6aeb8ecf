"""A stand-in for vLLM, for quick fault tests. It never replaces the runs in tests/real.

It has vLLM's processes, and runs the real tmpfs protocol on real pool files. Its "KV" is the prompt's
token ids, and each new token is a hash of all before it, so wrong KV gives a wrong answer. Where placement
and memory are concerned it does what vLLM does and no more (`machine.py`), so that it fails where vLLM would.
"""
