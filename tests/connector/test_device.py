"""Staging's copies, with torch alone. For a GPU, PDCTL_TEST_PYTHON names a Python with its torch."""

import subprocess
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_blocks_cross_a_staging_file_unchanged(engine_python, kind):
    # Drivers pin a tmpfs's pages, but not a disk's.
    with tempfile.TemporaryDirectory(prefix="pdctl-staging-", dir="/dev/shm") as folder:
        argv = [engine_python, "-m", "tests.connector.device_checks", kind, folder]
        run = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if run.stdout.strip() == "absent":
        pytest.skip("this Python's torch finds no GPU")
    assert run.stdout.strip() == "passed", run.stderr
