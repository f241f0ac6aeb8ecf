"""What the reconciler remembers between events."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf

from pdctl.errors import PdctlError
from pdctl.plan.command.adapters import Adapter, adapters_of, can_become
from pdctl.plan.result import Instance, Plan
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import ProxyReport
from pdctl.proxy.proof.policy import ProofPolicy
from pdctl.runtime.reconciler.actions import Action, ProxyConfig, Say, SendTable
from pdctl.runtime.reconciler.room import Room

RECHECK_SECONDS = 10.0  # the least between canaries that failed transfers prompt


class Stage(Enum):
    """Of the whole deployment."""

    STARTING = auto()  # any failure ends it
    SERVING = auto()
    DRAINING = auto()  # new requests are refused
    CLOSING = auto()  # every process is being stopped
    ENDED = auto()


class Phase(Enum):
    """Of one engine or proxy."""

    DOWN = auto()  # it has no process, and is waiting to start
    STARTING = auto()
    PROVING = auto()
    SERVING = auto()
    EJECTED = auto()  # the proxy took it out, and a canary will decide
    DRAINING = auto()
    STOPPING = auto()
    FAILED = auto()  # it has no process, and was given up on


IN_USE = (Phase.SERVING, Phase.EJECTED, Phase.DRAINING)  # the engines in the proxy's table


@dataclass
class EngineState:
    instance: Instance  # as it was last started or changed, which the plan may have left behind
    phase: Phase = Phase.DOWN
    since: float = 0  # when the phase began; while DOWN, when it will end
    activity: str = ""  # while STARTING or DRAINING
    protocol: str = ""  # the proxy's `connector` setting that its connector needs
    generation: int = 0  # new with each start
    min_generation: int = 0  # a restart raises it
    epoch: int = 0  # new each time that it is let in
    admitted_at: float | None = None
    in_rollout: bool = False  # the rollout has begun to replace it, and waits for it
    may_blame_peers: bool = True
    fault: PdctlError | None = None  # why it is draining or stopping; None if that was planned
    failures: tuple[PdctlError, ...] = ()  # in a row
    last_error: str = ""
    restarts: int = 0
    adapters: frozenset[Adapter] = frozenset()  # that it has now
    loaded: tuple[Adapter, ...] = ()  # each load in its life; even one that failed may have filled a slot
    stuck_adapters: frozenset[Adapter] = frozenset()  # it refused to change these; a reload tries again
    is_changing_adapter: bool = False

    @property
    def name(self) -> str:
        return self.instance.name

    @property
    def role(self) -> str:
        return self.instance.role

    @property
    def fingerprint(self) -> str:
        return self.instance.fingerprint

    @property
    def has_process(self) -> bool:
        return self.phase not in (Phase.DOWN, Phase.FAILED)


@dataclass
class ProxyState:
    generation: int
    cpus: tuple[int, ...]
    phase: Phase  # STARTING, SERVING, DRAINING (dismissed) or STOPPING
    since: float


@dataclass
class Rollout:
    """A restart, reload or upgrade under way."""

    command: int | None = None  # None if nobody waits for it, and then a command may take its place
    timeout: float | None = None  # the command's limit on each engine's drain
    loads_for: int | None = None  # the command whose plan is being loaded
    previous: tuple[Plan, Credentials] | None = None  # the plan and API key that a failed reload returns to
    error: PdctlError | None = None  # set while rolling back
    waits_for: str = ""  # the engine that the user was last told about
    told_at: float = -inf  # when the user last heard what a drain waits for
    cut: tuple[str, ...] = ()  # what a limit on draining has cut short

    @property
    def is_loading(self) -> bool:
        return self.loads_for is not None


@dataclass
class State:
    credentials: Credentials = field(default_factory=Credentials)  # kept out of the Plan, which gets printed
    fallback: Plan | None = None  # to try if the first canary fails
    allowed_keys: dict[str, str] = field(default_factory=dict, repr=False)  # as last read; others are revoked
    keys_file: str | None = None  # where they came from, if `pdctl keys` had them read
    may_drop_keys: bool = False  # the last reading found no key, so the proxy may let everyone in
    now: float = 0
    last_number: int = 0  # generations and epochs all come from here
    stage: Stage = Stage.STARTING
    stage_since: float = 0
    has_served: bool = False
    error: PdctlError | None = None  # what ended the deployment
    warnings: tuple[str, ...] = ()

    engines: dict[str, EngineState] = field(default_factory=dict)
    canaries: frozenset[tuple[int, ...]] = frozenset()  # running, by generation; a measurement counts
    # By generation, the engines that have passed a canary alone, until they are stopped or blamed.
    proofs: ProofPolicy[int] = field(default_factory=lambda: ProofPolicy(RECHECK_SECONDS))
    is_verified: bool = False  # the latest pair passed
    proven_at: float = 0  # when KV last moved, or every pair was to be checked again
    transfer_bytes: float = 0  # at the last tick
    failed_transfers: float = 0
    measured_for: str | None = None  # the fingerprint whose shortest split was measured
    measured_split: int | None = None

    proxies: dict[int, ProxyState] = field(default_factory=dict)  # by generation
    proxy_config: ProxyConfig | None = None  # in force, which a reload changes last
    proxy_min_generation: int = 0
    proxy_failures: int = 0  # in a row
    proxy_start_at: float = 0
    proxy_restarts: int = 0
    sent: SendTable | None = None
    confirmed: SendTable | None = None  # what the proxies had when they gave `report`
    report: ProxyReport = field(default_factory=ProxyReport)

    rollout: Rollout | None = None
    room: Room | None = None  # None until a second plan is followed

    def copy(self) -> "State":
        return replace(
            self,
            engines={name: copy(engine) for name, engine in self.engines.items()},
            proofs=self.proofs.copy(),
            proxies={generation: copy(proxy) for generation, proxy in self.proxies.items()},
            rollout=copy(self.rollout),
        )

    def new_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def engines_in(self, *phases: Phase) -> list[EngineState]:
        return [engine for engine in self.engines.values() if engine.phase in phases]

    def proxies_in(self, *phases: Phase) -> list[ProxyState]:
        return [proxy for proxy in self.proxies.values() if proxy.phase in phases]

    def taken(self) -> Counter[str]:
        """What the running engines take of the room."""
        running = (each.instance for each in self.engines.values() if each.has_process)
        return self.room.taken_by(running) if self.room else Counter()

    def engine_of(self, generation: int) -> EngineState | None:
        """None once that start's process is gone."""
        return next((e for e in self.engines.values() if e.generation == generation and e.has_process), None)


