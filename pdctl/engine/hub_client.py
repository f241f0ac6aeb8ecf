"""The Hugging Face hub and its cache, under the settings that the engine will have.

huggingface_hub reads its settings once, on import, and lets them override a caller's time-outs. So it runs
in a process of its own, which gets the topology's variables and can be ended on time.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pdctl.engine.checkpoint import CONFIGS
from pdctl.engine.probe import Reply, run_probe
from pdctl.errors import BadInputError, PdctlError

_OFFLINE_FIX = "Check the network, HTTPS_PROXY and HF_ENDPOINT, or set `model:` to a local folder."
_CACHE_SECONDS = 60


class RateLimitError(PdctlError):
    """The hub went on answering 429."""


@dataclass(frozen=True)
class Listing:
    sizes: Mapping[str, int]  # by file; 0 where the hub does not say
    parameters: int | None
    config: bytes | PdctlError  # a gated model lists its files, and refuses their content
    commit: str


class Cached(NamedTuple):
    cache: Path
    snapshot: Path | None  # this revision's folder, named for its commit, if it has any file asked for


class Repository:
    def __init__(self, name: str, env: Mapping[str, str], revision: str | None) -> None:
        self.name = name
        self.revision = revision or "main"
        # Those that set up the engine's Python could break pdctl's.
        self._env = {name: value for name, value in env.items() if not name.startswith(("PYTHON", "LD_"))}
        self._env |= {"HF_HUB_ETAG_TIMEOUT": "30", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def cached(self, files: Sequence[str] = CONFIGS) -> Cached:
        reply = self._call("cached", files, _CACHE_SECONDS)
        if "cache" not in reply.answers:
            raise PdctlError(f"huggingface_hub does not load: {reply.last_line}", "Check the HF_* variables.")
        snapshot = reply.answers.get("snapshot")
        return Cached(Path(reply.answers["cache"]), Path(snapshot) if snapshot else None)

    def listing(self, seconds: float) -> Listing:
        answers = self._call("describe", CONFIGS, seconds).answers
        problem = None if "config" in answers else self._explain(answers, seconds)
        if problem and ("sizes" not in answers or isinstance(problem, RateLimitError)):
            raise problem
        config = problem or bytes.fromhex(answers["config"])
        return Listing(answers["sizes"], answers["parameters"] or None, config, answers["commit"])

    def download(self, files: Sequence[str]) -> None:
        """Progress goes to stderr, if that is a terminal."""
        reply = self._call("download", files, None)
        if reply.status:
            reason = reply.answers.get("reason") or reply.answers.get("error") or "it was interrupted"
            raise PdctlError(
                f"the download of {self.name} failed: {reason}",
                f"Check the network and the space in {self.cached().cache}, then try again: "
                "finished files are kept.",
            )

    def _call(self, job: str, files: Sequence[str], seconds: float | None) -> Reply:
        args = (job, self.name, self.revision, *files)
        on_terminal = job == "download" and sys.stderr.isatty()
        return run_probe(
            sys.executable, "model_hub", *args, timeout=seconds, env=self._env, shown=on_terminal
        )

    def _explain(self, answers: Mapping[str, Any], seconds: float) -> PdctlError:
        name, hub = self.name, answers.get("endpoint", "the hub")
        error, status = answers.get("error"), answers.get("status", 200)
        if error == "OfflineModeIsEnabled":
            return PdctlError(
                f"{name} is not complete in {answers['cache']}, and HF_HUB_OFFLINE is set",
                "Unset HF_HUB_OFFLINE, or set `model:` to a local folder.",
            )
        if error == "GatedRepoError":
            return BadInputError(
                f"{name} is gated, and you have no access to it",
                f"Accept its terms at {hub}/{name}, and set HF_TOKEN to your token.",
            )
        if error == "RevisionNotFoundError":
            return BadInputError(f"{name} has no revision {self.revision}", "Name a branch, tag or commit.")
        if error in ("UnicodeEncodeError", "LocalProtocolError"):  # its text would show the token
            return BadInputError("the Hugging Face token holds a stray character", "Set HF_TOKEN again.")
        if status == 429:
            return RateLimitError(
                f"{hub} is limiting your requests (HTTP 429), so {name} can't be read",
                "Wait a few minutes, or set HF_TOKEN. With HF_HUB_OFFLINE=1, a plan guesses its size.",
            )
        if status in (401, 403, 404):
            return BadInputError(
                f"the model {name} is not a local folder, and the hub does not offer it (HTTP {status})",
                "Check its spelling, as owner/name. If it is private or gated, set HF_TOKEN.",
            )
        if status != 200:
            return PdctlError(f"{hub} answered HTTP {status} for {name}", "Try again later.")
        if error and "status" in answers and "sizes" not in answers:
            return PdctlError(f"{hub} does not answer as a model hub does", _OFFLINE_FIX)
        reason = answers.get("reason") or error or f"no answer in {seconds:g} s"
        return PdctlError(f"{name} is not in the cache, and {hub} can't be reached: {reason}", _OFFLINE_FIX)
