"""The proxy's settings, and its API keys.

Each setting is declared here alone. The flags of `pdctl proxy` and the topology's `proxy:` keys are made
from these declarations, which use no library, so that the proxy's process and `--help` stay light.
"""

import os
from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path
from typing import Any, Literal

from pdctl.errors import BadInputError
from pdctl.proxy.key_file import parse_keys
from pdctl.proxy.limits import Entries
from pdctl.text import decode
from pdctl.units import MIB, format_size

API_KEY_VARIABLE = "PDCTL_API_KEY"
ENGINE_KEY_VARIABLE = "PDCTL_ENGINE_KEY"
MAX_SECRET_FILE = MIB


@dataclass(frozen=True)
class Declaration:
    default: Any
    kind: Literal[
        "address",
        "port",
        "choice",
        "switch",
        "file",
        "count",
        "seconds",
        "size",
        "origins",
        "names",
        "clients",
    ]
    meaning: str
    choices: tuple[str, ...] = ()
    may_be_zero: bool = False
    is_key: bool = True  # of the topology; else it is only a flag
    key_limit: int = 10**6  # of a count
    key_unset: str = ""  # what `up` does without the key, if it has no default


def _setting(*facts: Any, **more: Any) -> Any:
    declaration = Declaration(*facts, **more)
    return field(default=declaration.default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class Settings:
    host: str = _setting(
        "127.0.0.1", "address", "The address to listen on. `0.0.0.0` serves other machines too."
    )
    port: int = _setting(
        8000, "port", "The port to listen on.", key_unset="8000, or the next one that no other deployment has"
    )
    routing: str = _setting(
        "auto",
        "choice",
        "`auto` skips prefill where little is left to compute; `always` splits every request.",
        choices=("auto", "always"),
    )
    min_split_tokens: int | None = _setting(
        None,
        "count",
        "Makes `auto` routing go by length alone: the shortest prompt that it splits.",
        may_be_zero=True,
        key_limit=2**31,
        key_unset="it weighs caches, queues and measured speeds",
    )
    fallback: bool = _setting(
        True, "switch", "While one role has no engine, let the other serve whole requests."
    )
    connector: str = _setting(
        "nixl", "choice", "The engines' KV connector.", choices=("nixl", "tmpfs", "mooncake"), is_key=False
    )
    api_key_file: str | None = _setting(
        None,
        "file",
        "A file with the keys that clients may send, one a line, each with an optional name after a tab. "
        f"Unset: `{API_KEY_VARIABLE}`, or else no key.",
    )
    shared_cache: tuple[str, ...] | None = _setting(
        None, "names", "The names of API keys that share one prefix cache. Each other key has its own."
    )
    tls_cert_file: str | None = _setting(None, "file", "A PEM certificate with its chain, to serve HTTPS.")
    tls_key_file: str | None = _setting(None, "file", "Its private key, unless that is in the same file.")
    allowed_origins: tuple[str, ...] | None = _setting(
        None, "origins", "Origins whose pages may call the proxy (CORS), or `*` for all."
    )
    first_token_timeout: float = _setting(600, "seconds", "The longest wait for an answer's first token.")
    token_gap_timeout: float = _setting(120, "seconds", "The longest wait between two tokens.")
    stream_keep_alive: float = _setting(
        15, "seconds", "The silence after which a stream gets a keep-alive; 0 for none.", may_be_zero=True
    )
    upload_timeout: float = _setting(10, "seconds", "How long a client's request may stall.", is_key=False)
    drain_timeout: float = _setting(
        60, "seconds", "How long requests may run after SIGTERM.", may_be_zero=True, is_key=False
    )
    max_body: int = _setting(32 * MIB, "size", "The largest request.")
    body_budget: int = _setting(256 * MIB, "size", "The bytes of large requests held at once; more get 503.")
    max_active: int = _setting(
        256,
        "count",
        "Requests at once for each decode or unified engine; more wait. "
        "Unset, `up` keeps it within `max-num-seqs`.",
    )
    max_queue: int = _setting(4096, "count", "Requests that may wait; more get 429.", may_be_zero=True)
    disk_cache: str | None = _setting(
        None,
        "file",
        "The folder of the engines' disk cache, so that routing knows what it holds.",
        is_key=False,
    )
    disk_cache_size: int = _setting(0, "size", "The engines' limit for it.", may_be_zero=True, is_key=False)
    clients: Entries | None = _setting(  # noqa: RUF009
        None,
        "clients",
        "By a key's name: its `weight`, `requests_per_minute`, `tokens_per_minute` and `max_active`. "
        "The entry `default` holds for whatever is not given.",
    )
    usage_file: str | None = _setting(
        None, "file", "A SQLite file to record usage in, for `pdctl usage --file`.", is_key=False
    )
    prove: bool = _setting(
        False,
        "switch",
        "Split requests only between engines that have passed a canary together.",
        is_key=False,
    )
    prove_interval: float = _setting(
        300, "seconds", "The longest that an engine goes without a canary.", is_key=False
    )
    prove_dtype: str = _setting(
        "bfloat16",
        "choice",
        "The engines' dtype, which sets how closely a canary's answers must agree.",
        choices=("float32", "bfloat16", "float16"),
        is_key=False,
    )
    prove_step_tokens: int | None = _setting(
        None,
        "count",
        "The tokens in a step of prefill, which an engine's first canary then crosses.",
        is_key=False,
    )
    prove_ranks: int = _setting(
        1,
        "count",
        "Decode's tensor-parallel size; 0 if its connector counts no loads.",
        may_be_zero=True,
        is_key=False,
    )
    lease_seconds: float = _setting(
        30,  # vLLM's default
        "seconds",
        "How long prefill keeps unread KV. A canary that waits longer behind clients is tried again.",
        is_key=False,
    )

    def __post_init__(self) -> None:
        if self.routing not in (choices := DECLARATIONS["routing"].choices):
            raise BadInputError(f"routing cannot be {self.routing!r}", f"Use {' or '.join(choices)}.")
        if not 0 <= self.port <= 65535:
            raise BadInputError(f"there is no port {self.port}", "Use 1 to 65535, or 0 for any free one.")
        if self.tls_key_file and not self.tls_cert_file:
            raise BadInputError("a TLS key needs its certificate", "Give --tls-cert-file too.")
        if self.disk_cache and not self.disk_cache_size:
            raise BadInputError("a disk cache needs its limit", "Give --disk-cache-size too.")
        for name, declared in DECLARATIONS.items():
            value = getattr(self, name)
            is_number = declared.kind in ("count", "seconds", "size") and value is not None
            if is_number and not (0 < value < inf or (value == 0 and declared.may_be_zero)):
                fix = "Use 0 or more." if declared.may_be_zero else "Use a number above 0."
                raise BadInputError(f"{name} cannot be {value}", fix)

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert_file else "http"

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Settings":
        """Nulls take the default."""
        return cls(**{name: document[name] for name in DECLARATIONS if document.get(name) is not None})


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(Settings)}


def read_api_key(api_key_file: str | os.PathLike[str] | None) -> str | None:
    """The key for pdctl's own clients to send: the first."""
    return next(iter(read_keys(api_key_file)), None)


def read_keys(api_key_file: str | os.PathLike[str] | None) -> dict[str, str]:
    """The keys in the file, else in $PDCTL_API_KEY, each with its name or "". No error quotes a key."""
    if api_key_file is None:
        source, text = f"${API_KEY_VARIABLE}", os.environ.get(API_KEY_VARIABLE, "")
        if not text.strip():
            return {}
    else:
        source, text = str(api_key_file), read_secret_file(api_key_file, "the API key file")
    return parse_keys(text, source)


def read_secret_file(file: str | os.PathLike[str], what: str) -> str:
    try:
        with Path(file).expanduser().open("rb") as stream:
            data = stream.read(MAX_SECRET_FILE + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {what} {file}: {error.strerror}", "Name a readable file.") from None
    if len(data) > MAX_SECRET_FILE:
        raise BadInputError(f"{what} {file} is over {format_size(MAX_SECRET_FILE)}", "Check its name.")
    return decode(data)