@dataclass
class Decision:
    """What `reconcile` returns. Its rules fill it in, working on a copy of the state."""

    plan: Plan
    state: State
    actions: list[Action] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.follow(self.plan)

    def follow(self, plan: Plan) -> None:
        self.plan, self.planned = plan, {instance.name: instance for instance in plan.instances}
        self.fingerprint = plan.fingerprint

    def do(self, action: Action) -> None:
        self.actions.append(action)

    def say(self, text: str) -> None:
        self.do(Say(text))

    def enter(self, process: EngineState | ProxyState, phase: Phase) -> None:
        process.phase, process.since = phase, self.state.now

    def is_replacing(self) -> bool:
        return any(each.in_rollout or self.is_outdated(each) for each in self.state.engines.values())

    def is_outdated(self, engine: EngineState) -> bool:
        """Whether it takes a restart to bring it into line with the plan."""
        planned = self.planned.get(engine.name)
        if (
            planned is None
            or planned.fingerprint != engine.fingerprint
            or engine.generation < engine.min_generation
        ):
            return True
        is_in_use, limit = engine.phase in IN_USE, engine.instance.adapter_limit
        if engine.instance != planned and not (is_in_use and can_become(engine.instance, planned)):
            return True
        if limit is None or not is_in_use:
            return False
        loads = len(adapters_of(planned) - engine.adapters - engine.stuck_adapters)
        return loads > 0 and len(engine.loaded) + loads > limit
