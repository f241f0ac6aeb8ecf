"""The engines of a deployment. Each gets traffic only once proven, and is replaced when it fails."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from pdctl.errors import PdctlError
from pdctl.plan.command.defaults import proxy_settings
from pdctl.plan.result import Instance, Plan
from pdctl.runtime.handoff import Handoff, ports_of
from pdctl.runtime.instance import canary
from pdctl.runtime.instance.engine import Member
from pdctl.runtime.instance.failure import Fault, diagnosed
from pdctl.runtime.instance.proxy import ProxyLink
from pdctl.runtime.supervisor.referee import VERDICT_SECONDS, Referee
from pdctl.runtime.tasks import cancel, first, together
from pdctl.topology.schema import Topology

_STABLE_SECONDS = 60.0  # an engine that served this long starts a new count of failures
_LONGEST_BACKOFF = 60.0


class PoisonedError(Fault):
    """A peer's restart broke this engine's hand-overs."""


class Fleet:
    def __init__(self, handoff: Handoff, http: httpx.AsyncClient, say: Callable[[str], None]) -> None:
        self.inputs, self.plan, self.record = handoff.inputs, handoff.plan, handoff.record
        self.say, self._http, self._reservations = say, http, handoff.reservations
        self.proxy = ProxyLink(self.record, handoff.listener, self._table, say)
        self.members: dict[str, Member] = {}
        self.referee = Referee()
        self._measured_split: int | None = None
        self._keepers: dict[str, asyncio.Task[None]] = {}

    @property
    def min_split_tokens(self) -> int | None:
        wanted = self.inputs.topology.proxy.min_split_tokens
        return self._measured_split if wanted is None else wanted

    def hold_ports(self, *plans: Plan) -> None:
        wanted = sorted({port for plan in plans for port in ports_of(plan)})
        self._reservations.hold(wanted)
        self.record.ports = wanted
        self.record.try_save()

    def add(self, instance: Instance) -> Member:
        member = Member(instance, self.plan.served_model, self.record, self._http)
        if old := self.members.get(instance.name):
            member.succeed(old)
        self.members[instance.name] = member
        return member

    async def start_all(self) -> None:
        members = [self.add(instance) for instance in self.plan.instances]
        devices = [device for member in members for device in member.instance.devices]
        # Engines that start at once on one device mis-size each other's KV cache.
        waves = [[member] for member in members] if len(set(devices)) < len(devices) else [members]
        started = {member: asyncio.Event() for member in members}

        async def start(member: Member) -> None:
            await self._start(member)
            started[member].set()

        async def start_waves() -> None:
            for wave in waves:
                await together(map(start, wave))

        async def watch(member: Member) -> None:
            """One that is up can still die, as when a slower one takes the last of the memory."""
            await started[member].wait()
            await self._watch(member)

        await first(start_waves(), *map(watch, members))

    async def start_proxy(self, topology: Topology, plan: Plan) -> None:
        await self.proxy.start(proxy_settings(topology), plan)

    async def measure_split(self) -> None:
        """Once, and only where the topology leaves it open."""
        decode = next((decode for _, decode in self.pairs(("ready", "proving"))), None)
        if decode and self.inputs.topology.proxy.routing == "auto" and self.min_split_tokens is None:
            self._measured_split = await canary.measure_min_split_tokens(decode.api, self.plan)

    async def prove_all(self) -> None:
        members = list(self.members.values())
        await first(self._prove_all(members), *map(self._watch, members))
        for member in members:
            self._admit(member)
        await self.proxy.sync()

    async def stop_all(self) -> None:
        await cancel(self._keepers.values())
        await together(member.stop() for member in self.members.values())

    async def bring_up(self, member: Member, *, may_blame_peers: bool) -> None:
        """Start, prove and admit one engine while the others serve."""
        try:
            await self._start(member)
            poisoned = await first(self._prove(member, may_blame_peers), self._watch(member))
        except PdctlError as error:
            member.status.last_error = error.message
            await member.stop()
            raise
        # Both in one change of the table, so that no request crosses a broken pair.
        for peer, why in poisoned:
            self.condemn(peer, PoisonedError(f"{peer.name} can't work with the new {member.name}: {why}"))
        self._admit(member)
        self.say(f"{member.name} is ready")
        await self.proxy.sync()

    async def retire(self, member: Member) -> None:
        """Drain one engine and stop it."""
        if keeper := self._keepers.pop(member.name, None):
            await cancel([keeper])
        await self._remove(member, drain=True)

    def condemn(self, member: Member, error: PdctlError) -> None:
        """Replace an engine that still runs, but can't be trusted with new work."""
        if member.name in self._keepers and member.is_serving:
            member.status.state = "draining"
            self.keep(member, error)

    def keep(self, member: Member, error: PdctlError | None = None) -> None:
        if keeper := self._keepers.get(member.name):
            keeper.cancel()
        self._keepers[member.name] = asyncio.create_task(self._keep(member, error))

    def raise_crashes(self) -> None:
        """A bug in a keeper must not leave its engine unwatched in silence."""
        for keeper in self._keepers.values():
            if keeper.done() and not keeper.cancelled():
                keeper.result()

    def pairs(self, states: tuple[str, ...] = ("ready",)) -> list[tuple[Member, Member]]:
        ready = [member for member in self.members.values() if member.status.state in states]
        return [(p, d) for p in ready if p.role == "prefill" for d in ready if d.role == "decode"]

    async def check_pair(self, prefill: Member, decode: Member) -> PdctlError | None:
        lease_seconds = self.inputs.topology.transfer.lease_seconds
        return await self.referee.check(prefill, decode, self.plan, lease_seconds)

    async def readmit(self, member: Member, reason: str) -> None:
        """Decide on an engine that the proxy took out."""
        epoch = member.epoch
        await asyncio.sleep(VERDICT_SECONDS)
        try:
            await canary.prove_alone(member.api, self.plan)
        except PdctlError as error:
            await asyncio.sleep(VERDICT_SECONDS)
            if member.epoch == epoch:
                self.condemn(member, Fault(f"the proxy took {member.name} out ({reason}), and {error}"))
            return
        if member.epoch == epoch and member.is_serving:
            self.say(f"{member.name} passed the canary after the proxy took it out ({reason})")
            member.epoch, member.status.state = epoch + 1, "ready"

    async def _keep(self, member: Member, error: PdctlError | None) -> None:
        policy = self.inputs.topology.supervisor
        while True:
            drain = error is not None
            if error is None:
                try:
                    await member.watch(policy.freeze_timeout)
                except Fault as fault:
                    error = fault
            self.say(error.message)
            if member.admitted and time.monotonic() - member.admitted_at > _STABLE_SECONDS:
                member.failures = []
            await self._remove(member, drain=drain)
            may_blame_peers = not isinstance(error, PoisonedError)
            member.status.last_error = error.message
            member.failures.append(error if drain else self._diagnosed(member, error))
            while len(member.failures) <= policy.max_restarts:
                await asyncio.sleep(min(_LONGEST_BACKOFF, 2 ** (len(member.failures) - 1) - 1))
                member.status.restarts += 1
                self.say(f"Restarting {member.name}")
                try:
                    await self.bring_up(member, may_blame_peers=may_blame_peers)
                    break
                except PdctlError as failure:
                    self.say(failure.message)
                    member.status.state = "restarting"
                    member.failures.append(failure)
            else:
                cause = member.failures[0]
                member.status.state, member.status.last_error = "failed", cause.message
                member.status.fix = cause.fix
                self.say(f"{member.name} failed {len(member.failures)} times; giving up. At first: {cause}")
                return
            error = None

    async def _remove(self, member: Member, *, drain: bool) -> None:
        policy = self.inputs.topology.supervisor
        if drain and member.admitted:
            member.status.state = "draining"
            with suppress(Fault):
                await first(
                    self._drained(member),
                    asyncio.sleep(policy.drain_timeout),
                    member.watch(policy.freeze_timeout),
                )
        # The proxy retries or resumes elsewhere whatever is still on an engine that leaves the table.
        member.admitted, member.status.state = False, "restarting"
        await together([self.proxy.sync(), member.stop()])

    async def _drained(self, member: Member) -> None:
        await self.proxy.sync()
        while self.proxy.report_on(member.name).get("in_flight"):
            await asyncio.sleep(0.1)
            await self.proxy.sync()

    async def _start(self, member: Member) -> None:
        if member.status.state != "restarting":
            member.status.state = "starting"
        try:
            await member.start(
                self.inputs.topology.supervisor.start_timeout, self.inputs.host.may_bind_memory
            )
        except Fault as fault:
            await member.stop()
            raise self._diagnosed(member, fault) from None
        member.status.state, member.status.phase = "proving", "running the canary"
        self.record.try_save()

    async def _watch(self, member: Member) -> Any:
        try:
            await member.watch(self.inputs.topology.supervisor.freeze_timeout)
        except Fault as fault:
            raise self._diagnosed(member, fault) from None

    async def _prove_all(self, members: list[Member]) -> None:
        for member in members:
            if member.role == "unified":
                await self._prove_alone(member)
            for peer in members:
                is_pair = (member.role, peer.role) == ("prefill", "decode")
                if is_pair and (error := await self.check_pair(member, peer)):
                    raise canary.CanaryError(error.message, self._diagnosed(peer, error).fix)
            member.confirm_pinning()
        await self.measure_split()

    async def _prove_alone(self, member: Member) -> None:
        try:
            await canary.prove_alone(member.api, self.plan)
        except PdctlError as error:
            await asyncio.sleep(VERDICT_SECONDS)
            raise self._diagnosed(member, error) from None

    async def _prove(self, member: Member, may_blame_peers: bool) -> list[tuple[Member, PdctlError]]:
        """Returns the peers that the engine can't work with."""
        await self._prove_alone(member)
        poisoned, seen = [], set()
        # Peers may come up meanwhile. One that is still proving is included, or neither would try the pair.
        while peer := next((peer for peer in self._peers(member) if peer.child not in seen), None):
            seen.add(peer.child)
            pair = (member, peer) if member.role == "prefill" else (peer, member)
            if error := await self.check_pair(*pair):
                if not (may_blame_peers and peer.is_serving and peer.name in self._keepers):
                    raise error
                poisoned.append((peer, error))
        member.confirm_pinning()
        return poisoned

    def _peers(self, member: Member) -> list[Member]:
        others = (peer for peer in self.members.values() if peer.role != member.role)
        return [peer for peer in others if peer.status.state in ("ready", "proving")]

    def _admit(self, member: Member) -> None:
        member.epoch += 1
        member.admitted, member.admitted_at = True, time.monotonic()
        member.status.state, member.status.phase, member.status.fix = "ready", "", ""

    def _diagnosed(self, member: Member, error: PdctlError) -> PdctlError:
        return diagnosed(error, member.child.recent if member.child else (), self.inputs.engine)

    def _table(self) -> dict[str, Any]:
        engines = [
            {
                "name": member.name,
                "role": member.role,
                "url": member.instance.url,
                "epoch": member.epoch,
                "draining": member.status.state == "draining",
            }
            for member in self.members.values()
            if member.admitted
        ]
        return {
            "engines": engines,
            "min_split_tokens": self.min_split_tokens,
            "degraded": any(member.status.state != "ready" for member in self.members.values()),
        }
