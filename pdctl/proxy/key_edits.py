"""Changing a key file, so that a reader sees it whole and no edit undoes another."""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pdctl.errors import BadInputError
from pdctl.proxy.key_file import MAX_NAME, is_generated, key_on, parse_keys, shown_names
from pdctl.proxy.settings import MAX_SECRET_FILE, read_secret_file
from pdctl.units import format_size


class KeyFile:
    def __init__(self, path: Path) -> None:
        """`path` holds no symlink. A file that is missing, or has only comments, has no keys yet."""
        if path.exists() and not path.is_file():
            raise BadInputError(f"{path} is not a regular file", "Name a file for the keys.")
        self.path = path
        text = read_secret_file(path, "the API key file") if path.exists() else ""
        self._lines = text.removesuffix("\n").split("\n") if text else []
        has_keys = any(key_on(line)[0] for line in self._lines)
        self.keys = parse_keys(text, str(path)) if has_keys else {}

    def add(self, name: str) -> str:
        key = f"sk-{secrets.token_hex(24)}"
        line = f"{key}\t{name}"
        is_text = 0 < len(name) <= MAX_NAME and name.isprintable() and key_on(line) == (key, name)
        if not is_text or name.startswith("#") or any(map(is_generated, name.split())):
            raise BadInputError(  # without the name, which may be a key
                "a key can't have that name",
                f"Use up to {MAX_NAME} printable characters that don't look like a key, such as alice. "
                "Leave out `#`, and spaces at the ends.",
            )
        self._lines.append(line)
        self.keys[key] = name
        return key

    def named(self, name: str) -> set[str]:
        return {key for key, shown in shown_names(self.keys).items() if shown == name}

    def remove(self, keys: set[str]) -> None:
        self._lines = [line for line in self._lines if key_on(line)[0] not in keys]
        self.keys = {key: name for key, name in self.keys.items() if key not in keys}

    def save(self) -> None:
        text, path = "\n".join(self._lines) + "\n", self.path
        try:
            parse_keys(text, str(path))
        except BadInputError:
            raise BadInputError(
                f"the key in {path} is too weak to stand beside another",
                "Take it out of the file, and add a new key for each of its clients.",
            ) from None
        if path.exists() and b"\r" in path.read_bytes():
            text = text.replace("\n", "\r\n")
        if len(data := text.encode()) > MAX_SECRET_FILE:
            raise BadInputError(f"{path} would be over {format_size(MAX_SECRET_FILE)}", "Revoke unused keys.")
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)  # with mode 0600
        try:
            with os.fdopen(descriptor, "wb") as file:
                if path.exists():
                    os.fchown(descriptor, path.stat().st_uid, path.stat().st_gid)
                    shutil.copystat(path, draft)  # the mode, and any ACL
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[KeyFile]:
    """The lock is on the folder, since the file is replaced, and may not exist yet."""
    with ExitStack() as stack:
        try:
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield KeyFile(path)
            os.fsync(folder)  # or a crash could bring a revoked key back
        except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
            raise BadInputError(
                f"can't change {path}: {error.strerror}",
                "Its folder must exist. Run this as a user who owns the file and may write to the folder.",
            ) from None
