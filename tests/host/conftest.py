import pytest

from tests.host.sysroot import Sysroot


@pytest.fixture
def root(tmp_path):
    return Sysroot(tmp_path)
