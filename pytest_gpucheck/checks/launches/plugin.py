"""Makes each CUDA file a pytest item."""

from __future__ import annotations

import fnmatch
import functools
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from pytest_gpucheck.api import cpp
from pytest_gpucheck.api.in_pytest import check_of, usage_errors
from pytest_gpucheck.checks.launches.check import Launches, name_of
from pytest_gpucheck.checks.launches.options import CUDA_PATHS
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import NAME
from pytest_gpucheck.checks.launches.selection import Selection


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
    suffixes = cpp.SUFFIXES if parent.session.isinitpath(file_path) else cpp.CUDA_SUFFIXES
    if file_path.name.endswith(suffixes) and _check(parent.config):
        return _cuda_file(parent, file_path)
    return None


def _cuda_file(parent: pytest.Collector, path: Path) -> CudaFile:
    return CudaFile.from_parent(parent, path=path, nodeid=name_of(path, parent.config.rootpath))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Adds the configured files. As arguments, each would make pytest list its whole folder again."""
    report = yield
    if isinstance(collector, pytest.Session) and report.passed and (check := _check(collector.config)):
        report.result += [_cuda_file(collector, path) for path in check.selection.further]
    return report


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (check := _check(config)):
        return
    given = [_absolute(config, argument.partition("::")[0]) for argument in config.args]
    with usage_errors():
        configured = folders.configured_paths(config.rootpath, check.run[CUDA_PATHS])
    is_default = config.args_source is not pytest.Config.ArgsSource.ARGS
    check.selection = Selection(
        config.rootpath,
        # pytest's other arguments, such as test files, say nothing of where the sources are.
        [path for path in given if os.path.isdir(path) or path.name.endswith(cpp.SUFFIXES)],  # noqa: PTH112
        configured,
        config.getini("norecursedirs"),
        is_default,
        config.args_source is pytest.Config.ArgsSource.TESTPATHS,
        functools.partial(_is_ignored, config),
    )
    if not (is_default or all(any(path.is_relative_to(folder) for folder in given) for path in configured)):
        check.hint = f"  {CUDA_PATHS.key} applies only when no path is given"


def _absolute(config: pytest.Config, path: str) -> Path:
    return Path(os.path.normpath(config.invocation_params.dir / path))


def _is_ignored(config: pytest.Config, path: Path) -> bool:
    ignored = [_absolute(config, given) for given in config.getoption("ignore") or ()]
    patterns = [str(_absolute(config, given)) for given in config.getoption("ignore_glob") or ()]
    return bool(ignored or patterns) and any(
        part in ignored or any(fnmatch.fnmatch(str(part), pattern) for pattern in patterns)
        for part in (path, *path.parents)
    )
