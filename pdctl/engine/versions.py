"""The one table of what differs between vLLM releases."""

import re
from enum import Enum

from packaging.version import InvalidVersion, Version

from pdctl.engine.environment import Build, Engine
from pdctl.errors import BadInputError

OLDEST = "0.23.0"  # to plan for: that of Ascend's image. Doctor reads the logs of older ones too.
TESTED = "0.32.0"
NEWEST = "0.36.0"  # the last whose source this table was checked against

SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
OLD_SERVER_MODULE = "vllm.entrypoints.openai.api_server"


class Feature(Enum):
    """What it is, the first release that has it, and the first that no longer does."""

    SHARED_STORAGE_CONNECTOR = ("SharedStorageConnector", "0", "0.13.0")
    EXAMPLE_CONNECTOR = ("ExampleConnector", "0.13.0")
    P2P_NCCL_CONNECTOR = ("P2pNcclConnector", "0", "0.24.0")
    NIXL_PULL_AND_PUSH = ("NixlPullConnector and NixlPushConnector", "0.24.0")
    # The next three may well be older: 0.27.1 is the oldest source that they were checked against.
    TMPFS_CONNECTOR = ("pdctl's tmpfs connector", "0.27.1")
    WINDOWED_TRANSFER = ("window-sized caches beside a connector", "0.27.1")
    MODEL_RUNNER_CHOICE = ("VLLM_USE_V2_MODEL_RUNNER=0", "0.27.1", "0.34.0")
    LEGACY_KV_KEYS = ("kv_rank, kv_parallel_size, kv_ip and kv_buffer_size", "0", "0.32.0")
    LAUNCHER_MODULE = (SERVER_MODULE, "0.32.0")
    TRITON_CPU = ("triton-cpu on x86", "0.32.0")
    NEEDS_TRITON_CPU = ("the need for triton-cpu on x86", "0.34.0")
    BROKEN_CPU_FALLBACK = ("a slot-mapping fallback that fails where there is no Triton", "0.32.0", "0.33.0")
    SHM_SPACE_CHECK = ("the check for room in /dev/shm", "0.32.0")  # may be older
    TRANSFER_RESULTS = ("reporting a failed load by request", "0.32.0")  # may be older
    STABLE_HASHES = ("block hashes that are the same at every start", "0.32.0")  # may be older
    FLOAT16_DELTA_NET = ("gated delta nets in float16 on CPUs, through Triton", "0.33.0")
    CPU_LORA_MASK = ("keeping adapters off requests that name none, on CPUs", "0.33.0")
    CPU_FP8_SCALING = ("fp8 with a scale for each tensor, on CPUs", "0.34.0")  # 0.33 was not checked
    RUST_MEDIA = ("models whose media only the Rust front end reads", "0.36.0")  # 0.35 was not checked
    SALTED_COHERE_ROUTE = ("cache_salt on /v2/embed", "0.36.0")
    NEEDS_PYTHON_3_11 = ("the need for Python 3.11", "0.32.0")

    def __init__(self, title: str, first: str, removed: str | None = None) -> None:
        self.title = title
        self.first = first
        self.removed = removed


# From a release up to the next row's. None: not known.
_TORCH_BUILDS = ("cuda", "cpu", "xpu", "rocm", "ascend")
_TORCH: dict[str, tuple[str | None, ...]] = {
    "0.10.0": ("2.7.1", "2.6.0", "2.7.0", None, None),
    "0.10.2": ("2.8.0", "2.6.0", "2.8.0", None, None),
    "0.11.0": ("2.8.0", "2.8.0", "2.8.0", None, "2.7.1"),
    "0.11.1": ("2.9.0", "2.8.0", "2.8.0", None, None),
    "0.12.0": ("2.9.0", "2.9.1", "2.9.0", None, "2.8.0"),
    "0.14.0": ("2.9.1", None, None, None, "2.9.0"),
    "0.16.0": ("2.9.1", "2.10.0", "2.10.0", None, "2.9.0"),
    "0.17.0": ("2.10.0", "2.10.0", "2.10.0", None, "2.9.0"),
    "0.19.1": ("2.10.0", "2.10.0", "2.10.0", "2.10", "2.9.0"),
    "0.20.0": ("2.11.0", "2.11.0", "2.11.0", "2.10", "2.10.0"),
    "0.24.0": ("2.11.0", "2.11.0", "2.12.0", "2.11", None),
    "0.27.0": ("2.13.0", "2.13.0", "2.13.0", "2.11", None),
    "0.28.0": ("2.13.0", "2.13.0", "2.13.0", "2.12", None),
    "0.31.0": ("2.13.0", None, None, None, None),
    "0.32.0": ("2.13.0", "2.13.0", "2.14.0", "2.13", None),
    "0.33.0": ("2.14.0", "2.14.0", "2.14.0", "2.13", None),
    "0.34.0": ("2.14.0", "2.14.0", "2.15.0", "2.13", None),
}
_TORCHVISION = {"2.13.0": "0.28.0", "2.14.0": "0.29.2"}  # by torch
_NIXL: dict[str, str | None] = {
    "0.24.0": "1.2.0",
    "0.25.0": None,
    "0.26.0": "1.3.1",
    "0.28.0": "1.3.2",
    "0.29.0": None,
    "0.30.0": "1.4.1",
    "0.31.0": None,
    "0.32.0": "1.5.0",
    "0.34.0": "1.5.2",
}

