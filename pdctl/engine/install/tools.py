"""Run uv and pip with one set of indexes, whatever else the environment says."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from pdctl.engine.install.indexes import Indexes
from pdctl.engine.install.request import Progress
from pdctl.errors import PdctlError
from pdctl.masking import mask_text
from pdctl.paths import data_dir

# Any other UV_* or PIP_* setting could change what is installed, or where.
_KEPT = (
    *("UV_CACHE_DIR", "UV_NO_CACHE", "UV_LINK_MODE", "UV_CONCURRENT_", "UV_HTTP_", "UV_KEYRING_PROVIDER"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_PYTHON_DOWNLOADS", "UV_PYTHON_INSTALL_MIRROR"),
    *("PIP_CACHE_DIR", "PIP_NO_CACHE_DIR"),
)
_ERROR_LINES = 12


class ToolError(PdctlError):
    """uv or pip failed. The message is the end of what it said."""


@dataclass(frozen=True)
class Tools:
    indexes: Indexes
    progress: Progress
    scratch: Path

    def write(self, name: str, lines: Sequence[str]) -> str:
        """A file in the scratch folder, named relative to it: uv splits some paths at spaces."""
        (self.scratch / name).write_text("".join(f"{line}\n" for line in lines))
        return name

    def uv(self, *args: str | Path) -> str:
        # Addresses travel in the environment, since they may hold passwords.
        indexes = self.indexes
        settings = {
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": "".join(indexes.urls[:1]),
            "UV_INDEX": " ".join(indexes.urls[1:]),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # as pip: the best match of all the indexes
            "UV_FIND_LINKS": ",".join(link.replace(",", "%2C") for link in indexes.find_links),
            "UV_INSECURE_HOST": " ".join(indexes.trusted_hosts),
            "UV_PYTHON_INSTALL_DIR": str(data_dir() / "python") if args[:2] == ("python", "install") else "",
            "SSL_CERT_FILE": indexes.cert,
            "SSL_CLIENT_CERT": indexes.client_cert,
            "HTTPS_PROXY": indexes.proxy,
            "HTTP_PROXY": indexes.proxy,
        }
        if args[:2] in (("pip", "install"), ("pip", "compile")):
            args = (*args, "--only-binary", ":all:", *([] if indexes.urls else ["--no-index"]))
        return self._run([find_uv_bin(), *args], settings)

    def pip(self, python: Path, *args: str | Path) -> str:
        indexes = self.indexes
        settings = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_ONLY_BINARY": ":all:",
            "PIP_NO_INDEX": "" if indexes.urls else "1",
            "PIP_INDEX_URL": "".join(indexes.urls[:1]),
            "PIP_EXTRA_INDEX_URL": " ".join(indexes.urls[1:]),
            "PIP_FIND_LINKS": " ".join(indexes.find_links),
            "PIP_TRUSTED_HOST": " ".join(indexes.trusted_hosts),
            "PIP_CERT": indexes.cert,
            "PIP_CLIENT_CERT": indexes.client_cert,
            "PIP_PROXY": indexes.proxy,
        }
        return self._run([python, "-m", "pip", *args], settings)

    def vllm(self, environment: Path, *args: str) -> str:
        """A `vllm` command that installs packages. The environment has no pip, so it must find uv."""
        settings = {
            "PATH": os.pathsep.join([str(Path(find_uv_bin()).parent), *os.get_exec_path()]),
            "UV_NO_CONFIG": "1",
            "SSL_CERT_FILE": self.indexes.cert,
            "HTTPS_PROXY": self.indexes.proxy,
        }
        return self._run([environment / "bin/python", "-m", "vllm.entrypoints.cli.main", *args], settings)

    def _run(self, argv: Sequence[str | Path], settings: Mapping[str, str | None]) -> str:
        """Returns the program's stdout, and reports each line of its stderr as it comes."""
        env = {
            key: value
            for key, value in os.environ.items()
            if key.startswith(_KEPT) or not key.startswith(("UV_", "PIP_", "PYTHONPATH"))
        }
        env |= {"NO_COLOR": "1"} | {key: value for key, value in settings.items() if value}
        said = []
        output = self.scratch / "output.txt"
        with (
            output.open("wb") as stdout,
            subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                env=env,
                cwd=self.scratch,
                errors="replace",
                start_new_session=True,
            ) as process,
        ):
            try:
                for line in process.stderr or ():
                    said.append(mask_text(line.rstrip()))
                    self.progress.detail(said[-1].strip())
                process.wait()
            finally:
                # On Ctrl-C, nothing may still be writing to the folder that is about to be removed.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            first = next(
                (n for n, line in enumerate(said) if line.lower().startswith("error")), -_ERROR_LINES
            )
            text = "\n".join(said[first:][:_ERROR_LINES]).removeprefix("error: ")
            raise ToolError(text or f"it ended with status {process.returncode}")
        return output.read_text(errors="replace")
