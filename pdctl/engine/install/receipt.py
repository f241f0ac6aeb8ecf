"""What `pdctl install` put into an environment, for a repeat of it and for `doctor --fix`."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.install.request import Request, Source

_FILE = "pdctl-install.json"
_FORMAT = 1


def write_receipt(folder: Path, request: Request, source: Source, engine: Engine) -> None:
    receipt = {**_identity(request, source), "packages": dict(engine.packages)}
    (folder / _FILE).write_text(json.dumps(receipt, indent=2) + "\n")


def read_receipt(folder: Path) -> tuple[Request, dict[str, str]] | None:
    """What was asked for, and the packages that it came to. None if pdctl did not make this environment."""
    try:
        receipt = json.loads((folder / _FILE).read_text())
        request = Request(receipt["platform"], receipt["vllm"], receipt["source"], allow_community=True)
        return (request, dict(receipt["packages"])) if receipt["version"] == _FORMAT else None
    except (OSError, ValueError, TypeError, LookupError):
        return None


def satisfying_source(folder: Path, request: Request, engine: Engine) -> Source | None:
    """The environment's source, if it is what was asked for and has lost no package. More may be added."""
    try:
        receipt = json.loads((folder / _FILE).read_text())
        is_whole = receipt.pop("packages").items() <= engine.packages.items()
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None
    if not is_whole or engine.python_version.rpartition(".")[0] not in request.pythons:
        return None
    return next((source for source in request.sources if receipt == _identity(request, source)), None)


def _identity(request: Request, source: Source) -> dict[str, Any]:
    return {
        "version": _FORMAT,
        "platform": request.platform,
        "vllm": request.release_from(source),
        "source": source,
        "lock": hashlib.sha256(request.lock.read_bytes()).hexdigest() if source == "community" else None,
    }
