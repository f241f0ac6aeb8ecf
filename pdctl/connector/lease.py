"""A lease: prefill's promise that some blocks hold a prompt's KV for as long as its file exists.

The file has lines of JSON. The first is the lease. Where KV is staged, each rank adds one when it has copied.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .folder import TransferError, file_in, open_private
from .groups import Blocks

SUFFIX = ".lease"
VERSION = 2


@dataclass(frozen=True)
class Lease:
    name: str
    layout: str  # the engine's fingerprint, under the name that every version of the file has
    prompt: str  # digest of all in the request that decides its KV
    pools: list[str]  # by rank
    blocks: Blocks
    staged: dict[int, Blocks] | None = None  # where each rank has put those in its staging file, so far
    version: int = VERSION

    @property
    def is_ready(self) -> bool:
        return self.staged is None or all(rank in self.staged for rank in range(len(self.pools)))

    def blocks_in_pool(self, rank: int) -> Blocks:
        return self.blocks if self.staged is None else self.staged[rank]


class Leases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, lease: Lease) -> None:
        self._append(lease.name, asdict(lease), os.O_CREAT | os.O_EXCL)

    def mark_staged(self, name: str, rank: int, blocks: Blocks) -> None:
        """It does not bring back a lease that has ended."""
        self._append(name, {"rank": rank, "blocks": blocks})

    def read(self, name: object) -> Lease:
        try:
            with os.fdopen(open_private(file_in(self._folder, name, SUFFIX), os.O_RDONLY)) as file:
                first, *later = file.read().split("\n")
            fields = json.loads(first)
            if fields["version"] not in (1, VERSION) or fields["name"] != name:
                raise TransferError("the lease was written by another release of the connector")
            if fields["version"] == 1:  # it knew one group
                fields["blocks"] = [fields["blocks"]]
            lease = Lease(**{**fields, "blocks": _lists(fields["blocks"])})
            if lease.staged is None:
                return lease
            marks = map(json.loads, later[:-1])  # the last is empty, or is being written
            return replace(lease, staged={mark["rank"]: _lists(mark["blocks"]) for mark in marks})
        except FileNotFoundError:
            raise TransferError("the lease has ended") from None
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise TransferError(f"the lease is unreadable: {error}") from None

    def exists(self, name: str) -> bool:
        return file_in(self._folder, name, SUFFIX).exists()

    def end(self, name: object) -> None:
        with suppress(TransferError, OSError):
            file_in(self._folder, name, SUFFIX).unlink()

    def end_orphans(self, live_pools: set[str]) -> None:
        """End the leases of prefills that died, which nobody else would."""
        for path in self._folder.glob(f"*{SUFFIX}"):
            with suppress(TransferError):
                if not live_pools.issuperset(self.read(path.stem).pools):
                    self.end(path.stem)

    def _append(self, name: str, fields: object, flags: int = 0) -> None:
        path = file_in(self._folder, name, SUFFIX)
        try:
            with os.fdopen(open_private(path, os.O_WRONLY | os.O_APPEND | flags), "wb") as file:
                file.write(json.dumps(fields).encode() + b"\n")
        except OSError:
            self.end(name)
            raise


def _lists(blocks: Blocks) -> Blocks:
    return [list(group) for group in blocks]
