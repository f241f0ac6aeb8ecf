"""Asking an engine for its capabilities, once for each set of installed packages.

`python -m pdctl.engine.capability_probe PYTHON` writes the shipped table again, from that engine.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pdctl.engine.answer_cache import digest, packages_key, store
from pdctl.engine.capabilities import SHIPPED, Capabilities, from_record, shipped
from pdctl.engine.environment import Engine
from pdctl.engine.probe import Reply, run_probe
from pdctl.paths import cache_dir

_FORMAT = 1
_INSTALLED_FILE = "pdctl-capabilities.json"  # in an environment that `pdctl install` made
_RETRY_SECONDS = 3600  # after a failure, whose cause may have passed, such as a lack of memory


def capabilities_of(engine: Engine | None, report: Callable[[str], None] = lambda _: None) -> Capabilities:
    """Takes about 15 s the first time. Without an engine, or if it gives no answer, the shipped table."""
    if engine is None or not engine.site_dirs:
        return shipped()
    cached = cache_dir() / "capabilities" / f"{digest(engine.python)}.json"
    record = _read(_installed_file(engine), engine) or _read(cached, engine)
    if record is None:
        report("Asking vLLM for its flags, once for this environment")
        record = _ask(engine, cached)
    return from_record(record, is_installed=True) if "flags" in record else shipped()


def store_capabilities(engine: Engine) -> str | None:
    """For `pdctl install`: keeps the answer with the environment, for all its users. Returns any error."""
    path = _installed_file(engine)
    record = _read(path, engine)
    return None if record and "flags" in record else _ask(engine, path).get("error")


def module_exists(engine: Engine, module: str, env: Mapping[str, str]) -> bool:
    """With `env` over ours, such as a role's PYTHONPATH. True if the engine's Python gives no answer."""
    return bool(
        run_probe(engine.python, "find_module", module, timeout=30, env=env).answers.get("found", True)
    )


def _installed_file(engine: Engine) -> Path:
    return Path(engine.python).parent.parent / _INSTALLED_FILE


def _read(path: Path, engine: Engine) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record: dict[str, Any] = json.loads(path.read_text())
        is_current = (record["version"], record["key"]) == (_FORMAT, packages_key(engine, "capabilities"))
        if is_current and ("flags" in record or time.time() - path.stat().st_mtime < _RETRY_SECONDS):
            return record
    return None


def _probe(engine: Engine, *args: str) -> Reply:
    env = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    return run_probe(
        engine.python, "capabilities", *args, timeout=180, library_dirs=engine.library_dirs, env=env
    )


def _ask(engine: Engine, path: Path) -> dict[str, Any]:
    """A failure is kept too, so that it does not slow every command."""
    record = {"version": _FORMAT, "key": packages_key(engine, "capabilities"), "vllm": engine.version}
    reply = _probe(engine)
    record |= reply.answers or {"error": reply.last_line or "it gave no answer"}
    store(path, record)
    return record


if __name__ == "__main__":
    from pdctl.engine.inspection import inspect_engine

    newest = inspect_engine(sys.argv[1])
    answer = _probe(newest, "--any-device")
    if not answer.answers:
        sys.exit(answer.output)
    answer.answers["flags"].sort(key=lambda flag: flag["name"])
    table = json.dumps({"version": _FORMAT, "vllm": newest.version, **answer.answers}, separators=(",", ":"))
    # A line for each flag and each part, so that a new release's changes can be read.
    SHIPPED.write_text(re.sub(r'(?=\{"name"|"(connector|quantization_m|has_)\w+":)', "\n", table) + "\n")
