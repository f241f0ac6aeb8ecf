"""The packages that an architecture's code imports and its engine lacks, found without running it."""

import re
from collections.abc import Iterator
from pathlib import Path

from pdctl.engine.environment import Engine

# Some of vLLM's models need these, and an install may well be without them.
_OPTIONAL = ("torchvision", "torchaudio", "timm", "librosa", "soundfile", "av", "scipy")
_MODEL_CODE = re.compile(
    r"vllm\.(model_executor\.models|models|transformers_utils\.(processors|configs))\b|transformers\.models\."
)
# An indented import may never run, except under Transformers' check for Pillow, which vLLM requires.
_IMPORT = re.compile(
    r"^(?:if is_vision_available\(\):\n    )?(?:import ([\w.]+)|from (\.*)([\w.]*) import (\([^)]*|.*))",
    re.MULTILINE,
)
_LAZY_PACKAGE = re.compile(r"transformers\.models\.(\w+)")
_PROCESSOR = re.compile(r"(?<!Image)(?<!Video)Processor\b")


def missing_packages(engine: Engine, architecture: str) -> list[str]:
    absent = {name for name in _OPTIONAL if name not in engine.packages and not _source(engine, name)}
    first = engine.model_modules.get(architecture)
    seen, waiting = set(), [first] if first and absent else []
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            if _MODEL_CODE.match(module) and (path := _source(engine, module)):
                waiting += _imported(module, path)
    return sorted(absent & {module.partition(".")[0] for module in seen})


def _source(engine: Engine, module: str) -> Path | None:
    stem = module.replace(".", "/")
    paths = (Path(site, name) for site in engine.site_dirs for name in (f"{stem}.py", f"{stem}/__init__.py"))
    return next(filter(Path.is_file, paths), None)


def _imported(module: str, path: Path) -> Iterator[str]:
    parts = module.split(".") + ["__init__"] * (path.name == "__init__.py")
    for plain, dots, name, members in _IMPORT.findall(path.read_text(encoding="utf-8", errors="replace")):
        yield plain or ".".join(filter(None, [*(parts[: -len(dots)] if dots else ()), name]))
        if (package := _LAZY_PACKAGE.fullmatch(name)) and _PROCESSOR.search(members):
            yield f"{name}.processing_{package[1]}"
