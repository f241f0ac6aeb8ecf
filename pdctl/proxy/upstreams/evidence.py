"""Fingerprints for a proxy that runs alone, from what its engines report of themselves.

Engines are apart if they give different values for one fact. What an engine leaves unsaid parts it from
nobody. Cache sizes, block sizes and the way to a model's folder differ between hosts, so they are no facts.
Some facts bear only on pairing and resuming. Unified engines that differ in no other share new requests.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import orjson

from pdctl.engine.metrics import parse_metrics
from pdctl.engine.stamps import CONTENT_MARK
from pdctl.proxy.upstreams.listing import FINGERPRINT_FIELD, READ_SECONDS
from pdctl.proxy.wire.client import fetch

if TYPE_CHECKING:
    from pdctl.proxy.upstreams.table import Upstream

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/(\w+)$")  # in Hugging Face's cache
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
# One type has several spellings, and `auto` is the model's own.
_KV_DTYPES = {"bfloat16": "auto", "float16": "auto", "fp8_e4m3": "fp8"}


@dataclass(frozen=True)
class Evidence:
    """A field is empty if the engine has not said."""

    weights: str = ""  # the last part of their path or their repository's name
    folder: str = ""  # the rest of a path
    repository: str = ""
    commit: str = ""
    content: str = ""  # a stamp that copies of one folder share
    alias: str = ""  # the fingerprint in a served name, which may stand for an override of the model's config
    adapters: tuple[tuple[str, str], ...] = ()  # each name, with the last part of its path
    # These may differ between engines of one model.
    context: str = ""
    fingerprint: str = ""  # that an inner proxy gives
    # These bear only on KV, so unified engines are not asked.
    vllm: str = ""
    kv_dtype: str = ""

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items() if value)

    def of_model(self) -> "Evidence":
        return replace(self, context="", fingerprint="", vllm="", kv_dtype="")

    def contradicts(self, other: "Evidence") -> bool:
        """Whatever a canary finds. It may miss a light fine-tune, or a change of rope."""
        if self.folder == other.folder != "" and self.weights != other.weights:
            return True  # such as /models/v1 and /models/v2
        if any(dict(other.adapters).get(name, path) != path for name, path in self.adapters):
            return True
        return any(
            "" != getattr(self, name) != getattr(other, name) != ""
            for name in {each.name for each in fields(self)} - {"weights", "folder", "adapters"}
        )


async def read_kv_settings(url: str, headers: bytes) -> Evidence:
    """Only a restart changes them."""
    version = await fetch(url, b"GET /version", headers, READ_SECONDS)
    metrics = await fetch(url, b"GET /metrics", b"", READ_SECONDS)
    release, dtype = "", parse_metrics((metrics or b"").decode(errors="replace")).kv_dtype
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        release = orjson.loads(version or b"")["version"].partition("+")[0]  # the rest names the platform
    return Evidence(vllm=release, kv_dtype=_KV_DTYPES.get(dtype, dtype))


def evidence_of(engine: "Upstream") -> Evidence:
    card = engine.listing.cards.get(engine.listing.base_model, {})
    root, context, given = (
        str(card.get(name) or "") for name in ("root", "max_model_len", FINGERPRINT_FIELD)
    )
    given, _, content = given.partition(CONTENT_MARK)
    given, _, commit = given.partition("@")
    root = root.rstrip("/")
    if snapshot := _SNAPSHOT.search(root):
        root, commit = snapshot[1].replace("--", "/"), snapshot[2]
    folder, _, weights = root.lower().rpartition("/")
    repository = root.lower() if _REPOSITORY.fullmatch(root) else ""
    return replace(
        engine.kv_settings,
        weights=weights,
        folder=f"{folder}/" if root and not repository else "",
        repository=repository,
        commit=commit,
        content=content,
        context=context,
        alias=given if engine.listing.has_alias else "",
        fingerprint="" if engine.listing.has_alias else given,
        adapters=tuple(
            (name, PurePosixPath(str(each["root"])).name)
            for name, each in engine.listing.cards.items()
            if each.get("parent") and each.get("root")
        ),
    )


class Fingerprints:
    """Two hosts may keep one model under two names. Those count as two models until a canary has passed."""

    def __init__(self) -> None:
        self._same_weights: dict[str, set[str]] = {}

    def assign(self, engines: Collection["Upstream"]) -> None:
        evidence = {engine: evidence_of(engine) for engine in engines}
        fingerprints = _label(evidence.values(), self._differ)
        candidates = _label(evidence.values(), Evidence.contradicts)
        checkpoints = _label([each.of_model() for each in evidence.values()], self._differ)
        for engine, own in evidence.items():
            engine.fingerprint, engine.canary_group = fingerprints[own], candidates[own]
            engine.checkpoint = checkpoints[own.of_model()]

    def note_canary(self, prefill: "Upstream", decode: "Upstream") -> None:
        """One that passed."""
        names = {evidence_of(prefill).weights, evidence_of(decode).weights} - {""}
        names = names.union(*(self._same_weights.get(name, ()) for name in names))
        self._same_weights |= dict.fromkeys(names, names)

    def _differ(self, one: Evidence, other: Evidence) -> bool:
        same = self._same_weights.get(one.weights, {one.weights})
        return one.contradicts(other) or bool(one.weights and other.weights and other.weights not in same)


def _label(
    evidence: Collection[Evidence], differ: Callable[[Evidence, Evidence], bool]
) -> dict[Evidence, str]:
    """Sorts it into sets in which no two differ. Each is labelled by the member that says the most."""
    sets: list[list[Evidence]] = []
    for new in sorted(dict.fromkeys(evidence), key=lambda each: -sum(map(bool, vars(each).values()))):
        fitting = [members for members in sets if not any(differ(new, each) for each in members)]
        if len(fitting) == 1 or (fitting and new.weights):
            fitting[0].append(new)
        else:  # also one that names no weights, and so may be any of several models
            sets.append([new])
    labels: dict[Evidence, str] = {}
    for members in sets:
        label = str(replace(members[0], adapters=()))  # so that loading an adapter changes no label
        if label in labels.values():
            label += f" adapters={sorted({pair for each in members for pair in each.adapters})}"
        labels |= dict.fromkeys(members, label)
    return labels
