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


@dataclass(frozen=True)
class Run:
    """Blocks from one source. Its owner may reuse them, so a copy counts only if `check` passes after it."""

    pools: Sequence[Path]  # by rank
    blocks: Sequence[Sequence[int]]  # by rank
    check: Check


@dataclass(frozen=True)
class Load:
    request_id: str
    runs: Sequence[Run]
    target_blocks: Sequence[int]  # in the order of the runs' blocks
    is_leased: bool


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
    is_idle: bool = False  # nothing is held up if the step waits for copies
