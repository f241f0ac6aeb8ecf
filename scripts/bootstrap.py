"""Make .venv from a hashed requirements file, with nothing but Python: bootstrap.py FILE [WHEELHOUSE]."""

import hashlib
import html
import os
import re
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

VENV = Path(".venv")
PYTHON = VENV / "bin/python"
MINIMUM = (3, 10)


def pip_wheel(requirements: str, wheelhouse: str) -> Path:
    """For a Python without ensurepip, as Debian's and Ubuntu's are. pip can run from its wheel."""
    version = re.findall(r"^pip==(\S+)", requirements, re.MULTILINE)[0]
    name = f"pip-{version}-py3-none-any.whl"
    if wheelhouse:
        data = Path(wheelhouse, name).read_bytes()
    else:
        page = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/pip/"
        with urlopen(page, timeout=20) as reply:
            link = re.findall(rf'href="([^"]*{re.escape(name)})[#"]', reply.read().decode())[0]
        with urlopen(urljoin(page, html.unescape(link)), timeout=60) as reply:
            data = reply.read()
    if hashlib.sha256(data).hexdigest() not in requirements:
        sys.exit(f"error: {name} does not have its pinned hash")
    (VENV / name).write_bytes(data)
    return VENV / name


def main(file: str, wheelhouse: str = "") -> None:
    if sys.version_info < MINIMUM:
        sys.exit("error: pdctl needs Python 3.10 or later\nfix: make PYTHON=python3.12 ...")
    pip = [str(PYTHON), "-m", "pip"]
    if not PYTHON.exists() or subprocess.run([*pip, "--version"], capture_output=True).returncode:
        has_pip = find_spec("ensurepip") is not None
        venv.create(VENV, symlinks=True, with_pip=has_pip)
        if not has_pip:
            pip = [str(PYTHON), str(pip_wheel(Path(file).read_text(), wheelhouse) / "pip")]
    source = ["--no-index", "--find-links", wheelhouse] if wheelhouse else []
    print(f"Installing {file} into {VENV}", flush=True)
    for packages in (["--require-hashes", "-r", file], ["--no-deps", "--no-build-isolation", "-e", "."]):
        if subprocess.run([*pip, "install", "--quiet", *source, *packages]).returncode:
            sys.exit("error: pip failed\nfix: without internet, pass WHEELHOUSE=DIR (docs/install.md)")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"error: can't get pip: {error}\nfix: pass WHEELHOUSE=DIR, or install python3-venv")
