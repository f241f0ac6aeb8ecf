import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite(
    "tests.deployment",
    "tests.lending",
    "tests.real.pairs",
    "tests.numa.placement",
    "tests.runtime.reconciler.world",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")

# Each test has its own cache, and so would time the real engine's kernels anew.
os.environ.setdefault("PDCTL_MEASURE", "0")

# A background run inherits an ignored SIGINT, and would pass it on to the commands that it interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
FIRST_RELEASE, LAST_RELEASE = "3638bce", "6459603"


@pytest.fixture
def shared():
    """The folder of third-party machine dumps and reports, which is not part of the project."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("the folder of outside samples (../shared) is absent")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty PDCTL_HOME, and no engine."""
    monkeypatch.setenv("PDCTL_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("PDCTL_PYTHON", raising=False)
    return tmp_path / "home"


@pytest.fixture
def pdctl(home):
    """Runs the real command."""

    def run(*args, **options):
        argv = [sys.executable, "-m", "pdctl", *map(str, args)]
        return subprocess.run(argv, capture_output=True, text=True, **{"timeout": 120, **options})

    return run


@pytest.fixture(scope="session")
def engine_python():
    """The real vLLM environment, which `make test` installs."""
    python = Path(os.environ.get("PDCTL_TEST_PYTHON") or ROOT / ".engine/data/engine/bin/python")
    if not python.exists():
        pytest.fail(f"no engine at {python}: run `make engine`, or set PDCTL_TEST_PYTHON")
    return str(python)


@pytest.fixture
def mounter(tmp_path):
    """Mounts a tmpfs of a given size. Skips where this user may not."""
    points = []

    def mount(size):
        points.append(tmp_path / f"tmpfs-{len(points)}")
        points[-1].mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "test", points[-1]]).returncode:
            pytest.skip("mounting needs root")
        return points[-1]

    mount("4k")
    yield mount
    for point in points:
        subprocess.run(["umount", "--lazy", point], check=True)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """Gives a folder with a commit's package, from the repository's history."""

    def unpack(commit):
        archive = subprocess.run(["git", "archive", commit, "pdctl"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this copy of the project lacks commit {commit}: fetch the whole history")
        folder = tmp_path_factory.mktemp(commit)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        return folder

    return unpack


@pytest.fixture(scope="session")
def released(checkout):
    return checkout(FIRST_RELEASE)
