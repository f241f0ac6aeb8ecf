"""The lines of the installed vLLM that raised an error."""

import linecache
from collections.abc import Sequence
from pathlib import Path

from pdctl.doctor.facts import Installation
from pdctl.doctor.tracebacks import StackFrame

_LINES_BEFORE = 4  # enough to show the condition above a `raise`


def raising_source(frames: Sequence[StackFrame], installation: Installation) -> list[str]:
    """Of the innermost frame in vLLM. A log can name any path, so no file outside vLLM is read."""
    folders = [Path(site, "vllm") for site in installation.site_dirs]
    for frame in frames:
        path = Path(frame.file)
        if frame.line and ".." not in path.parts and any(map(path.is_relative_to, folders)):
            numbers = range(max(1, frame.line - _LINES_BEFORE), frame.line + 1)
            lines = {number: linecache.getline(frame.file, number).strip() for number in numbers}
            return [f"{path.name}:{number}: {text[:200]}" for number, text in lines.items() if text]
    return []
