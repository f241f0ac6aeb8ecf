"""Match what a user wrote to a valid key or choice, or find the nearest one."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel

from pdctl.masking import mask_text

# What other tools call the same thing.
_SYNONYMS = {
    "tp": "tensor_parallel",
    "dp": "data_parallel",
    "gpu": "cuda",
    "gpus": "devices",
    "cores": "cpus",
    "count": "replicas",
    "instances": "replicas",
    "environment": "env",
    "flags": "args",
    "vllm": "engine",
    "router": "proxy",
    "nvidia": "cuda",
    "amd": "rocm",
    "intel": "xpu",
    "npu": "ascend",
    "shm": "tmpfs",
    "size": "disk",
    **dict.fromkeys(("isl", "input", "inputlen", "inputlength", "inputtokens"), "prompt_tokens"),
    **dict.fromkeys(("osl", "output", "outputlen", "outputlength", "outputtokens"), "answer_tokens"),
    "completiontokens": "answer_tokens",
}
_VLLM_FLAG_STARTS = ("maxmodel", "maxnum", "enable", "enforce", "dtype", "trust", "gpumemory", "quantiz")


def fold(word: str) -> str:
    """The same for `kv_cache`, `KV-Cache` and `kvCache`."""
    return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", word)).lower()


def same(word: str, valid: Collection[str]) -> str | None:
    return next((name for name in valid if fold(name) == fold(word)), None)


def nearest(word: str, valid: Collection[str], cutoff: float = 0.6) -> str | None:
    word = fold(word[:80])
    if _SYNONYMS.get(word) in valid:
        return _SYNONYMS[word]
    folded = {fold(name): name for name in valid}
    close = get_close_matches(word, folded, 1, cutoff) or [name for name in folded if word.startswith(name)]
    return folded[close[0]] if close else None


def suggest(word: str, valid: Collection[str]) -> str:
    guess = nearest(word, valid)
    return (f"Did you mean `{guess}`? " if guess else "") + f"Valid here: {', '.join(valid)}."


def suggest_key(key: str, valid: Collection[str], root: type[BaseModel]) -> str:
    """Also knows keys that belong in another section, as wrong indentation leaves them."""
    if re.search("[:=]", key):
        return "Write `key: value`, with a space after the colon."
    if nearest(key, valid, 0.8):
        return suggest(key, valid)
    paths = (path for path in _key_paths(root) if fold(key) in (fold(path[-1]), fold(".".join(path))))
    homes = [f"`{'.'.join(path)}`" for path in paths]
    if homes and "." not in homes[0]:
        return f"{homes[0]} holds for the whole deployment: write it at the top level, with no indentation."
    if homes:
        return f"Did you mean {' or '.join(homes[:3])}? Each dot is one level of indentation."
    if fold(key).startswith(_VLLM_FLAG_STARTS):
        return f"If it is a vLLM flag, put it under `engine.args`. Valid here: {', '.join(valid)}."
    return suggest(key, valid)


def shown(text: object) -> str:
    """A user's value, fit for a message."""
    text = mask_text(str(text)[:200])
    return repr(text if len(text) <= 60 else text[:57] + "...")


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section in `RoleSpec` or `RoleSpec | None`."""
    for option in (annotation, *(get_args(annotation) if type(None) in get_args(annotation) else ())):
        if isinstance(option, type) and not get_args(option) and issubclass(option, BaseModel):
            return option
    return None


def _key_paths(section: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        if inner := section_in(field.annotation):
            yield from ((name, *path) for path in _key_paths(inner))
