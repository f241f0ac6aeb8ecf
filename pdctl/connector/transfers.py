"""Leases in the scheduler: prefill grants them, and decode claims and ends them."""

import hashlib
import time
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from .folder import TransferError, file_in, new_name
from .groups import Blocks, Group, is_plain
from .lease import Lease, Leases
from .messages import Hold, Load, Run, Work
from .pool import POOL, is_live

Request = Any  # vLLM's

# Set on a request that must compute its whole prompt, as for prompt logprobs. vLLM 0.35 has the second.
SKIP_FLAGS = ("skip_reading_prefix_cache", "skip_reading_external_kv")
# Decode sets it as it lengthens a prompt by prefill's first token. An attribute, so that no client can.
HAS_FIRST_TOKEN = "has_first_token"


def prompt_digest(request: Request) -> str:
    digest = hashlib.sha256(array("q", request.prompt_token_ids[: _prompt_length(request)]).tobytes())
    adapter = request.lora_request and request.lora_request.lora_name
    digest.update(repr((adapter, [item.identifier for item in request.mm_features])).encode())
    if adapter:  # its stamp, which adapters.py has put at the end of the salt
        digest.update(request.cache_salt.rpartition("/")[2].encode())
    return digest.hexdigest()


class Transfers:
    """A lease covers all of a prompt but its last token: sampling needs that computed."""

    def __init__(
        self,
        folder: Path,
        groups: Sequence[Group],
        lease_seconds: float,
        fingerprint: str,
        pools: Sequence[str],
        staging_blocks: int | None = None,
    ) -> None:
        self._folder, self._leases = folder, Leases(folder)
        self._groups, self._lease_seconds = groups, lease_seconds
        self._fingerprint, self._pools, self._staging_blocks = fingerprint, list(pools), staging_blocks
        self._work = Work()
        self._shortened: dict[str, str] = {}  # request: its whole prompt's digest
        self._claims: dict[str, tuple[Lease, int]] = {}  # checked, with the first token that decode lacks
        self._loading: dict[str, str] = {}  # request: lease

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    def prepare(self, request: Request) -> None:
        """Keep prefill from the last token, where computing it would lose what decode needs to do the same.

        A state can't be wound back, and a window lets go of its oldest block as it moves.
        """
        if is_plain(self._groups) or not self._can_grant(request) or computes_all(request):
            return
        end = len(request.prompt_token_ids)
        if any(item.mm_position.offset + item.mm_position.length >= end for item in request.mm_features):
            return
        self._shortened[request.request_id] = prompt_digest(request)
        del request.prompt_token_ids[-1:], request._all_token_ids[-1:], request.block_hashes[:]
        request.num_prompt_tokens -= 1
        request.max_tokens = 1
        request.update_block_hashes()

    def grant(self, request: Request, blocks: Blocks) -> dict[str, Any] | None:
        """Hold a finished prompt's blocks, and return the handle for decode."""
        prompt, tokens = self._shortened.pop(request.request_id, None), len(request.prompt_token_ids or ())
        if is_plain(self._groups) and self._can_grant(request):
            prompt, tokens = prompt_digest(request), tokens - 1
        elif not prompt or request.num_computed_tokens != tokens:
            return None
        held = [group.holding(own, 0, tokens) for group, own in zip(self._groups, blocks, strict=True)]
        if self._staging_blocks and (count := sum(map(len, held))) > self._staging_blocks:
            raise TransferError(f"it has {count} blocks, and the staging file holds {self._staging_blocks}")
        lease = Lease(
            new_name(), self._fingerprint, prompt, self._pools, held, {} if self._staging_blocks else None
        )
        self._leases.write(lease)
        deadline = time.monotonic() + self._lease_seconds
        self._work.holds.append(Hold(request.request_id, lease.name, deadline, held))
        return {"do_remote_prefill": True, "do_remote_decode": False, "lease": lease.name}

    def claim(self, request: Request, computed_tokens: int) -> int | None:
        """How many more tokens can be loaded. None while prefill is still staging them."""
        name, (lease, _) = _take_handle(request), self._claims.pop(request.request_id, (None, 0))
        if lease and not lease.is_ready:
            name = lease.name
        if name is not None:
            try:
                lease = self._checked(name, request, is_new=not lease)
            except TransferError:
                self._decline(name)
                raise
        if not lease:
            return 0
        self._claims[request.request_id] = lease, computed_tokens
        tokens = 0 if computes_all(request) else max(0, _prompt_length(request) - 1 - computed_tokens)
        # It waits without blocks, which the prompts that now fill the staging file may need.
        return tokens if lease.is_ready or not tokens else None

    def load(self, request: Request, blocks: Blocks, tokens: int) -> None:
        """Queue the one attempt. After a failure or a preemption, vLLM computes the prompt."""
        lease, start = self._claims.pop(request.request_id, (None, 0))
        if lease is None:
            return
        if not tokens:
            self._leases.end(lease.name)
            return
        end = start + tokens
        lacking = [group.holding(own, start, end) for group, own in zip(self._groups, blocks, strict=True)]
        sources = [_last_blocks(lease.blocks_in_pool(rank), lacking) for rank in range(len(lease.pools))]
        run = Run(self._pools_of(lease), sources, partial(_check_lease, self._leases, lease.name))
        # vLLM 0.36 may take fewer tokens than it was offered. A lease has the KV for one end only.
        runs = [run] if end == _prompt_length(request) - 1 else []
        self._work.loads.append(Load(request.request_id, runs, list(chain(*lacking)), is_leased=True))
        self._loading[request.request_id] = lease.name

    def loaded(self, request_ids: Iterable[str]) -> None:
        """Every rank has stopped reading."""
        for request_id in request_ids:
            self._leases.end(self._loading.pop(request_id, None))

    def forget(self, request: Request) -> None:
        """Free prefill's blocks of a request that ended before its load began."""
        self._decline(_take_handle(request))
        if claim := self._claims.pop(request.request_id, None):
            self._leases.end(claim[0].name)

    def finished(self, request: Request) -> None:
        self.forget(request)
        self._shortened.pop(request.request_id, None)

    def _decline(self, name: object) -> None:
        """A lease of another fingerprint or release is left for its own decodes, or to run out."""
        with suppress(TransferError):
            if self._leases.read(name).layout == self._fingerprint:
                self._leases.end(name)

    def _can_grant(self, request: Request) -> bool:
        return bool(self._pools) and has_flag(request, "do_remote_decode") and _can_transfer(request)

    def _checked(self, name: object, request: Request, *, is_new: bool) -> Lease:
        lease = self._leases.read(name)
        if lease.layout != self._fingerprint:
            raise TransferError("prefill has another model, other weights, or another setting that shapes KV")
        if is_new and not (_can_transfer(request) and lease.prompt == prompt_digest(request)):
            raise TransferError("the lease is for another prompt")
        pools = self._pools_of(lease)
        if not lease.is_ready:
            _check_lease(self._leases, lease.name, pools[0], ())
        return lease

    def _pools_of(self, lease: Lease) -> list[Path]:
        return [file_in(self._folder, pool, POOL) for pool in lease.pools]


