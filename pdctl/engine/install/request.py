"""What to install, and whom to tell about it."""

import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from packaging.version import Version

from pdctl.engine import versions
from pdctl.engine.environment import Build
from pdctl.errors import BadInputError

Source = Literal["official", "community"]

LOCKS = Path(__file__).parent / "locks"
VLLM_RELEASES = "https://github.com/vllm-project/vllm/releases/download"
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"

_OLDEST_GLIBC = "2.31"  # that of llguidance, which vLLM needs


class Progress(Protocol):
    def step(self, text: str) -> None: ...

    def detail(self, text: str) -> None:
        """What the current step is busy with."""

    def warn(self, text: str) -> None: ...


@dataclass(frozen=True)
class Request:
    platform: Build = "cpu"
    vllm_version: str | None = None  # None: the one that works on this machine
    source: Source | None = None  # None: the official one if it can be had
    allow_community: bool = False
    python_version: str | None = None
    wheelhouse: Path | None = None
    force: bool = False
    vllm_releases: str = VLLM_RELEASES
    torch_index: str = TORCH_INDEX

    @property
    def sources(self) -> tuple[Source, ...]:
        """In the order to try."""
        if self.source:
            return (self.source,)
        may_fall_back = self.allow_community and self.platform == "cpu" and self.lock.exists()
        return ("official", "community") if may_fall_back else ("official",)

    def release_from(self, source: Source) -> str:
        official = versions.default_release(self.platform, platform.machine())
        return self.vllm_version or (official if source == "official" else versions.TESTED)

    @property
    def release(self) -> str:
        """That of the first source."""
        return self.release_from(self.sources[0])

    @property
    def lock(self) -> Path:
        return LOCKS / f"community-{self.release_from('community')}.txt"

    @property
    def pythons(self) -> list[str]:
        """The Python releases that will do, oldest first."""
        oldest, newest = versions.python_range(self.release)
        supported = [f"3.{minor}" for minor in range(oldest[1], newest[1] + 1)]
        if self.python_version and self.python_version not in supported:
            raise BadInputError(
                f"vLLM {self.release} does not run on Python {self.python_version}",
                f"Give --python-version as one of {', '.join(supported)}, or leave it out.",
            )
        return [self.python_version] if self.python_version else supported

    def command(self) -> list[str]:
        """The shortest command line that installs this from its wheelhouse."""
        return [
            *("pdctl", "install", "--wheelhouse", str(self.wheelhouse)),
            *(["--platform", self.platform] if self.platform != "cpu" else []),
            *(["--vllm-version", self.vllm_version] if self.vllm_version else []),
            *(["--allow-community"] if self.source == "community" else []),
        ]


def glibc_problem(needed: str) -> str | None:
    libc, version = platform.libc_ver()
    if libc != "glibc":
        return f"it needs glibc {needed}, and this system has another C library"
    return (
        f"it needs glibc {needed}, and this system has {version}"
        if Version(version) < Version(needed)
        else None
    )


def check_request(request: Request) -> None:
    version = request.release
    if not re.fullmatch(r"\d{1,4}\.\d{1,4}\.\d{1,4}", version, re.ASCII):
        raise BadInputError(f"{version!r} is not a vLLM release", f"Give one such as {versions.TESTED}.")
    versions.check_version(version)
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise BadInputError(
            f"vLLM's wheels are for Linux on x86-64 or aarch64, not {sys.platform} on {platform.machine()}",
            "Build vLLM from source, and name its environment with --python.",
        )
    if problem := glibc_problem(_OLDEST_GLIBC):
        raise BadInputError(
            f"vLLM can't be installed from wheels here: {problem}", "Use a newer system, or a container."
        )
    if not versions.torch_for(version, request.platform):
        raise BadInputError(
            f"pdctl does not know which torch vLLM {version} needs",
            f"Take {versions.TESTED}, or install it yourself and name its environment with --python.",
        )
    if request.wheelhouse and not (request.wheelhouse.is_dir() and any(request.wheelhouse.glob("*.whl"))):
        raise BadInputError(
            f"the wheelhouse {request.wheelhouse} is not a folder of wheels",
            "Fill one on a connected machine with `pdctl install --download-to DIR`.",
        )
    if request.source == "community":
        _check_community(request)


def _check_community(request: Request) -> None:
    if not request.allow_community:
        raise BadInputError(
            "the community source is a third party's build of vLLM", "Add --allow-community to accept that."
        )
    if request.platform != "cpu":
        raise BadInputError("the community source has only CPU builds", "Leave --source out.")
    if not request.lock.exists():
        locked = sorted(path.stem.removeprefix("community-") for path in LOCKS.glob("community-*.txt"))
        raise BadInputError(
            f"pdctl has no hash-pinned community build of vLLM {request.release}",
            f"Give --vllm-version as one of {', '.join(locked)}.",
        )
