"""Patterns for node ids and places in the code."""

from __future__ import annotations

from fnmatch import fnmatchcase


def matches_nodeid(pattern: str, nodeid: str) -> bool:
    """A pattern also names all that lies below it: a folder's files, a file's tests, a test's parameters."""
    path, separator, rest = pattern.partition("::")
    path = path.replace("\\", "/").removeprefix("./").rstrip("/")
    glob = (path + separator + rest).replace("[", "[[]")  # Brackets hold parameters, not sets of characters.
    return any(fnmatchcase(nodeid, glob + below) for below in ("", "/*", "::*", "[[]*"))
