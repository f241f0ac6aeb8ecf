"""The topology file, version 1."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Role = Literal["prefill", "decode", "unified"]
PlatformName = Literal["cpu", "xpu", "cuda", "rocm", "ascend"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EngineSpec(Section):
    python: str | None = None
    args: dict[str, Any] = {}  # keys are normalised to vLLM's flag names without dashes in front
    env: dict[str, str] = {}


class RoleSpec(Section):
    socket: int | None = None
    numa: tuple[int, ...] | None = None
    cpus: tuple[int, ...] | None = None
    devices: tuple[int, ...] | None = None
    replicas: int | None = None
    tensor_parallel: int | None = None
    kv_cache: int | None = None  # bytes for each rank
    args: dict[str, Any] = {}
    env: dict[str, str] = {}


class TmpfsSpec(Section):
    path: str | None = None


class TransferSpec(Section):
    connector: Literal["auto", "tmpfs", "nixl", "mooncake"] | dict[str, Any] = "auto"
    tmpfs: TmpfsSpec = TmpfsSpec()
    ucx_tls: str = "auto"
    buffer: Literal["auto", "device", "host"] = "auto"
    lease_seconds: int = 120


class ProxySpec(Section):
    host: str = "127.0.0.1"
    port: int | None = None  # 8000, or the next one that no other deployment has
    routing: Literal["auto", "always"] = "auto"
    min_split_tokens: int | None = None  # measured at start
    fallback: bool = True
    api_key_file: str | None = None
    first_token_timeout: float = 600
    token_gap_timeout: float = 120
    max_body: int = 32 * 2**20
    max_active: int = 256  # for each decode engine
    max_queue: int = 1024


class SupervisorSpec(Section):
    start_timeout: float = 1800
    freeze_timeout: float = 300
    drain_timeout: float = 60
    max_restarts: int = 3


class KubernetesSpec(Section):
    layout: Literal["pod", "split"] = "pod"
    pdctl_image: str | None = None


class Topology(Section):
    version: Literal[1] = 1
    name: str
    model: str
    platform: Literal["auto"] | PlatformName = "auto"
    fallback: Literal["fail", "split"] = "fail"
    oversubscribe: bool = False
    engine: EngineSpec = EngineSpec()
    prefill: RoleSpec | None = None
    decode: RoleSpec | None = None
    unified: RoleSpec | None = None
    transfer: TransferSpec = TransferSpec()
    proxy: ProxySpec = ProxySpec()
    supervisor: SupervisorSpec = SupervisorSpec()
    kubernetes: KubernetesSpec = KubernetesSpec()

    @property
    def roles(self) -> dict[Role, RoleSpec]:
        """The roles to run: `unified`, or else both prefill and decode."""
        if self.unified is not None:
            return {"unified": self.unified}
        return {"prefill": self.prefill or RoleSpec(), "decode": self.decode or RoleSpec()}
