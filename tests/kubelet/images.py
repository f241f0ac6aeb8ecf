"""Container images made from this machine's files: pdctl's, the stand-in engine's, and the pause image."""

import compileall
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from pdctl.engine.versions import SERVER_MODULE
from tests.numa.guest import ROOT

PDCTL, ENGINE, PAUSE = "localhost/pdctl:1", "localhost/engine:1", "localhost/pause:1"
_UNUSED = (
    *("test", "tests", "site-packages", "dist-packages", "config-*", "idlelib", "tkinter", "ensurepip"),
    *("lib2to3", "turtledemo", "pydoc_data", "_tkinter*", "_test*", "_codecs_*", "*.opt-?.pyc"),
)
_LIST_PACKAGES = """
import contextlib, runpy, sys, sysconfig
import pdctl.export.stage, pdctl.proxy.__main__
sys.argv = ["pdctl", "proxy", "--routing=always"]  # read, and refused for lack of engines
with contextlib.suppress(SystemExit):
    runpy.run_module("pdctl", run_name="__main__")
site = sysconfig.get_path("purelib") + "/"
files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
print(*{site + file.removeprefix(site).split("/")[0] for file in files if file.startswith(site)}, sep="\\n")
"""
# Like the real one, it reaps the pod's orphans, and ends on SIGTERM.
_PAUSE = 'trap "exit 0" TERM; while :; do /busybox sleep 3600 & wait $!; done'


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*_UNUSED), dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)


def copy_libraries(programs, tree):
    """The shared libraries that they load."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in map(Path, set(re.findall(r"\s(/\S+) \(0x", listing))):
        copy(
            path, tree / ("lib64" if path.name.startswith("ld-linux") else "lib/x86_64-linux-gnu") / path.name
        )


def add_python(tree):
    """Where the official Python image has it."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    copy(python, tree / "usr/local/bin/python3")
    copy(library, tree / "usr/local/lib" / library.name)
    copy_libraries([python, *(tree / "usr/local/lib" / library.name).glob("lib-dynload/*.so")], tree)


def make_archive(folder, target):
    """The three images, as `docker save` would write them."""
    add_python(folder / "python")
    copy(shutil.which("busybox"), folder / "pause/busybox")
    _add_pdctl(folder / "pdctl")
    _add_engine(folder / "engine")
    env = ["PATH=/usr/local/bin", "PYTHONPATH=/opt/site", "PYTHONUNBUFFERED=1"]
    images = {
        PAUSE: (["pause"], {"Entrypoint": ["/busybox", "sh", "-c", _PAUSE], "User": "65535:65535"}),
        PDCTL: (["python", "pdctl"], {"Env": env, "User": "2000:2000"}),
        # As in vLLM's image, the user is root unless the pod says otherwise.
        ENGINE: (["python", "engine"], {"Env": [*env, "STANDIN_FAULTS=/tmp"]}),
    }
    files = {f"{name}.tar": _layer(folder / name) for name in ("pause", "python", "pdctl", "engine")}
    manifest = []
    for number, (tag, (names, config)) in enumerate(images.items()):
        layers = [f"{name}.tar" for name in names]
        digests = [f"sha256:{hashlib.sha256(files[layer]).hexdigest()}" for layer in layers]
        rootfs = {"type": "layers", "diff_ids": digests}
        document = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
        files[f"{number}.json"] = json.dumps(document).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": layers})
    with tarfile.open(target, "w") as archive:
        for name, data in {**files, "manifest.json": json.dumps(manifest).encode()}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def _add_pdctl(tree):
    site = tree / "opt/site"
    listing = subprocess.run(
        [sys.executable, "-c", _LIST_PACKAGES], cwd=ROOT, capture_output=True, check=True
    )
    for package in (ROOT / "pdctl", *map(Path, listing.stdout.decode().splitlines())):
        copy(package, site / package.name)
    compileall.compile_dir(site, quiet=1)
    copy_libraries(list(site.rglob("*.so")), tree)
    command = tree / "usr/local/bin/pdctl"
    command.parent.mkdir(parents=True)
    command.write_text(
        "#!/usr/local/bin/python3\nimport runpy\nrunpy.run_module('pdctl', run_name='__main__')\n"
    )
    command.chmod(0o755)


def _add_engine(tree):
    site = tree / "opt/site"
    for path in ("tests/__init__.py", "tests/standin", "pdctl/__init__.py", "pdctl/connector"):
        copy(ROOT / path, site / path)
    server = site / f"{SERVER_MODULE.replace('.', '/')}.py"
    server.parent.mkdir(parents=True)
    server.write_text("from tests.standin.server import main\nmain()\n")
    compileall.compile_dir(site, quiet=1)
    for name in ("libnuma.so.1", "libgomp.so.1"):
        copy(f"/usr/lib/x86_64-linux-gnu/{name}", tree / "lib/x86_64-linux-gnu" / name)


def _layer(tree):
    def owned_by_root(entry):
        entry.uid = entry.gid = 0
        entry.mode |= 0o555 if entry.isdir() else 0o444
        return entry

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(tree.iterdir()):
            archive.add(path, path.name, filter=owned_by_root)
    return data.getvalue()
