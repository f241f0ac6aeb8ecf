"""The worker class that vLLM loads on CPUs where data-parallel ranks share a model's experts out.

Each rank's part of the experts must see every rank's tokens. vLLM moves them with two collectives for parts
of unequal size, which its CPU communicator lacks.
"""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker


class ExpertWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for collective in (all_gatherv, reduce_scatterv):
            if collective.__name__ not in vars(CpuCommunicator):
                setattr(CpuCommunicator, collective.__name__, collective)


def all_gatherv(group: Any, tensors: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    if isinstance(tensors, list):
        return [all_gatherv(group, each, dim, sizes) for each in tensors]
    rows = tensors.movedim(dim, 0)
    sizes = sizes or [len(rows)] * group.world_size
    # Gloo gathers only parts of one size.
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = group.all_gather(padded, dim=0).chunk(group.world_size)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)


def reduce_scatterv(group: Any, tensor: Any, dim: int = -1, sizes: list[int] | None = None) -> Any:
    total = group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))
    parts = total.split(sizes, dim) if sizes else total.chunk(group.world_size, dim)
    return parts[group.rank_in_group].contiguous()
