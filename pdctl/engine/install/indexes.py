"""Where packages come from: pip's settings, which uv does not read by itself."""

import configparser
import os
import ssl
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pdctl.engine.install.network import status_of
from pdctl.errors import BadInputError
from pdctl.masking import mask_text

PYPI = "https://pypi.org/simple"
REACH_SECONDS = 5


@dataclass(frozen=True)
class Indexes:
    urls: tuple[str, ...] = ()  # the main index first
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    offline: bool = False  # nothing else may be tried
    unreachable: tuple[str, ...] = ()  # why each remote source that was dropped was dropped

    @property
    def folders(self) -> list[Path]:
        return [path for path in map(_local_path, self.find_links) if path]

    def problem_with(self, url: str, *, must_exist: bool = False) -> str | None:
        """Why `url` is of no use, found out within seconds."""
        if path := _local_path(url):
            return None if path.exists() else f"{path} does not exist"
        try:
            status = status_of(url, REACH_SECONDS, self.proxy, self._verify(url))
        except (OSError, ValueError) as error:
            return mask_text(f"{url} can't be reached: {error}")
        if status >= (400 if must_exist else 500):
            return mask_text(f"{url} answers HTTP {status}")
        return None

    def reachable(self) -> "Indexes":
        """Without the sources that pip would warn about and pass over, and that uv would fail on."""
        # Some mirrors have no front page, so each is asked for a package that every install needs.
        pages = {url: url if _local_path(url) else f"{url.rstrip('/')}/numpy/" for url in self.urls}
        pages |= {link: link for link in self.find_links}
        with ThreadPoolExecutor(max_workers=16) as pool:
            problems = dict(zip(pages, pool.map(self.problem_with, pages.values()), strict=True))
        return replace(
            self,
            urls=tuple(url for url in self.urls if not problems[url]),
            find_links=tuple(link for link in self.find_links if not problems[link]),
            unreachable=tuple(text for url, text in problems.items() if text and not _local_path(url)),
        )

    def _verify(self, url: str) -> ssl.SSLContext | bool:
        parts = urlsplit(url)
        if parts.hostname in self.trusted_hosts or parts.netloc.rpartition("@")[2] in self.trusted_hosts:
            return False
        if not (self.cert or self.client_cert):
            return True
        context = ssl.create_default_context(cafile=self.cert)
        if self.client_cert:
            context.load_cert_chain(self.client_cert)
        return context


def wheelhouse_indexes(folder: Path) -> Indexes:
    return Indexes(find_links=(folder.absolute().as_uri(),), offline=True)


def configured_indexes(env: Mapping[str, str]) -> Indexes:
    settings = _pip_settings(env)
    main = settings.get("index-url") or env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or PYPI
    urls = [main, *(settings.get("extra-index-url") or env.get("UV_EXTRA_INDEX_URL", "")).split()]
    links = (settings.get("find-links", "") + " " + env.get("UV_FIND_LINKS", "").replace(",", " ")).split()
    no_index = settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on")
    return Indexes(
        urls=() if no_index else tuple(dict.fromkeys(map(_as_url, urls))),
        find_links=tuple(dict.fromkeys(map(_as_url, links))),
        trusted_hosts=tuple(settings.get("trusted-host", "").split()),
        cert=_existing(settings.get("cert")),
        client_cert=_existing(settings.get("client-cert")),
        proxy=settings.get("proxy"),
        offline=no_index,
    )


def _pip_settings(env: Mapping[str, str]) -> dict[str, str]:
    """As in pip: a later file overrides an earlier, [install] overrides [global], and PIP_* overrides all."""
    parser = configparser.RawConfigParser()
    for file in _pip_files(env):
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            # The parser's own text quotes the line, which may hold a password.
            raise BadInputError(
                f"pip's settings in {file} can't be read ({type(error).__name__})",
                "Correct the file: `pip config list` shows what is wrong.",
            ) from None
    pairs = [pair for name in ("global", "install") if name in parser for pair in parser.items(name)]
    pairs += [(key.removeprefix("PIP_"), value) for key, value in env.items() if key.startswith("PIP_")]
    return {key.lower().replace("_", "-").lstrip("-"): value for key, value in pairs if value}


def _pip_files(env: Mapping[str, str]) -> list[Path]:
    named = env.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    home = Path(env.get("HOME") or Path.home())
    system = [
        Path(folder, "pip/pip.conf") for folder in (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    ]
    user = [home / ".pip/pip.conf", Path(env.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")]
    if named and Path(named).exists():
        user = []
    return [
        *system,
        Path("/etc/pip.conf"),
        *user,
        Path(sys.prefix, "pip.conf"),
        *([Path(named)] if named else []),
    ]


def _existing(path: str | None) -> str | None:
    return path if path and Path(path).is_file() else None


def _as_url(location: str) -> str:
    return location if "://" in location else Path(location).expanduser().absolute().as_uri()


def _local_path(url: str) -> Path | None:
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None
