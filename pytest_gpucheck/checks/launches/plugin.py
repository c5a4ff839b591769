"""Makes each CUDA file a pytest item."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_gpucheck.api.in_pytest import check_of, usage_errors
from pytest_gpucheck.checks.launches.check import Launches
from pytest_gpucheck.checks.launches.options import CUDA_PATHS
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import NAME

_FILES_SEARCHED_FOR_A_HINT = 20_000  # A project's folder may hold a data set.


def _check(config: pytest.Config) -> Launches | None:
    return check if (check := check_of(config, Launches)).selected else None


class CudaItem(pytest.Item):
    def runtest(self) -> None:
        """The check scans the file when this phase ends, so that a fault of ours cannot fail the item."""

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"[{NAME}] {self.nodeid.rpartition('::')[0]}"


class CudaFile(pytest.File):
    def collect(self) -> Iterator[CudaItem]:
        item = CudaItem.from_parent(self, name=NAME)
        if check := _check(self.config):
            check.files[item.nodeid] = self.path
        yield item


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> CudaFile | None:
    suffixes = folders.SUFFIXES if parent.session.isinitpath(file_path) else folders.CUDA_SUFFIXES
    if file_path.name.endswith(suffixes) and _check(parent.config):
        return CudaFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (check := _check(config)):
        return
    check.skipped_folders = config.getini("norecursedirs")
    given = [_absolute(config, argument.partition("::")[0]) for argument in config.args]
    check.named = [path for path in given if path.exists()]
    with usage_errors():
        configured = folders.configured_paths(config.rootpath, check.run[CUDA_PATHS])
    if config.args_source is pytest.Config.ArgsSource.ARGS:
        if not all(any(path.is_relative_to(folder) for folder in given) for path in configured):
            check.hint = f"  {CUDA_PATHS.key} applies only when no path is given"
        return
    collected = set(folders.files_to_scan(check.named, check.skipped_folders)) if configured else set()
    # Files, since pytest would look for tests in a folder too. Its --ignore spares files that are named.
    further = folders.files_to_scan(configured, check.skipped_folders)
    config.args += [str(path) for path in further if path not in collected and not _is_ignored(config, path)]
    check.named += configured
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS and not configured:
        check.hint = _hint_at_missed_files(check)


def _absolute(config: pytest.Config, path: str) -> Path:
    return Path(os.path.normpath(config.invocation_params.dir / path))


def _is_ignored(config: pytest.Config, path: Path) -> bool:
    ignored = [_absolute(config, given) for given in config.getoption("ignore") or ()]
    patterns = [str(_absolute(config, given)) for given in config.getoption("ignore_glob") or ()]
    return any(
        part in ignored or any(fnmatch.fnmatch(str(part), pattern) for pattern in patterns)
        for part in (path, *path.parents)
    )


def _hint_at_missed_files(check: Launches) -> str:
    searched = 0
    for folder, names in folders.walk(check.run.root, check.skipped_folders):
        is_collected = any(Path(folder).is_relative_to(path) for path in check.named)
        if not is_collected and any(name.endswith(folders.CUDA_SUFFIXES) for name in names):
            name = check.run.sources.relative(folder)
            return f"  {name}/ has CUDA files outside testpaths: list it in {CUDA_PATHS.key} to scan them"
        if (searched := searched + len(names) + 1) > _FILES_SEARCHED_FOR_A_HINT:
            break
    return ""
