"""The scheduler's side: prefill grants leases, and decode claims and ends them."""

import hashlib
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .folder import TransferError, new_name
from .lease import Lease, Leases
from .loader import Load, SharedLoad

Request = Any  # vLLM's

# Set on a request that must compute its whole prompt, as for prompt logprobs. vLLM 0.35 has the second.
SKIP_FLAGS = ("skip_reading_prefix_cache", "skip_reading_external_kv")


@dataclass(frozen=True)
class Hold:
    request_id: str
    lease: str
    deadline: float  # on the monotonic clock, which a host's processes share


@dataclass
class Work:
    """What the workers must start on in the next step."""

    holds: list[Hold] = field(default_factory=list)
    loads: list[Load | SharedLoad] = field(default_factory=list)


def prompt_digest(request: Request) -> str:
    digest = hashlib.sha256(array("q", request.prompt_token_ids).tobytes())
    adapter = request.lora_request and request.lora_request.lora_name
    digest.update(repr((adapter, [item.identifier for item in request.mm_features])).encode())
    return digest.hexdigest()


class Transfers:
    def __init__(
        self, folder: Path, block_size: int, lease_seconds: float, layout: str, pools: Sequence[str]
    ) -> None:
        self._leases = Leases(folder)
        self._block_size, self._lease_seconds = block_size, lease_seconds
        self._layout, self._pools = layout, list(pools)
        self._work = Work()
        self._claims: dict[str, Lease] = {}  # checked, and waiting for blocks
        self._loading: dict[str, str] = {}  # request: lease

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    def grant(self, request: Request, blocks: Sequence[int]) -> dict[str, Any] | None:
        """Hold a finished prompt's blocks, and return the handle for decode."""
        if not self._pools or not _can_transfer(request):
            return None
        held = list(blocks[: self._blocks_for(len(request.prompt_token_ids) - 1)])
        lease = Lease(new_name(), self._layout, prompt_digest(request), self._pools, held)
        self._leases.write(lease)
        self._work.holds.append(Hold(request.request_id, lease.name, time.monotonic() + self._lease_seconds))
        return {"do_remote_prefill": True, "do_remote_decode": False, "lease": lease.name}

    def claim(self, request: Request, computed_tokens: int) -> int:
        """How many more tokens can be loaded. The last is left out: sampling needs it computed."""
        if (name := _take_handle(request)) is not None:
            try:
                self._claims[request.request_id] = self._checked(name, request)
            except TransferError:
                self._leases.end(name)
                raise
        if request.request_id not in self._claims or any(getattr(request, flag, 0) for flag in SKIP_FLAGS):
            return 0
        return max(0, len(request.prompt_token_ids) - 1 - computed_tokens)

    def load(self, request: Request, blocks: Sequence[int], tokens: int) -> None:
        """Queue the one attempt. After a failure or a preemption, vLLM computes the prompt."""
        lease = self._claims.pop(request.request_id, None)
        if lease is None:
            return
        if not tokens:
            self._leases.end(lease.name)
            return
        last = len(request.prompt_token_ids) - 1
        wanted = slice((last - tokens) // self._block_size, self._blocks_for(last))
        load = Load(request.request_id, lease.name, lease.pools, lease.blocks[wanted], blocks[wanted])
        self._work.loads.append(load)
        self._loading[request.request_id] = lease.name

    def loaded(self, request_ids: Iterable[str]) -> None:
        """Every rank has stopped reading."""
        for request_id in request_ids:
            self._leases.end(self._loading.pop(request_id, None))

    def forget(self, request: Request) -> None:
        """Free prefill's blocks of a request that ended before its load began."""
        self._leases.end(_take_handle(request))
        if lease := self._claims.pop(request.request_id, None):
            self._leases.end(lease.name)

    def _checked(self, name: object, request: Request) -> Lease:
        lease = self._leases.read(name)
        if lease.layout != self._layout:
            raise TransferError("prefill has another model, dtype, block size or tensor-parallel size")
        if not _can_transfer(request) or lease.prompt != prompt_digest(request):
            raise TransferError("the lease is for another prompt")
        return lease

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def wants(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def _can_transfer(request: Request) -> bool:
    return request.prompt_embeds is None and len(request.prompt_token_ids or ()) > 1


def _take_handle(request: Request) -> object | None:
    """The lease's name, the first time that it is asked for."""
    if not wants(request, "do_remote_prefill"):
        return None
    params = request.kv_transfer_params
    request.kv_transfer_params = {**params, "do_remote_prefill": False}
    name: object = params.get("lease") or ""
    return name
