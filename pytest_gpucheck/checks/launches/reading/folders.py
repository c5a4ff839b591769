"""Which files belong to the project."""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_gpucheck.api.cpp import CUDA_SUFFIXES, SUFFIXES
from pytest_gpucheck.checks.launches.options import CUDA_PATHS
from pytest_gpucheck.settings.settings import BadSetting

# The default of pytest's `norecursedirs`.
SKIPPED = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")


def _is_skipped(folder: str, name: str, patterns: Sequence[str]) -> bool:
    return name in ("site-packages", "__pycache__") or any(
        fnmatch.fnmatch(f"{folder}/{name}", f"*/{pattern}")
        if "/" in pattern
        else fnmatch.fnmatch(name, pattern)
        for pattern in patterns
    )


def walk(top: Path, skipped: Sequence[str], links: bool = True) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, less the skipped folders and any Python environment."""
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(top, followlinks=links):
        real = os.path.realpath(folder) if links else folder
        if real in seen or (folder != str(top) and ("pyvenv.cfg" in names or "conda-meta" in subfolders)):
            subfolders.clear()
            continue
        seen.add(real)
        kept = (name for name in subfolders if not _is_skipped(folder, name, skipped))
        subfolders[:] = sorted(kept, key=lambda name: (Path(folder, name).is_symlink(), name))
        yield folder, subfolders, names


def sources_in(top: Path, skipped: Sequence[str], suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    return [
        Path(folder, name)
        for folder, _, names in walk(top, skipped)
        for name in sorted(name for name in names if name.endswith(suffixes))
    ]


def files_to_scan(named: Iterable[Path], skipped: Sequence[str]) -> list[Path]:
    """The CUDA files of each folder, and each file that is named itself."""
    found = (sources_in(path, skipped, CUDA_SUFFIXES) if path.is_dir() else [path] for path in named)
    return list(dict.fromkeys(file for files in found for file in files))


def project_files(root: Path, named: Iterable[Path], skipped: Sequence[str]) -> list[Path]:
    """All sources under the root, and those around a named path that the walk from there misses."""
    files: list[Path] = []
    walked: set[str] = set()
    for top in (root, *(path if path.is_dir() else path.parent for path in named)):
        if str(top) not in walked:
            for folder, _, names in walk(top, skipped, links=False):  # One may lead to a data set.
                walked.add(folder)
                files += (
                    Path(folder, name) for name in sorted(name for name in names if name.endswith(SUFFIXES))
                )
    return list(dict.fromkeys(files))


def configured_paths(root: Path, patterns: Iterable[str]) -> list[Path]:
    paths = []
    for pattern in patterns:
        found = [pattern] if (root / pattern).exists() else glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        if not found:
            raise BadSetting(f"{CUDA_PATHS.key}: there is no '{pattern}' in {root}.")
        paths += [Path(os.path.normpath(root / name)) for name in sorted(found)]
    return [path for path in paths if path.is_dir() or path.name.endswith(SUFFIXES)]
