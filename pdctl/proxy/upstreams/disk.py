"""What the engines' disk cache probably holds. A wrong guess costs time, and never a wrong answer.

The proxy has no tokens, so it can't name blocks. It leaves hashes of prompts' starts among them, its marks,
which the store evicts and clears as it does blocks. One thread does all that waits for the disk.
"""

import hashlib
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from math import inf
from pathlib import Path
from time import monotonic

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pdctl.connector.salts import owner_of
from pdctl.connector.store import Store, Usage
from pdctl.proxy.callers import Caller
from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.prompt import BYTES_PER_TOKEN, Prompt
from pdctl.proxy.settings import Settings

MARK_TOKENS = 128  # a block on CPUs
MARK_BYTES = MARK_TOKENS * BYTES_PER_TOKEN
MOST_MARKS = 2**18  # in memory, where they take 25 MiB
MOST_PROMPT_MARKS = 2**12
MOST_UNSAVED = 256  # prompts; the oldest are dropped while the disk is slow
POLL_SECONDS = 5
REREAD_SECONDS = 300  # to forget what has been evicted
SILENT_SECONDS = 30  # a disk that has not answered for so long is taken to hold nothing
PAUSE_SECONDS = 60
NOT_HELD = sys.maxsize
_NAMES = "names"  # a folder in the store, with an empty file NAME_DIGEST.OWNER for each pair


class DiskPrefixes:
    def __init__(self, settings: Settings, log: LogWriter) -> None:
        self.callers: list[Caller] = []
        self.is_counting = True  # until a successor reads the same store
        self._settings, self._log = settings, log
        self._marks: set[bytes] = set()
        self._unsaved: deque[tuple[str, list[bytes]]] = deque(maxlen=MOST_UNSAVED)
        self._usage: dict[str, Usage] = {}
        self._hits = self._hit_tokens = 0
        self._folder: str | None = None  # that `_marks` and `_usage` are of
        self._answered_at = self._paused_until = -inf
        self._reread_at = inf
        self._thread: threading.Thread | None = None
        self._wake, self._is_closing = threading.Event(), False

    # On the event loop.

    def follow_settings(self) -> None:
        if self._settings.disk_cache != self._folder:
            self._wake.set()
            if not self._thread:  # a daemon, so that a hung disk can't keep the process alive
                self._thread = threading.Thread(target=self._run, name="disk cache", daemon=True)
                self._thread.start()

    def uncached(self, prompt: Prompt, fingerprint: str) -> int:
        """The tokens that any engine would compute after a load from disk, or NOT_HELD."""
        if not (self._marks and self._paused_until < monotonic() < self._answered_at + SILENT_SECONDS):
            return NOT_HELD
        held = self._count_held(_marks_of(prompt, fingerprint)) * MARK_TOKENS
        return max(prompt.tokens - held, 1) if held else NOT_HELD

    def add(self, prompt: Prompt, fingerprint: str) -> None:
        if self._settings.disk_cache and prompt.tokens >= MARK_TOKENS:
            salt = prompt.salt if type(prompt.salt) is str else None
            if owner := owner_of(salt):
                self._unsaved.append((owner, list(_marks_of(prompt, fingerprint))))
                self._wake.set()

    def pause(self) -> None:
        """An engine has found reading slower than computing, and loads nothing for a time."""
        self._paused_until = monotonic() + PAUSE_SECONDS

    def families(self) -> Iterator[Metric]:
        if self._settings.disk_cache:
            size, limit = sum(each.bytes for each in self._usage.values()), self._settings.disk_cache_size
            yield GaugeMetricFamily("pdctl_disk_cache_bytes", "What the disk cache takes.", size)
            yield GaugeMetricFamily("pdctl_disk_cache_limit_bytes", "The most that it may take.", limit)
            yield CounterMetricFamily("pdctl_disk_cache_hits", "Prompts loaded from it.", self._hits)
            yield CounterMetricFamily(
                "pdctl_disk_cache_hit_tokens", "Tokens loaded from it.", self._hit_tokens
            )

    def close(self, seconds: float) -> None:
        """Waits so long at most for the last marks to be saved."""
        self._is_closing = True
        self._wake.set()
        if self._thread:
            self._thread.join(seconds)

    def _count_held(self, marks: Iterable[bytes]) -> int:
        return sum(1 for _ in takewhile(self._marks.__contains__, marks))

    # On the thread.

    def _run(self) -> None:
        was_working, is_last = True, False
        while not is_last:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            is_last = self._is_closing
            try:
                self._exchange()
                was_working = True
            except OSError as error:
                if was_working:
                    self._log.write(f"warning: routing can't use the disk cache: {error}")
                was_working = False

    def _exchange(self) -> None:
        folder = self._settings.disk_cache
        if not folder:
            self._folder, self._marks = None, set()
            return
        store = Store(Path(folder), self._settings.disk_cache_size)
        usage, is_new = store.usage(), folder != self._folder
        was_cleared = any(
            owner not in usage or 2 * usage[owner].bytes < earlier.bytes
            for owner, earlier in self._usage.items()
        )
        if is_new or was_cleared or monotonic() > self._reread_at:
            self._marks, self._reread_at = set(store.marks(MOST_MARKS)), inf
        if self.is_counting and not is_new:
            self._count_hits(usage)
        self._folder, self._usage, self._answered_at = folder, usage, monotonic()
        for _ in range(len(self._unsaved)):
            owner, marks = self._unsaved.popleft()
            store.note(owner, marks, reused=self._count_held(marks))
            self._marks.update(marks)
            self._answered_at = monotonic()
            self._reread_at = min(self._reread_at, self._answered_at + REREAD_SECONDS)
            self._wake.set()  # for the usage with these marks, which shows when they have been cleared
        self._save_names(store)

    def _save_names(self, store: Store) -> None:
        """An owner follows from a key, and `pdctl cache clear` must find it after that key is revoked."""
        used = {f"{_name_digest(each.shown)}.{each.owner}" for each in self.callers if each.secret}
        if used and store.root.exists():
            (folder := store.root / _NAMES).mkdir(mode=0o700, exist_ok=True)
            for name in used.difference(path.name for path in folder.iterdir()):
                (folder / name).touch(mode=0o600)

    def _count_hits(self, usage: dict[str, Usage]) -> None:
        """The store's counts start again when a key is cleared, and a counter must never fall."""
        for owner, now in usage.items():
            earlier = self._usage.get(owner)
            if not earlier or now.hits < earlier.hits:
                earlier = Usage(0, 0, 0, 0)
            self._hits += now.hits - earlier.hits
            self._hit_tokens += max(now.hit_tokens - earlier.hit_tokens, 0)


def owners_named(store: Store, name: str) -> list[str]:
    """Those whose blocks a key of this name has used."""
    return [path.suffix[1:] for path in (store.root / _NAMES).glob(f"{_name_digest(name)}.*")]


def _name_digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()


def _marks_of(prompt: Prompt, fingerprint: str) -> Iterator[bytes]:
    """Lazily, since most lookups end at the first. `Prompt.keys` differ from one process to the next."""
    hasher = hashlib.blake2b(f"{fingerprint}\0{prompt.model}\0{prompt.salt}\0".encode(), digest_size=16)
    for end in range(MARK_BYTES, len(prompt.data) + 1, MARK_BYTES)[:MOST_PROMPT_MARKS]:
        hasher.update(prompt.data[end - MARK_BYTES : end])
        yield hasher.digest()
