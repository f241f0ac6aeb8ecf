"""What each rank needs, and the sizes that fit."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pdctl.plan.advice import Advice, AdvisedError
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.memory.cache import CacheLayout
from pdctl.plan.notes import Notes
from pdctl.plan.placement.result import Placed
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB

# Python and torch in each process, apart from the model. Processes that share a spare's imports
# take less than this with the spare included.
_SERVICE_BYTES = 5 * GIB // 4  # an instance's API server and scheduler
WORKER_BYTES = 5 * GIB // 8
POOL_HEADER_BYTES = 16 * MIB  # on the tmpfs, beside each rank's pool
KV_STEP = 64 * MIB
SHORTEST_CONTEXT = 2048  # an unset max-model-len is never capped below this
REQUEST_TOKENS = 4096  # a usual prompt with its answer


def service_bytes(shape: RoleShape) -> int:
    """Data parallelism adds a scheduler for each further rank, and a coordinator."""
    return _SERVICE_BYTES + (shape.data_parallel * WORKER_BYTES if shape.data_parallel > 1 else 0)


class DoesNotFitError(AdvisedError):
    """Too little memory for this candidate; another may do."""

    def __init__(self, message: str, advice: Iterable[Advice], short_bytes: int) -> None:
        super().__init__(message, *advice)
        self.short_bytes = short_bytes


@dataclass(frozen=True)
class Footprint:
    """One rank's needs."""

    weights: int
    activations: int
    headroom: Mapping[str, int]  # by purpose: what some requests take, or what is only guessed
    cache: CacheLayout
    requests: int  # how many a default cache in host memory is for

    def least_kv(self, context: int) -> int:
        # Without any size, a CPU engine would claim most of its NUMA node.
        return self.cache.bytes_for(context) or KV_STEP

    def wanted_kv(self, context: int) -> int:
        if not self.cache.block_bytes:
            return KV_STEP
        usual = self.cache.bytes_for(min(context, REQUEST_TOKENS), self.requests, at_rest=True)
        return math.ceil(max(usual, self.cache.bytes_for(context, 2), 4 * KV_STEP) / KV_STEP) * KV_STEP


@dataclass
class Budget:
    name: str
    capacity: int
    fix: str  # how to get more of it
    weights: int = 0
    overhead: int = 0
    caches: Counter[Role] = field(default_factory=Counter)  # the KV caches in it, by role
    staging_files: int = 0
    is_device: bool = False
    is_tmpfs: bool = False
    taken: int = 0  # of a tmpfs, what other files hold; `capacity` leaves it out
    # An engine may fail unless this much stays free. Default caches leave it; else, a warning.
    reserves: Counter[str] = field(default_factory=Counter)  # by purpose
    # Only estimated, so default caches leave it as far as a useful context allows.
    headroom: Counter[str] = field(default_factory=Counter)

    @property
    def reserve(self) -> int:
        return self.reserves.total()

    def room(self, caches: Mapping[Role, int]) -> int:
        """What is left beside caches of these sizes."""
        kv_bytes = sum(caches[role] * number for role, number in self.caches.items())
        return self.capacity - self.weights - self.overhead - kv_bytes

    def add_cache(self, role: Role, overhead: int) -> None:
        self.overhead += overhead
        self.caches[role] += 1

    def add_rank(self, role: Role, needs: Footprint, overhead: int) -> None:
        self.add_cache(role, overhead + needs.activations)
        self.weights += needs.weights
        self.headroom.update(needs.headroom)

    def add_staging_file(self, least_bytes: int) -> None:
        self.overhead += least_bytes + POOL_HEADER_BYTES
        self.staging_files += 1


@dataclass(frozen=True)
class Sized:
    placed: Placed
    max_model_len: int
    kv_cache_bytes: Mapping[Role, int]  # for each rank; 0 leaves it to vLLM
    staging_bytes: int  # for each prefill rank; 0 unless the connector stages
    footprints: Mapping[Role, Footprint]
    budgets: tuple[Budget, ...]  # none where the host is not known
    notes: Notes

    @property
    def candidate(self) -> Candidate:
        return self.placed.candidate

    def pool_bytes(self, role: Role) -> int:
        """What one engine takes of the tmpfs, if it has its cache or its staging file there."""
        size = (role == "prefill" and self.staging_bytes) or self.kv_cache_bytes[role]
        return self.candidate.shapes[role].engine_ranks * (size + POOL_HEADER_BYTES)