def _check_lease(leases: Leases, name: str, pool: Path, blocks: Sequence[int]) -> int:
    if not leases.exists(name):
        raise TransferError("the lease has ended")
    if not is_live(pool):
        raise TransferError("the prefill that made it has stopped, or its pool file is gone")
    return len(blocks)


def computes_all(request: Request) -> bool:
    return any(getattr(request, flag, 0) for flag in SKIP_FLAGS)


def has_flag(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def has_first_token(request: Request) -> bool:
    return hasattr(request, HAS_FIRST_TOKEN)


def _prompt_length(request: Request) -> int:
    """As prefill had it."""
    return len(request.prompt_token_ids) - has_first_token(request)


def _last_blocks(held: Blocks, lacking: Blocks) -> list[int]:
    """Both sides' lists end at the same token, wherever they start."""
    ends = (
        blocks[max(0, len(blocks) - len(wanted)) :] for blocks, wanted in zip(held, lacking, strict=False)
    )
    return list(chain(*ends))


def _can_transfer(request: Request) -> bool:
    return request.prompt_embeds is None and len(request.prompt_token_ids or ()) > 1


def _take_handle(request: Request) -> object | None:
    """The lease's name, the first time that it is asked for."""
    if not has_flag(request, "do_remote_prefill"):
        return None
    params = request.kv_transfer_params
    request.kv_transfer_params = {**params, "do_remote_prefill": False}
    name: object = params.get("lease") or ""
    return name
