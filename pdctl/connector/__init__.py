"""The tmpfs KV connector. It runs inside vLLM, as a copy named `pdctl_connector`, so imports are relative.

`connector.py` hands vLLM's hooks to `scheduler_side.py` and `worker_side.py`, which talk in `messages.py`.

Prefill's KV pool is a file on a tmpfs. When a prompt is done, prefill holds its blocks and writes a lease;
decode copies the blocks that it lacks and deletes the lease. Prefill reuses blocks only after their lease
is gone, so a lease that still exists after the copy proves the copy valid.

A cache on a device can't be a file. There the pool is a staging file, which prefill copies prompts into.

A prompt without a lease is loaded from peers' caches (`sharing.py`), or from the disk cache (`store.py`).
"""

LENDING_VARIABLE = "PDCTL_LENDING"  # the plan's settings for the lending worker, as JSON
MARK_VARIABLE = "PDCTL_RUN"  # by which pdctl knows the processes of a run, and of each of its engines
STEP_FILE_VARIABLE = "PDCTL_STEP_FILE"  # names the file that step_size.py reads
