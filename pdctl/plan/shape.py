"""How a role is divided into engines, and an engine into ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoleShape:
    replicas: int
    tensor_parallel: int
    data_parallel: int  # groups of tensor-parallel ranks in one engine, each with its own scheduler

    @property
    def engine_ranks(self) -> int:
        """The workers of one engine, each with its own cores or device."""
        return self.data_parallel * self.tensor_parallel

    @property
    def ranks(self) -> int:
        return self.replicas * self.engine_ranks
