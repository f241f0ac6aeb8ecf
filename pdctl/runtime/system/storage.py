"""The tmpfs and the folders that a deployment needs: make them, and take back only those."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.connector.folder import ensure_private
from pdctl.connector.pool import POOL, free_dead_pools, live_files
from pdctl.connector.token_gap import GAP_FILE, read_token_gap
from pdctl.errors import BadInputError, PdctlError
from pdctl.paths import data_dir
from pdctl.plan.result import Mount, Plan
from pdctl.runtime.store import disk_cache
from pdctl.runtime.store.state_file import Record, folder_of
from pdctl.units import MIB, format_size

_LEASE_FILE = re.compile(r"[0-9a-f]{32}\.lease")
# A socket's path holds 107 bytes, of which the instance's folder and vLLM's own names take about 80.
_LONGEST_TEMP_DIR = 24
_ENVIRONMENT_BYTES = 200 * MIB  # about twice its size, where hard links can't be made


def prepare_scratch(record: Record) -> None:
    temp = tempfile.gettempdir()
    scratch = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TEMP_DIR else "/tmp", f"pdctl-{record.token}")
    record.scratch = str(scratch)
    record.save()
    ensure_scratch(record)


def prepare(plan: Plan, record: Record) -> None:
    """Also for a reload's plan. What earlier plans needed stays until the end, for their engines."""
    ensure_scratch(record)
    disk_cache.prepare(plan)
    for mount in plan.mounts:
        if not (mount.exists or _is_ours(mount.path, record)):
            _mount(mount, record)
    if kv_dir := plan.transfer.kv_dir:
        _make_dirs(Path(kv_dir).parent, record)
        earlier = record.kv_dir, record.made_dirs
        record.kv_dir = record.kv_dir or kv_dir
        record.made_dirs = list(dict.fromkeys([*record.made_dirs, kv_dir]))
        record.save()
        try:
            ensure_private(Path(kv_dir))
        except OSError as error:
            record.kv_dir, record.made_dirs = earlier
            raise PdctlError(
                f"can't use the KV folder: {error}",
                "Set transfer.tmpfs.path to a tmpfs that you may write to.",
            ) from None


def share_token_gap(plan: Plan) -> None:
    """Again and again, since a cleaner may delete the file. Engines that miss it pace by themselves."""
    if (kv_dir := plan.transfer.kv_dir) and read_token_gap(folder := Path(kv_dir)) != plan.token_gap:
        with suppress(OSError):
            ensure_private(folder)
            (folder / GAP_FILE).write_text(f"{plan.token_gap}\n")


def key_file(name: str) -> Path:
    """It holds the engines' API key while the deployment runs."""
    return folder_of(name) / "engine.key"


def environment_dir(record: Record) -> Path:
    """For the run's own copy of pdctl. Temporary files may be cleaned away, so they are the second choice."""
    with suppress(OSError):
        (folder := _lasting_environment(record)).parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder.parent).free >= _ENVIRONMENT_BYTES:
            return folder
    return Path(record.scratch or "", "environment")


def _lasting_environment(record: Record) -> Path:
    return data_dir() / "runs" / record.token


def ensure_scratch(record: Record) -> None:
    """Before each use, since cleaners of temporary files remove what has not changed for days."""
    try:
        ensure_private(Path(record.scratch or ""))
    except OSError as error:
        raise PdctlError(f"can't use a temporary folder: {error}", "Set TMPDIR to one of yours.") from None


def grow(plan: Plan, record: Record) -> None:
    """Enlarge our own mounts for a changed plan."""
    for mount in plan.mounts:
        too_small = _is_ours(mount.path, record) and mount.size_bytes > shutil.disk_usage(mount.path).total
        if too_small and (error := _run("mount", "-o", f"remount,size={_size(mount)}", mount.path)):
            raise PdctlError(f"can't enlarge the tmpfs at {mount.path}: {error}")


def release(record: Record) -> list[str]:
    """Returns what could not be taken back."""
    problems = []
    with suppress(OSError):
        key_file(record.name).unlink()
    if record.scratch:
        shutil.rmtree(record.scratch, ignore_errors=True)
    if record.kv_dir:
        for folder in map(Path, {record.kv_dir, *record.made_dirs}):
            if folder.name == Path(record.kv_dir).name:  # a reload may have moved it to another tmpfs
                with suppress(OSError):
                    _clear_kv_folder(folder)
    for point in list(record.mounts):
        if _is_ours(point, record) and (error := _unmount(point)):
            problems.append(f"{point} is still mounted: {error}")
        else:
            record.mounts.remove(point)
    for folder in map(Path, reversed(record.made_dirs)):
        with suppress(OSError):
            folder.rmdir()
    shutil.rmtree(_lasting_environment(record), ignore_errors=True)
    record.scratch = record.kv_dir = None
    if not record.mounts:
        record.made_dirs = []
    return problems


def _clear_kv_folder(folder: Path) -> None:
    """A deployment of the same name under another PDCTL_HOME shares the folder, and keeps its live files."""
    free_dead_pools(folder, patience=0)
    if not live_files(folder, POOL):
        for path in folder.iterdir():
            # A kill may have left a lease half written.
            if path.name == GAP_FILE or _LEASE_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
    folder.rmdir()


def _mount(mount: Mount, record: Record) -> None:
    path = Path(mount.path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BadInputError(
            f"{path} is not a tmpfs, and a mount there would hide its files",
            "Set transfer.tmpfs.path to an empty folder, or leave it out to use /dev/shm.",
        )
    # No NUMA policy: it would override each worker's own binding.
    options = f"size={_size(mount)},mode=0700,uid={os.geteuid()},gid={os.getegid()},nosuid,nodev,noexec"
    try:
        _make_dirs(path, record)
        record.mounts.append(mount.path)
        record.save()
        command = ("mount", "-t", "tmpfs", _source(record), mount.path, "-o")
        # Kernels built without transparent huge pages refuse the first form.
        error = _run(*command, f"{options},huge=within_size") and _run(*command, options)
    except (OSError, PdctlError) as failure:
        error = str(failure)
    if error:
        quoted = shlex.quote(mount.path)
        raise PdctlError(
            f"can't mount a tmpfs of {format_size(mount.size_bytes)} at {path}: {error}",
            "Mount it as root, or leave transfer.tmpfs.path out to use /dev/shm:\n"
            f"  sudo mkdir -p {quoted} && sudo mount -t tmpfs -o {options} tmpfs {quoted}",
        )


def _unmount(point: str) -> str:
    if any(Path(point).iterdir()):
        return "it holds files that this deployment did not make"
    return _run("umount", point)


def _make_dirs(path: Path, record: Record) -> None:
    missing = [folder for folder in (*reversed(path.parents), path) if not folder.exists()]
    record.made_dirs += map(str, missing)
    record.save()
    for folder in missing:
        folder.mkdir(mode=0o700)


def _size(mount: Mount) -> str:
    return f"{-(-mount.size_bytes // MIB)}m"


def _source(record: Record) -> str:
    """The name in the mount table, by which we know our own mount from a later one at the same place."""
    return f"pdctl-{record.token}"


def _is_ours(point: str, record: Record) -> bool:
    there = [
        part.device for part in psutil.disk_partitions(all=True) if part.mountpoint == os.path.realpath(point)
    ]
    return there[-1:] == [_source(record)]


def _run(*argv: str) -> str:
    """The command's complaint; empty if it worked."""
    try:
        result = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (result.stderr.strip() or "it failed").splitlines()[0] if result.returncode else ""
