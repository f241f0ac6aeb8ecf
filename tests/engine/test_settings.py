import json

import pytest

from pdctl.engine.capabilities import shipped
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError

SHAPING = [name for name, row in SETTINGS.items() if row.shapes]
VALUES = {"dtype": ("half", "float32"), "load-format": ("dummy", "auto")}


def read(flags=None, env=None, role=None):
    return EngineSettings.read({"engine": (flags or {}, env or {}), "decode": (role or {}, {})})


def spellings(name, which):
    """Every way to give this setting the first or the second of two values."""
    flag = shipped().flags.get(name)
    if name.isupper():
        return [read(env={name: "12"[which]})]
    starts = [name[:end] for end in range(2, len(name)) if shipped().matches(name[:end]) == (name,)]
    names = [name, *(flag.aliases if flag else ()), *(each for each in starts if each not in SETTINGS)]
    if name == "hf-overrides" or (flag and flag.kind == "json" and not flag.nargs):
        value = {"method": ["eagle", "mtp"][which]}
        whole = [read({each: form}) for each in names for form in (value, json.dumps(value))]
        return whole + [read({f"{each}.method": value["method"]}) for each in names]
    if flag and flag.kind == "switch":
        return [read({each: not which}) for each in names]
    value = VALUES.get(name, (32, 64))[which]
    return [read({each: form}) for each in names for form in (value, str(value))]


@pytest.mark.parametrize("name", SHAPING)
def test_each_setting_that_shapes_kv_changes_the_identity_in_every_spelling(name):
    first, second = ({json.dumps(each.kv_identity()) for each in spellings(name, which)} for which in (0, 1))
    assert len(first) == len(second) == 1
    assert first != second and first != {"{}"}


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ({"dtype": "half"}, {"dtype": "float16"}, True),
        ({"kv-cache-dtype": "auto", "decode-context-parallel-size": 1, "max-num-seqs": 4}, {}, True),
        ({"hf-overrides": {"a": {"b": 5}}}, {"hf-overrides.a.b": "5"}, True),
        ({"hf-overrides": {"a": [1]}}, {"hf-overrides": {"a": 1}}, False),
        ({"revision": "1.10"}, {"revision": "1.1"}, False),
        ({"video-pruning-rate": 0.3}, {"video-pruning-rate": 0.5}, False),
        ({"spec-method": "mtp", "spec-tokens": 1}, {"speculative-config": {"method": "mtp"}}, True),
        ({"speculative-config": {"method": "ngram"}, "load-format": "safetensors"}, {}, True),
    ],
)
def test_the_identity_goes_by_meaning(one, other, are_equal):
    assert (read(one).kv_identity() == read(other).kv_identity()) == are_equal


def test_a_role_overrides_the_engine_in_any_spelling_and_each_value_knows_its_place():
    settings = read({"max-model-len": "4K", "seed": 1}, {"A": "b"}, role={"max-model-l": "2k"})
    assert settings.argv() == ("--max-model-len", "2k", "--seed", "1")
    assert settings.get("max-model-len") == 2000
    assert settings.sources == {"max-model-len": "decode.args", "seed": "engine.args", "A": "engine.env"}


def test_a_switch_may_be_named_by_its_opposite():
    assert read({"disable-prefix-caching": True}).argv() == ("--no-enable-prefix-caching",)


def test_a_value_that_cannot_be_read_is_refused_with_an_example():
    with pytest.raises(BadInputError, match="positive number") as error:
        read({"max-num-seqs": "many"}).get("max-num-seqs")
    assert "4k" in error.value.fix


def test_every_row_is_a_flag_of_the_newest_release_or_says_what_replaces_it():
    unknown = {name for name, row in SETTINGS.items() if not (name.isupper() or row.retired_fix)}
    assert unknown - shipped().flags.keys() == {"device"}  # read as `platform`, and never passed on
