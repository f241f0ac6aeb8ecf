"""Which weights an engine has loaded for each LoRA adapter. vLLM's hashes cover only a name and a path.

A worker stamps an adapter as it reads the files, and adds a line to a file of its own. The scheduler adds the
stamp to each request's `cache_salt`, and so to the prefix cache, the shared index and the lease.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from .fingerprint import digest
from .folder import new_name, open_private
from .pool import ADAPTERS, create_locked
from .transfers import Request


class AdapterLog:
    """In a worker. vLLM loads adapters between steps, when a connector has no way to tell the scheduler."""

    def __init__(self, folder: Path) -> None:
        self.path, self._descriptor = create_locked(folder, ADAPTERS)
        self._stamps: dict[int, str] = {}

    def watch(self, manager_class: Any, find_folder: Callable[[str], str]) -> None:
        """vLLM has no hook for this. It also reads an adapter again after it has evicted it."""
        load = manager_class._load_adapter

        def load_and_stamp(manager: Any, lora_request: Any) -> Any:
            folder = Path(find_folder(lora_request.lora_path))
            before = _contents(folder)
            adapter = load(manager, lora_request)
            layout = getattr(lora_request, "is_3d_lora_weight", False)
            # If the files changed meanwhile, nobody knows what was read, so it matches no other engine's.
            stamp = digest(before, layout) if before == _contents(folder) else new_name()
            if self._stamps.get(lora_request.lora_int_id) != stamp:
                self._stamps[lora_request.lora_int_id] = stamp
                os.write(self._descriptor, json.dumps([lora_request.lora_int_id, stamp]).encode() + b"\n")
            return adapter

        manager_class._load_adapter = load_and_stamp


class LoadedAdapters:
    """In the scheduler, from the log of each rank."""

    def __init__(self, logs: Sequence[Path]) -> None:
        self._logs = [open_private(path, os.O_RDONLY) for path in logs]
        self._unread = [b""] * len(logs)
        self._stamps: list[dict[int, str]] = [{} for _ in logs]

    def salt(self, request: Request) -> None:
        if request.lora_request:
            request.cache_salt = (request.cache_salt or "") + self._suffix(request)
            del request.block_hashes[:]
            request.update_block_hashes()

    def is_current(self, request: Request) -> bool:
        """False if its adapter has been replaced since it came, so that its KV may be of either."""
        return not request.lora_request or bool(request.cache_salt.endswith(self._suffix(request)))

    def _suffix(self, request: Request) -> str:
        for rank, log in enumerate(self._logs):
            written = b"".join(iter(partial(os.read, log, 2**16), b""))
            *lines, self._unread[rank] = (self._unread[rank] + written).split(b"\n")
            self._stamps[rank].update(map(json.loads, lines))
        return "/" + digest([stamps.get(request.lora_request.lora_int_id) for stamps in self._stamps])


def _contents(folder: Path) -> list[tuple[str, str]]:
    """By content, since each container of a pod may download its own copy."""
    files = (path for path in sorted(folder.glob("adapter_*")) if path.is_file())
    return [(path.name, _hash_file(path, *_version(path.stat()))) for path in files]


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _hash_file(path: Path, *version: int) -> str:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            content.update(chunk)
    return content.hexdigest()
