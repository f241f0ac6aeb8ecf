"""Which engines have seen the start of a prompt, and so probably hold its KV in their prefix cache."""

from bisect import bisect_right

from pdctl.proxy.upstreams.table import Upstream

# Prefix lengths in bytes. Growing steps keep a long prompt cheap, and overlook little of a match.
_MARKS = (256, 1024, *(size << shift for shift in range(9) for size in (2048, 3072)))
GENERATION_SIZE = 16_384
MAX_HOLDERS = 8

Prefixes = list[int]  # a hash for each mark that the prompt reaches


def hash_prefixes(prompt: bytes, scope: str) -> Prefixes:
    """`scope` separates prompts that share no cache, such as those with different salts."""
    prefixes = []
    digest, start = hash(scope), 0
    for mark in _MARKS[: bisect_right(_MARKS, len(prompt))]:
        digest = hash((digest, prompt[start:mark]))
        prefixes.append(digest)
        start = mark
    return prefixes


class PrefixIndex:
    """Two generations of bounded size: what goes unused for a whole generation is forgotten."""

    def __init__(self) -> None:
        self._young: dict[int, tuple[Upstream, ...]] = {}
        self._old: dict[int, tuple[Upstream, ...]] = {}

    def match(self, prefixes: Prefixes) -> dict[Upstream, int]:
        """The longest prefix that each engine has seen, in bytes."""
        lengths = {}
        for length, digest in zip(_MARKS, prefixes, strict=False):
            holders = self._young.get(digest) or self._old.get(digest)
            if not holders:
                break
            for engine in holders:
                lengths[engine] = length
        return lengths

    def record(self, prefixes: Prefixes, engine: Upstream) -> None:
        young, alone = self._young, (engine,)
        is_known = True  # past a new prefix, every longer one is new too
        for digest in prefixes:
            if is_known and (holders := young.get(digest) or self._old.get(digest)):
                young[digest] = holders if engine in holders else (*holders, engine)[-MAX_HOLDERS:]
            else:
                young[digest], is_known = alone, False
        if len(young) >= GENERATION_SIZE:
            self._old, self._young = young, {}