# The last release of each family of models that vLLM has dropped, by the start of its architectures' names.
_DROPPED = {
    "0.9.2": "Phi3Small",
    "0.10.2": "Donut Mllama Motif Phi4Flash",
    "0.12.0": "Phi4Multimodal",
    "0.22.0": "JAIS",
    "0.23.0": "BaiChuan Baichuan Bamba Dots1 Ernie InternLM InternLM2VE MiniMax MiniMaxM1 MiniMaxText01 "
    "MiniMaxVL01 QWen QwenVL Tarsier2 Xverse",
    "0.24.0": "Aquila AyaVision Grok1 Mantis MusicFlamingo Tarsier",
    "0.25.0": "Fuyu Persimmon TeleChat",
    "0.26.0": "Ouro Plamo2",
    "0.28.0": "Arctic Chameleon Cheers Fairseq2Llama FireRedLID GritLM HCXVision MPT Mpt RW StableLMEpoch",
    "0.33.0": "Keye KeyeVL1_5",
    "0.34.0": "Dbrx FalconMamba Jamba Mamba TeleChat2 TeleChat3 TeleFLM",
}


def _release(version: str) -> Version | None:
    """`0.32.0rc1.dev5+cpu` counts as 0.32.0. None if the version says nothing."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    # A build from a clone without tags calls itself 0.1.devN.
    if parsed.is_devrelease and parsed.release[:2] <= (0, 1):
        return None
    return Version(parsed.base_version)


def _is_newer_than_known(release: Version) -> bool:
    return release.release[:2] > Version(NEWEST).release[:2]


def _row(version: str, starts: list[str]) -> str | None:
    release = _release(version)
    if release is None or _is_newer_than_known(release):
        return None
    return next((start for start in reversed(starts) if Version(start) <= release), None)


def supports(version: str, feature: Feature) -> bool:
    """A version that says nothing is taken for the newest known."""
    release = _release(version) or Version(NEWEST)
    return Version(feature.first) <= release and not (feature.removed and release >= Version(feature.removed))


def is_after(version: str, release: str) -> bool:
    return (_release(version) or Version(NEWEST)) > Version(release)


def last_release_with(architecture: str) -> str | None:
    """None unless vLLM has dropped it."""
    family = re.sub(r"(LMHeadModel|Model)?(For[A-Z]\w+)?$", "", architecture)
    return next((release for release, families in _DROPPED.items() if family in families.split()), None)


def check_version(version: str) -> str | None:
    """Refuses a release that is too old. Returns a warning for one that the table does not cover."""
    release = _release(version)
    if release is None:
        return f"vLLM's version, {version!r}, names no release, so it is treated as {NEWEST}"
    if release < Version(OLDEST):
        raise BadInputError(
            f"vLLM {version} is too old: pdctl needs {OLDEST} or later",
            f"Upgrade it, or run `pdctl install` to get {TESTED} in an environment of its own.",
        )
    if _is_newer_than_known(release):
        return (
            f"vLLM {version} is newer than pdctl knows ({NEWEST}): it gets that release's flags, "
            "and only the canary shows whether they work"
        )
    return None


def has_known_insides(version: str) -> bool:
    """Whether pdctl's scheduler and worker classes were checked against this release's."""
    release = _release(version)
    return release is not None and release >= Version(TESTED) and not _is_newer_than_known(release)


def torch_for(version: str, build: Build) -> str | None:
    """The torch that a release was built against. For ROCm, only its first two numbers are known."""
    row = _row(version, list(_TORCH))
    return _TORCH[row][_TORCH_BUILDS.index(build)] if row else None


def torchvision_for(version: str) -> str | None:
    """The torchvision that fits the torch of a release's CPU build."""
    return _TORCHVISION.get(torch_for(version, "cpu") or "")


def nixl_for(version: str) -> str | None:
    row = _row(version, list(_NIXL))
    return _NIXL[row] if row else None


def python_range(version: str) -> tuple[tuple[int, int], tuple[int, int]]:
    """The oldest and the newest Python that a release runs on."""
    return (3, 11) if supports(version, Feature.NEEDS_PYTHON_3_11) else (3, 10), (3, 14)


def default_release(build: Build | None, arch: str) -> str:
    """The release of vLLM's own wheels and images to take. triton-cpu has wheels for x86 only."""
    lacks_triton = build == "cpu" and arch != "x86_64"
    broken = Feature.BROKEN_CPU_FALLBACK
    return str(broken.removed) if lacks_triton and supports(TESTED, broken) else TESTED


def assumed_engine(build: Build | None, version: str = TESTED) -> Engine:
    """What to plan for when no engine is installed."""
    module = SERVER_MODULE if supports(version, Feature.LAUNCHER_MODULE) else OLD_SERVER_MODULE
    return Engine(python="python3", version=version, build=build, server_module=module)
