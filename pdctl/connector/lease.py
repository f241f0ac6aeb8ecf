"""A lease: prefill's promise that some blocks hold a prompt's KV for as long as its file exists."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .folder import TransferError, file_in, open_private

SUFFIX = ".lease"
VERSION = 1


@dataclass(frozen=True)
class Lease:
    name: str
    layout: str  # digest of all that decides what a block's bytes mean
    prompt: str  # digest of all that decides the KV's values
    pools: list[str]  # by rank
    blocks: list[int]
    version: int = VERSION


class Leases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, lease: Lease) -> None:
        path = file_in(self._folder, lease.name, SUFFIX)
        try:
            with os.fdopen(open_private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "w") as file:
                json.dump(asdict(lease), file)
        except OSError:
            self.end(lease.name)
            raise

    def read(self, name: object) -> Lease:
        try:
            with os.fdopen(open_private(file_in(self._folder, name, SUFFIX), os.O_RDONLY)) as file:
                lease = Lease(**json.load(file))
            if lease.version == VERSION and lease.name == name:
                return lease
        except FileNotFoundError:
            raise TransferError("the lease has ended") from None
        except (OSError, ValueError, TypeError) as error:
            raise TransferError(f"the lease is unreadable: {error}") from None
        raise TransferError("the lease was written by another release of the connector")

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
