"""What the scheduler's side and the workers tell each other. vLLM pickles these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .groups import Blocks

# Of a pool and blocks in it: how many of them, from the first on, still hold what was promised.
# It may raise TransferError instead of answering 0.
Check = Callable[[Path, Sequence[int]], int]


@dataclass(frozen=True)
class RankInfo:
    fingerprint: str
    pool: str | None  # its file's name
    staging_blocks: int | None
    adapter_log: Path | None
    block_bytes: int


@dataclass(frozen=True)
class Run:
    """Blocks from one source. Its owner may reuse them, so a copy counts only if `check` passes after it."""

    pools: Sequence[Path]  # by rank
    blocks: Sequence[Sequence[int]]  # by rank
    check: Check


@dataclass(frozen=True)
class DiskRun:
    """Blocks in the disk cache. Each counts only if its checksum is right."""

    owner: str
    blocks: Sequence[Sequence[bytes]]  # their files' names, by rank
    block_seconds: float  # that computing one would take


@dataclass(frozen=True)
class Load:
    request_id: str
    runs: Sequence[Run | DiskRun]
    target_blocks: Sequence[int]  # in the order of the runs' blocks
    is_leased: bool
    tokens: int = 0  # for the disk cache's count

    @property
    def disk_runs(self) -> list[DiskRun]:
        return [run for run in self.runs if isinstance(run, DiskRun)]


@dataclass(frozen=True)
class Save:
    """A request's whole blocks, always from its first, so that a chain on disk never lacks its start."""

    topic: str  # a later save with the same one covers this
    owner: str
    hashes: Sequence[bytes]
    blocks: Blocks  # where they were. The index says whether they still are.
    is_needed: Sequence[bool]  # by group: whether later blocks are useless without one of its
    reused: int  # how many of them came from a cache
    at: float
    arrived: float  # its request


@dataclass(frozen=True)
class Hit:
    owner: str
    tokens: int


@dataclass(frozen=True)
class Hold:
    request_id: str
    lease: str
    deadline: float  # on the monotonic clock, which a host's processes share
    blocks: Blocks


@dataclass
class Work:
    """What the workers must start on in the next step."""

    holds: list[Hold] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    index: Path | None = None  # this engine's, for the saves
    is_idle: bool = False  # nothing is held up if the step waits for copies
