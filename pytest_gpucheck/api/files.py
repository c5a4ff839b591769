"""Reads and writes the files that users keep."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 256 << 20


class BadFile(Exception):
    """The message names the file and what is wrong with it."""


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so it is read up to the limit.
            size = os.fstat(file.fileno()).st_size or MAX_JSON_BYTES
            content = file.read(size + 1) if size <= MAX_JSON_BYTES else b""
        if max(size, len(content)) > MAX_JSON_BYTES:
            raise BadFile(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a {kind}.")
        data = json.loads(content)  # Given bytes, it accepts a BOM and UTF-16.
    except OSError as error:
        raise BadFile(f"cannot read the {kind} {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"the {kind} {path} is not valid JSON: {error}.") from None
    data = {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise BadFile(f"{path} is not a gpucheck {kind}: it has no version number.")
    if version > newest:
        raise BadFile(
            f"the {kind} {path} has version {version}, and this release reads up to version {newest}. "
            "Upgrade pytest-gpucheck."
        )
    return data


def write_atomically(path: Path, text: str | bytes) -> None:
    """A reader sees the old file or the new one, never a part. The file keeps its mode and its owner."""
    data = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".gpucheck-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_rights(path.stat(), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_rights(old: os.stat_result, descriptor: int) -> None:
    # Only root can give a file away, and some file systems have no owners.
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so that no lock file is left in the user's checkout."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
