import re

import pytest

from pdctl.engine import versions
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.versions import Feature, check_version, supports, torch_for
from pdctl.errors import BadInputError


@pytest.mark.parametrize(
    ("version", "feature", "expected"),
    [
        ("0.12.0", Feature.EXAMPLE_CONNECTOR, False),
        ("0.13.0", Feature.EXAMPLE_CONNECTOR, True),
        ("0.9.2", Feature.EXAMPLE_CONNECTOR, False),
        ("0.32.0rc1.dev5+cpu", Feature.TRITON_CPU, True),
        ("0.30.0", Feature.LEGACY_KV_KEYS, True),
        ("0.32.0", Feature.LEGACY_KV_KEYS, False),
        ("0.1.dev1+gabcdef", Feature.TRITON_CPU, True),
        ("unknown", Feature.P2P_NCCL_CONNECTOR, False),
    ],
)
def test_supports(version, feature, expected):
    assert supports(version, feature) is expected


def test_too_old_a_release_is_refused_with_the_one_needed():
    with pytest.raises(BadInputError, match=re.escape(versions.OLDEST)):
        check_version("0.22.1")


def test_only_releases_outside_the_table_get_a_warning():
    assert [check_version(version) for version in (versions.OLDEST, versions.TESTED, "0.36.9")] == [None] * 3
    assert "newer" in check_version("0.37.0")
    assert "names no release" in check_version("dev")


@pytest.mark.parametrize(
    ("version", "build", "torch"),
    [
        ("0.32.0", "xpu", "2.14.0"),
        ("0.13.0+cpu", "cpu", "2.9.1"),
        ("0.18.0", "ascend", "2.9.0"),
        ("0.14.1", "cpu", None),
        ("0.9.0", "cuda", None),
        ("0.40.0", "cuda", None),
    ],
)
def test_torch_for(version, build, torch):
    assert torch_for(version, build) == torch


@pytest.mark.engine
def test_the_table_agrees_with_the_real_engine(engine_python):
    engine = inspect_engine(engine_python)
    assert engine.packages["torch"] == f"{torch_for(engine.version, 'cpu')}+cpu"
    assert engine.packages["nixl"] == versions.nixl_for(engine.version)
