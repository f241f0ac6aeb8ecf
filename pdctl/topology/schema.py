"""The topology file, version 1."""

import ipaddress
import posixpath
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from pdctl.engine.capabilities import Capabilities
from pdctl.engine.settings import EngineSettings
from pdctl.topology.binding import Cursor, ReadWith, read_json, read_mapping
from pdctl.topology.document import Node, Place, parse
from pdctl.topology.kubernetes import KubernetesSpec
from pdctl.topology.proxy_keys import ProxyKeys
from pdctl.topology.section import (
    LIST,
    Args,
    Env,
    Ids,
    Seconds,
    SecondsOrAuto,
    Section,
    SettingError,
    Size,
    Timeout,
    WholeSeconds,
    read_choice,
)
from pdctl.topology.workload import WorkloadSpec

Role = Literal["prefill", "decode", "unified"]
PlatformName = Literal["cpu", "xpu", "cuda", "rocm", "ascend"]
ConnectorName = Literal["auto", "tmpfs", "nixl", "mooncake"]

VERSION = 1
PLACEMENT_KEYS = ("socket", "numa", "cpus", "devices")
MAX_TOKEN_GAP = 5
MAX_NAME_LENGTH = 63
NAME_PATTERN = f"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}"

Text = Annotated[str, Field(min_length=1, max_length=4096)]
Port = Annotated[int, Field(ge=1, le=65535)]


def _read_connector(node: Node, at: Cursor) -> Any:
    if isinstance(node.value, str) and node.value.lstrip().startswith("{"):  # quoted, as in a shell
        node = parse(node.value, Place(str(node.place)))
    if isinstance(node.value, str):
        return read_choice(node, at, ConnectorName)
    return read_mapping(node, at, read_json)


class EngineSpec(Section):
    python: Text | None = None
    """The Python of a vLLM environment. Unset: `PDCTL_PYTHON`, then the one from `pdctl install`."""
    args: Args = Field(default={})
    """vLLM flags for every engine, such as `max-model-len: 8192`."""
    env: Env = Field(default={})
    """Environment variables for every engine."""


