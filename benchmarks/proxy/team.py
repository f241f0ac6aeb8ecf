"""Flags that turn on all that a team uses: keys, limits and the record of usage."""

import hashlib
import json
import time
from pathlib import Path

from pdctl.proxy.usage import store

BUSY_KEYS = 16  # that send the load. A key's first request waits for its slow hash.
MANY_KEYS, DAYS = 10_000, 100
# Checked for each request, and never reached.
LIMITS = {"requests_per_minute": 10**8, "tokens_per_minute": 10**12, "max_active": 10**6}


def key(number: int) -> str:
    return hashlib.sha256(b"%d" % number).hexdigest()[:48]


def team_flags(folder: Path, keys: int, days: int) -> list[str]:
    """Each key has made a request on each of so many days, which is the most rows that they can take."""
    key_file, usage_file = folder / f"keys-{keys}.txt", folder / f"usage-{keys}.sqlite"
    names = [f"user-{number}" for number in range(keys)]
    key_file.write_text("".join(f"{key(number)}\t{name}\n" for number, name in enumerate(names)))
    today = int(time.time()) // store.DAY * store.DAY
    for day in range(today - days * store.DAY, today, store.DAY):
        store.add(usage_file, {(day, name, "mock"): (1, 0, 1000, 0, 1) for name in names}, day)
    clients = json.dumps({"default": LIMITS, names[0]: {"weight": 2}})
    return [f"--api-key-file={key_file}", f"--usage-file={usage_file}", f"--clients={clients}"]
