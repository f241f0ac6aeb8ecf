"""What each kind of vLLM's work costs on a machine's CPUs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

ROWS = (1, 8, 32, 256)  # the batches at which a linear layer's cost is known
HEAD_SIZE = 128  # at which attention's is


@dataclass(frozen=True)
class Speeds:
    """Seconds for a unit of work, on one core and on `cores` cores of one NUMA node.

    | work | its unit |
    |---|---|
    | `linear FORMAT ROWS` | a weight that is not in the CPU's cache, applied to that many rows |
    | `prompt attention DTYPE`, `decode attention DTYPE` | one element of a query, against one earlier token |
    | `read` | a byte from memory |
    | `call` | a call of a torch module that has next to nothing to compute |
    """

    cores: int
    costs: Mapping[str, tuple[float, float]]

    def seconds(self, work: str, cores: float) -> float:
        """Amdahl's law through the two known points: arithmetic scales with cores, and reading levels off."""
        alone, together = self.costs[work]
        if self.cores == 1:
            return alone / cores
        # Noise can make a team look better than perfect, or worse than one core.
        alone = min(max(alone, together), together * self.cores)
        parallel = (alone - together) / (1 - 1 / self.cores)
        return alone - parallel + parallel / cores

    def linear_seconds(self, weights: str, rows: float, cores: float) -> float:
        """For one weight in that format, between the known batches and beyond them."""
        known = [(each, self.seconds(f"linear {weights} {each}", cores)) for each in ROWS]
        for (low, shorter), (high, longer) in pairwise(known):
            if rows <= high:
                return shorter + max(0, longer - shorter) * max(0, rows - low) / (high - low)
        return known[-1][1] * rows / ROWS[-1]

    def has(self, weights: str) -> bool:
        return all(f"linear {weights} {rows}" in self.costs for rows in ROWS)