class RoleSpec(Section):
    alternatives = PLACEMENT_KEYS

    socket: Annotated[int, Field(ge=0, le=1023)] | None = None
    """Run on this socket, as `pdctl detect` numbers them."""
    numa: Ids = None
    """Run on these NUMA nodes."""
    cpus: Ids = None
    """Run on these CPUs."""
    devices: Ids = None
    """Run on these accelerators, as `pdctl detect` numbers them."""
    replicas: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many engines. Unset: pdctl chooses."""
    tensor_parallel: Annotated[int, Field(ge=1, le=256)] | None = None
    """Ranks in each engine that share every layer out. Unset: pdctl chooses."""
    data_parallel: Annotated[int, Field(ge=1, le=256)] | None = None
    """Groups of such ranks in each engine, which take their own requests and share experts out."""
    kv_cache: Size | None = None
    """KV cache for each rank. Unset: pdctl sizes it from the model and the memory."""
    port: Port | None = None
    """The first engine's HTTP port; the others take the next ones. Unset: free ones."""
    side_port: Port | None = None
    """Likewise for the ports of NIXL, Mooncake and data parallelism."""
    args: Args = Field(default={})
    """vLLM flags for this role, over those of `engine.args`."""
    env: Env = Field(default={})
    """Environment variables for this role, over those of `engine.env`."""

    @model_validator(mode="after")
    def _one_placement(self) -> "RoleSpec":
        given = [key for key in PLACEMENT_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise SettingError(f"`{given[0]}` already places this role", "Keep one of the two.", given[1])
        return self

    @property
    def fewest_ranks(self) -> int:
        """With one of whatever is left to pdctl."""
        return (self.replicas or 1) * (self.data_parallel or 1) * (self.tensor_parallel or 1)


class TmpfsSpec(Section):
    path: Text | None = None
    """Where prefill's KV cache lives; mounted if it is no tmpfs. Unset: a private folder in /dev/shm."""
    staging: Size | None = None
    """Each prefill rank's file for the prompts in flight. Devices always have one; CPUs only if it is set."""

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        if path is None:
            return None
        clean = "/" + posixpath.normpath(path).lstrip("/")
        if not path.startswith("/") or clean == "/" or not path.isprintable():
            raise ValueError("expected the absolute path of a folder, such as /mnt/kv-cache")
        return clean


class TransferSpec(Section):
    connector: Annotated[ConnectorName | dict[str, Any], ReadWith(_read_connector)] = "auto"
    """What carries the KV cache from prefill to decode. A mapping is a raw `--kv-transfer-config`."""
    tmpfs: TmpfsSpec = TmpfsSpec()
    """Settings of the tmpfs connector."""
    ucx_tls: Annotated[str, LIST] = "auto"
    """`UCX_TLS` for NIXL, such as `sm,self,tcp`. `auto` chooses from what the engine's UCX offers."""
    buffer: Literal["auto", "device", "host"] = "auto"
    """On accelerators, whether KV goes straight from device memory or through host memory."""
    lease_seconds: WholeSeconds = 120
    """How long prefill holds blocks that decode has not read."""

    @field_validator("connector")
    @classmethod
    def _names_a_connector(cls, connector: Any) -> Any:
        if isinstance(connector, dict) and not isinstance(connector.get("kv_connector"), str):
            raise ValueError("a raw kv-transfer-config needs `kv_connector`, such as NixlConnector")
        return connector

    @field_validator("ucx_tls", mode="before")
    @classmethod
    def _transport_list(cls, value: Any) -> str:
        text = ",".join(str(name or "") for name in value) if isinstance(value, list) else str(value)
        text = re.sub(r" *, *", ",", text.lower())
        if not re.fullmatch(r"\^?\\?[\w:]+(,\\?[\w:]+)*", text, re.ASCII):
            raise ValueError("expected auto, or UCX transports such as sm,self,tcp")
        return text


class CacheSpec(Section):
    disk: Size | None = None
    """Keep up to this much of prompts' KV in files, which outlast restarts. Unset: off."""
    path: Text | None = None
    """A private folder on a disk, for those files. Unset: `~/.cache/pdctl/kv/NAME`."""

    @field_validator("path")
    @classmethod
    def _is_a_path(cls, path: str | None) -> str | None:
        if path and not (path.isprintable() and path.strip()):
            raise ValueError("expected the path of a folder, such as /data/kv-cache")
        if path and re.search(r"\$[{\w]", path):  # or pdctl would make a folder named $HOME
            raise SettingError("variables are not expanded", "Write the whole path, or start it with ~.")
        return path


class ProxySpec(ProxyKeys):  # type: ignore[misc]  # mypy takes Section for not frozen
    @field_validator("host")
    @classmethod
    def _address(cls, host: str) -> str:
        try:
            return str(ipaddress.ip_address(host.strip("[]")))
        except ValueError:
            if re.fullmatch(r"(?![\d.]+$)[A-Za-z0-9][A-Za-z0-9.-]{0,252}", host):
                return host
        raise ValueError("expected an address or a host name, such as 127.0.0.1, with no scheme or port")


class LendingSpec(Section):
    mode: Literal["auto", "always", "never"] = "auto"
    """Whether CPU engines use each other's idle cores. `always` goes past a role's node and placement."""
    token_gap: SecondsOrAuto = "auto"
    """Decode's pace while prefill has work, such as `200ms`. `auto` is a reader's, and `0` never pauses."""

    @model_validator(mode="after")
    def _gap_is_usable(self) -> "LendingSpec":
        if self.token_gap == "auto":
            return self
        if self.token_gap and self.mode == "never":
            raise SettingError("it needs lending", "Remove it, or remove `mode: never`.", "token_gap")
        if self.token_gap > MAX_TOKEN_GAP:
            raise SettingError(
                f"{self.token_gap:g} s is longer than the limit of {MAX_TOKEN_GAP} s",
                "A bare number is in seconds. Write milliseconds as in `200ms`.",
                "token_gap",
            )
        return self


class SupervisorSpec(Section):
    start_timeout: Timeout = 1800
    """How long an engine may take to start."""
    freeze_timeout: Timeout = 300
    """How long a busy engine may make no progress before it is restarted."""
    drain_timeout: Seconds = 60
    """How long requests get to finish at `down`, or on a faulty engine. If set, also in a planned change."""
    max_restarts: Annotated[int, Field(ge=0, le=10**6)] = 5
    """How often in a row a failing engine is restarted before pdctl gives up on it."""
    spare: bool = True
    """Keep vLLM imported beside each engine, so that it starts and heals in seconds."""


class Topology(Section):
    version: Literal[1] = 1
    """The version of this format."""
    name: str
    """The deployment's name: letters, digits, `-`, `_` and `.`. Unset: the file's stem."""
    model: Text
    """A Hugging Face model id, or a local folder."""
    platform: Literal["auto", PlatformName] = "auto"
    """What to run on. `auto` considers the hardware and the installed vLLM; `cpu` hides any GPUs."""
    fallback: Literal["fail", "split"] = "fail"
    """When a named socket or node is missing: stop, or split what there is and warn."""
    oversubscribe: bool = False
    """Let engines share cores, with a warning."""
    workload: WorkloadSpec | None = None
    """The traffic to expect: a preset's name, or lengths. The roles' shares of the machine follow it."""
    speculation: bool | None = None
    """Draft tokens from a request's own text, which speeds up answers that copy from it. Unset: off."""
    engine: EngineSpec = EngineSpec()
    """What all engines have in common."""
    prefill: RoleSpec | None = None
    """The engines that compute prompts."""
    decode: RoleSpec | None = None
    """The engines that generate answers."""
    unified: RoleSpec | None = None
    """Plain engines that do both, in place of `prefill` and `decode`."""
    transfer: TransferSpec = TransferSpec()
    """How the KV cache travels."""
    cache: CacheSpec = CacheSpec()
    """KV on disk."""
    lending: LendingSpec = LendingSpec()
    """How CPU engines use each other's idle cores."""
    proxy: ProxySpec = ProxySpec()
    """The OpenAI-style server in front of the engines."""
    supervisor: SupervisorSpec = SupervisorSpec()
    """How engines are kept alive."""
    kubernetes: KubernetesSpec = KubernetesSpec()
    """Settings for `pdctl export`."""

    @field_validator("name")
    @classmethod
    def _safe_name(cls, name: str) -> str:
        # It becomes part of paths, unit names and commands.
        if not re.fullmatch(NAME_PATTERN, name):
            raise SettingError(
                f"a name has up to {MAX_NAME_LENGTH} letters, digits, '-', '_' or '.', "
                "and starts with a letter or digit",
                f"Try {name_from(name)}.",
            )
        return name

    @field_validator("model")
    @classmethod
    def _model_reference(cls, model: str) -> str:
        if model.startswith("-") or re.search(r"[\x00-\x1f\x7f]", model) or not model.strip():
            raise ValueError("expected a Hugging Face id, such as Qwen/Qwen3-8B, or a folder")
        return model

    @model_validator(mode="after")
    def _unified_stands_alone(self) -> "Topology":
        if self.unified is not None and (self.prefill is not None or self.decode is not None):
            raise SettingError("it replaces `prefill` and `decode`", "Remove it, or remove those.", "unified")
        return self

    @property
    def roles(self) -> dict[Role, RoleSpec]:
        """The roles to run: `unified`, or else both prefill and decode."""
        if self.unified is not None:
            return {"unified": self.unified}
        return {"prefill": self.prefill or RoleSpec(), "decode": self.decode or RoleSpec()}

    def settings(self, role: Role, capabilities: Capabilities | None = None) -> EngineSettings:
        """A role's flags and variables over the engine's. `capabilities` says what an abbreviation means."""
        engine, own = self.engine, self.roles[role]
        return EngineSettings.read(
            {"engine": (engine.args, engine.env), role: (own.args, own.env)}, capabilities
        )


def name_from(text: str) -> str:
    """The valid deployment name that is nearest to a file's stem or a model's name."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip("._-")
    return name[:MAX_NAME_LENGTH].rstrip("._-") or "default"
