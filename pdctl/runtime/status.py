"""A deployment's state, as the supervisor publishes it and `status --json` prints it."""

from dataclasses import dataclass, field
from typing import Any, Literal

DeploymentState = Literal["starting", "ready", "degraded", "failed", "stopped"]
InstanceState = Literal["starting", "proving", "ready", "draining", "restarting", "failed", "stopped"]


@dataclass
class InstanceStatus:
    name: str
    role: str
    url: str
    cpus: list[int]
    memory_nodes: list[int]
    devices: list[int]
    state: InstanceState = "starting"
    phase: str = ""
    pid: int | None = None
    restarts: int = 0
    last_error: str = ""
    fix: str = ""  # for a failed instance
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    memory_by_node: dict[str, int] = field(default_factory=dict)
    repinned_threads: int = 0  # found on the wrong CPUs, and moved back
    stray_threads: int = 0  # outside `cpus` now
    log: str = ""
    stacked_threads: int = 0  # compute threads that have no core of their own, and can't be moved
    idle_cpus: list[int] = field(default_factory=list)  # planned for compute threads, and without one
    misplaced_memory: dict[str, int] = field(default_factory=dict)  # by worker, the bytes off its node
    borrow_cpus: list[int] = field(default_factory=list)  # other engines', which it may use
    borrowed_cpus: list[int] = field(default_factory=list)  # of those, the ones that it has now
    checkpoint: str = ""  # the weights that it serves: NAME@COMMIT, or a folder and its stamp
    # Since its process started, and as of `counted_at`.
    computed_tokens: int = 0  # of prompts
    answer_tokens: int = 0
    loaded_bytes: int = 0  # of other engines' KV
    counted_at: float = 0.0


@dataclass
class TransferStatus:
    connector: str
    verified: bool = False
    ucx_tls: str | None = None
    bytes: int = 0
    bytes_per_second: float | None = None
    failed_loads: int = 0
    fallbacks: int = 0
    shared_bytes: int = 0  # that engines loaded from each other's prefix caches
    shared_discards: int = 0  # such copies that raced with an eviction


@dataclass
class PromptTokens:
    """Over the running engines, by where their KV came from. A split prompt counts on both of its engines."""

    cached: int = 0
    loaded: int = 0
    computed: int = 0


@dataclass
class BetterRatio:
    layout: str  # in words
    gain: float  # the forecast's requests a second, over those of the running layout
    lines: list[str]  # for the topology


@dataclass
class TrafficStatus:
    """The mean lengths of recent requests."""

    requests: int
    prompt_tokens: int
    answer_tokens: int
    cached_tokens: int  # of `prompt_tokens`
    better_ratio: BetterRatio | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TrafficStatus":
        return cls(**{**data, "better_ratio": data["better_ratio"] and BetterRatio(**data["better_ratio"])})


@dataclass
class ProxyStatus:
    pid: int | None = None
    restarts: int = 0
    in_flight: int = 0
    queued: int = 0
    min_split_tokens: int | None = None


@dataclass
class Status:
    name: str
    state: DeploymentState
    url: str
    model: str  # the name that requests use
    transfer: TransferStatus
    instances: list[InstanceStatus] = field(default_factory=list)
    proxy: ProxyStatus = field(default_factory=ProxyStatus)
    pid: int | None = None  # the supervisor's
    started_at: float = 0.0
    max_model_len: int = 0
    vllm_version: str = ""
    python: str = ""  # the engine's
    warnings: list[str] = field(default_factory=list)
    events: list[str] = field(default_factory=list)  # the latest, each with its time
    error: str = ""
    fix: str = ""
    prompt_tokens: PromptTokens = field(default_factory=PromptTokens)
    traffic: TrafficStatus | None = None  # until there have been enough requests

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Status":
        parts = {
            "transfer": TransferStatus(**data["transfer"]),
            "prompt_tokens": PromptTokens(**data.get("prompt_tokens", {})),
            "traffic": data.get("traffic") and TrafficStatus.from_json(data["traffic"]),
            "proxy": ProxyStatus(**data["proxy"]),
            "instances": [InstanceStatus(**instance) for instance in data["instances"]],
        }
        return cls(**{**data, **parts})
