"""The Hugging Face hub and its cache, under the settings that the engine will have.

huggingface_hub reads its settings once, on import, and lets them override a caller's time-outs. So
questions go straight to the hub's HTTP API, and downloads run in a process of their own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from urllib.parse import quote

from pdctl.engine.network import UnreachableError, fetch
from pdctl.errors import BadInputError, PdctlError

_OFFLINE_FIX = "Check the network, HTTPS_PROXY and HF_ENDPOINT, or set `model:` to a local folder."


@dataclass(frozen=True)
class Listing:
    sizes: Mapping[str, int]  # by file; 0 where the hub does not say
    parameters: int | None


class Repository:
    def __init__(self, name: str, env: Mapping[str, str], revision: str | None, seconds: float) -> None:
        self.name = name
        self.revision = revision or "main"
        self._env = {**os.environ, **env}
        self._seconds = seconds
        self._endpoint = (self._env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        cache_home = self._folder("XDG_CACHE_HOME", default=Path.home() / ".cache")
        self._home = self._folder("HF_HOME", default=cache_home / "huggingface")
        self.cache = self._folder("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", default=self._home / "hub")
        self._cached = self.cache / f"models--{name.replace('/', '--')}"

    def snapshot(self) -> Path | None:
        """The cache's folder for this revision, which may lack any of the files."""
        ref = self._cached / "refs" / self.revision
        folder = self._cached / "snapshots" / (ref.read_text().strip() if ref.is_file() else self.revision)
        return folder if folder.is_dir() else None

    def listing(self) -> Listing:
        body = self._get(f"api/models/{self.name}/revision/{quote(self.revision, safe='')}?blobs=true")
        try:
            info = json.loads(body)
            sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in info["siblings"]}
            return Listing(sizes, int((info.get("safetensors") or {}).get("total", 0)) or None)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise PdctlError(f"{self._endpoint} does not answer as a model hub does", _OFFLINE_FIX) from None

    def read(self, file: str) -> bytes:
        return self._get(f"{self.name}/resolve/{quote(self.revision, safe='')}/{file}")

    def download(self, batches: Sequence[Sequence[str]]) -> None:
        """Each batch is whole before the next one starts. Progress goes to stderr, if that is a terminal."""
        env = {**self._env, "HF_HUB_ETAG_TIMEOUT": "30", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if not sys.stderr.isatty():
            env["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        job = {"name": self.name, "revision": self.revision, "cache": str(self.cache), "batches": batches}
        script = Path(__file__).parent / "probes/download_model.py"
        result = subprocess.run(
            [sys.executable, script], input=json.dumps(job), stdout=subprocess.PIPE, text=True, env=env
        )
        if result.returncode:
            raise PdctlError(
                f"the download of {self.name} failed: {result.stdout.strip() or 'it was interrupted'}",
                f"Check the network and the space in {self.cache}, then try again: finished files are kept.",
            )

    def _folder(self, *variables: str, default: Path) -> Path:
        value = next(filter(None, map(self._env.get, variables)), None)
        if not value:
            return default
        # As huggingface_hub does, so that both mean the same folder.
        return Path(Template(os.path.expanduser(value)).safe_substitute(self._env)).absolute()  # noqa: PTH111

    def _token(self) -> str:
        token = self._env.get("HF_TOKEN") or self._env.get("HUGGING_FACE_HUB_TOKEN")
        file = self._folder("HF_TOKEN_PATH", default=self._home / "token")
        token = (token or (file.read_text(errors="replace") if os.access(file, os.R_OK) else "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise BadInputError("the Hugging Face token holds a stray character", "Set HF_TOKEN again.")
        return token

    def _get(self, path: str) -> bytes:
        if self._env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise PdctlError(
                f"{self.name} is not complete in {self.cache}, and HF_HUB_OFFLINE is set",
                "Unset HF_HUB_OFFLINE, or set `model:` to a local folder.",
            )
        token = self._token()
        # httpx reads the process's own proxy settings, with their exceptions, by itself.
        own = [
            self._env.get(key)
            for key in ("https_proxy", "HTTPS_PROXY")
            if self._env.get(key) != os.getenv(key)
        ]
        try:
            answer = fetch(
                f"{self._endpoint}/{path}",
                seconds=self._seconds,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                proxy=next(filter(None, own), None),
            )
        except UnreachableError as error:
            message = f"{self.name} is not in the cache, and {self._endpoint} can't be reached: {error}"
            raise PdctlError(message, _OFFLINE_FIX) from None
        if answer.status != 200:
            raise self._refusal(answer.status, answer.headers.get("x-error-code"))
        return answer.body

    def _refusal(self, status: int, code: str | None) -> PdctlError:
        if code == "GatedRepo":
            return BadInputError(
                f"{self.name} is gated, and you have no access to it",
                f"Accept its terms at {self._endpoint}/{self.name}, and set HF_TOKEN to your token.",
            )
        if code == "RevisionNotFound":
            return BadInputError(
                f"{self.name} has no revision {self.revision}", "Name a branch, tag or commit."
            )
        if status in (401, 403, 404):
            return BadInputError(
                f"the model {self.name} is not a local folder, and the hub does not offer it (HTTP {status})",
                "Check its spelling, as owner/name. If it is private or gated, set HF_TOKEN.",
            )
        return PdctlError(f"{self._endpoint} answered HTTP {status} for {self.name}", "Try again later.")
