"""Keeping the answers of slow probes, for as long as the engine's packages stay the same."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pdctl.engine.environment import Engine


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def packages_key(engine: Engine, probe: str) -> str:
    """Changes when a package is added, removed or installed again, or a checkout's flags are edited."""
    patterns = ("*-info", "vllm/engine/arg_utils.py")
    paths = sorted(path for site in engine.site_dirs for each in patterns for path in Path(site).glob(each))
    code = (Path(__file__).parent / f"probes/{probe}.py").read_bytes()
    return digest((code, [(path.name, int(path.lstat().st_mtime)) for path in paths]))


def store(path: Path, record: Mapping[str, Any]) -> None:
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_text(json.dumps(record))
            Path(scratch, path.name).replace(path)
