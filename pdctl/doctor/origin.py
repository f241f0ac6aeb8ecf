"""Whose code raised an error: the package of its deepest frame outside Python and torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import yaml

from pdctl.doctor.tracebacks import LoggedError, StackFrame

_INSTALLED = re.compile(r"(?:site|dist)-packages/(\w[\w/]{0,200})")
_LIBRARY = re.compile(r"[\w./-]{1,300}\.so[\d.]{0,20}(?=: (?:undefined symbol|file too short|invalid ELF))")
_NOBODYS = re.compile(r"^<|/python3[\d.]{0,9}/|/Lib/|torchinductor|torch_compile_cache|\.(?:pyx|pxi|cc|cpp)$")
# These raise on their caller's behalf, so they are blamed only if their own import fails.
_GO_BETWEENS = re.compile(
    r"torch|torch_npu|pydantic\w*|typing_extensions|zmq|msgspec|uvloop|anyio|starlette|fastapi|uvicorn|cloudpickle"
    r"|numpy|einops|tvm_ffi|httpx|httpcore|requests|urllib3|filelock|psutil|packaging"
)
_PART_FRAMES = 3  # frames further out only lead there


@dataclass(frozen=True)
class Package:
    name: str  # as pip knows it
    modules: str = ""  # a pattern for the names that it is imported by
    tracker: str = ""
    advice: str = ""
    says: str = ""  # a pattern for the messages of its native code, which has no frames


@dataclass(frozen=True)
class Part:
    """A feature of vLLM."""

    name: str
    frames: str
    advice: str
    cause: str = ""  # what most often lies behind an accident there


@dataclass(frozen=True)
class Origin:
    package: Package | None = None
    module: str = ""  # the top-level name that it was imported by
    depth: int = 0  # how many frames are deeper than the blamed one
    is_import: bool = False
    part: Part | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether the fault lies in neither vLLM nor torch."""
        return self.package is not None and self.package.name not in ("vllm", "torch")


@cache
def _table() -> tuple[tuple[Package, ...], tuple[Part, ...]]:
    table = yaml.safe_load(Path(__file__).with_name("origins.yaml").read_text(encoding="utf-8"))
    return tuple(Package(**row) for row in table["packages"]), tuple(Part(**row) for row in table["parts"])


def known_packages() -> tuple[Package, ...]:
    return _table()[0]


def _known(module: str) -> Package | None:
    return next((package for package in known_packages() if re.fullmatch(package.modules, module)), None)


def package_of(module: str) -> Package:
    return _known(module) or Package(module.replace("_", "-").lower())


def _module_of(file: str) -> str | None:
    """None for Python's own and generated code, and empty for a script."""
    file = file.replace("\\", "/")
    if installed := _INSTALLED.search(file):
        return installed[1].partition("/")[0]
    if _NOBODYS.search(file):
        return None
    # A source tree. vLLM has folders named after other packages, and so may a user be.
    folders = re.sub(r"^/home/[^/]*", "", file).split("/")[:-1]
    known = [folder for folder in folders if _known(folder) or _GO_BETWEENS.fullmatch(folder)]
    known.sort(key=lambda folder: (not folder.startswith("vllm_"), folder != "vllm"))
    is_script = bool(re.search(r"/(?:bin|examples|tests|benchmarks)/", file))
    return "" if is_script else next(iter(known), "")


def _part(frames: Sequence[StackFrame]) -> Part | None:
    """vLLM imports most of its features whether or not they are used, so an import names none."""
    own = [frame for frame in frames if (_module_of(frame.file) or "").startswith("vllm")]
    own = list(takewhile(lambda frame: frame.function != "<module>", own))
    places = (str(frame) for frame in own[:_PART_FRAMES])
    return next((part for place in places for part in _table()[1] if re.search(part.frames, place)), None)


def origin_of(error: LoggedError) -> Origin:
    message, part = error.message[:1000], _part(error.frames)
    # A library that the loader refuses lies deeper than any frame.
    if (library := _LIBRARY.search(message)) and (module := _module_of(library[0])):
        return Origin(package_of(module), module, len(error.frames), True, part)
    for depth, frame in enumerate(error.frames):
        module, is_import = _module_of(frame.file), frame.function == "<module>"
        if module is not None and (is_import or not _GO_BETWEENS.fullmatch(module)):
            return Origin(package_of(module) if module else None, module, depth, is_import, part)
    speakers = (package for package in known_packages() if package.says and re.search(package.says, message))
    return Origin(next(speakers, None) if error.is_reason else None, depth=len(error.frames))


def installed(package: Package, versions: Mapping[str, str]) -> str:
    """Such as `nixl 1.5.0, nixl-cu12 1.5.0`. Empty if no version is known."""
    own = re.compile(rf"{re.escape(package.name)}(?:-cu\d+|-cpu|-xpu|(?<=triton)-ascend)?")
    return ", ".join(f"{name} {version}" for name, version in versions.items() if own.fullmatch(name))
