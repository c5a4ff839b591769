"""Reads and writes the files that users keep."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class BadFile(Exception):
    """The message names the file and what is wrong with it."""


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())  # Given bytes, it accepts a BOM and UTF-16.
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
    """A reader sees the old file or the new one, never a part."""
    data = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


def repository_path(path: str, root: Path) -> str:
    """GitHub finds files from the top of its checkout, which may lie above the root directory."""
    top = Path(os.environ.get("GITHUB_WORKSPACE") or root)
    whole = root / path
    return whole.relative_to(top).as_posix() if whole.is_relative_to(top) else path
