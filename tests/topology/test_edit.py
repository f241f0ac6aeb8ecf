import codecs

import pytest

from pdctl.plan.advice import OVERSUBSCRIBE, set_flag, use_unified
from pdctl.topology.edit import edited
from pdctl.topology.load import load_topology

SHORTER = set_flag("max-model-len", 2048).change


def auto_transports(topology):
    return topology.model_copy(update={"transfer": topology.transfer.model_copy(update={"ucx_tls": "auto"})})


def edit(tmp_path, content, change):
    def load(content):
        return load_topology(str(tmp_path / "t.yaml"), content=content)

    (tmp_path / "t.yaml").touch()
    return edited(content, change(load(content)), load)


def test_a_value_that_others_share_or_a_change_of_roles_is_not_edited(tmp_path):
    shared = b"model: a/b\nengine: {args: {max-model-len: &n 9, seed: *n}}"
    assert edit(tmp_path, shared, SHORTER) is None
    split = b"model: a/b\ntransfer: {connector: nixl}"
    assert edit(tmp_path, split, lambda given: use_unified(given).change(given)) is None


@pytest.mark.parametrize(
    ("old", "change", "new"),
    [
        ("# end", OVERSUBSCRIBE.change, "# end\noversubscribe: true"),
        ("oversubscribe:  # later\n", OVERSUBSCRIBE.change, "oversubscribe: true  # later\n"),
        (
            "engine:\n args:\n  max_model_len: 9  # a\n",
            SHORTER,
            "engine:\n args:\n  max_model_len: 2048  # a\n",
        ),
        ("engine:  # a\n", SHORTER, "engine:  # a\n  args:\n    max-model-len: 2048\n"),
        (
            "engine:\n    # a\n    python: p\n",
            SHORTER,
            "engine:\n    args:\n      max-model-len: 2048\n    # a\n    python: p\n",
        ),
        ("engine: {python: p}\n", SHORTER, "engine: {args: {max-model-len: 2048}, python: p}\n"),
        (
            "decode: {args: {max-model-len: 9, seed: 1}}\n",
            SHORTER,
            "decode: {args: {seed: 1}}\nengine:\n  args:\n    max-model-len: 2048\n",
        ),
        ("transfer:\n  ucx_tls:\n  - rc\n  - tcp\n# a\n", auto_transports, "transfer:\n# a\n"),
        ("engine:\n  env:\n    UCX_TLS: rc  # a\n", auto_transports, "engine:\n  env:\n    # a\n"),
    ],
)
def test_only_the_value_changes(tmp_path, old, change, new):
    assert edit(tmp_path, f"model: a/b\n{old}".encode(), change).decode() == f"model: a/b\n{new}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "cp1252"),
    ],
)
def test_the_encoding_and_the_line_ends_stay(tmp_path, mark, encoding, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    old = saved("engine:  # café…\nmodel: a/b")
    assert edit(tmp_path, old, SHORTER) == saved(
        "engine:  # café…\n  args:\n    max-model-len: 2048\nmodel: a/b"
    )
