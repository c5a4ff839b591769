"""The report files, for pytest and for the commands alike."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_gpucheck.api import cpp
from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.api.findings import Unchecked
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting.options import HTML, JSON, SARIF, SETTINGS
from pytest_gpucheck.settings.settings import STRICT, BadSetting, Setting

_HEAD_BYTES = 4096
# What each report is called, and what stands near its start.
_KINDS = {
    JSON.key: ("a JSON report of gpucheck", rb'\A\{\s*"version": ?\d+,\s*"(?:device|merged)":'),
    SARIF.key: ("a SARIF report of gpucheck", rb'(?s)\A\{\s*"\$schema":.*"name": ?"pytest-gpucheck"'),
    HTML.key: ("an HTML report of gpucheck", rb"(?s)\A\s*<!DOCTYPE html>.*<title>gpucheck: "),
}
_MERGED = ("the result of an earlier merge", rb'\A\{\s*"version": ?\d+,\s*"merged":')
# Any other empty file is taken for one that was made to be filled, as by mktemp.
_MEANINGFUL_IF_EMPTY = (".py", ".pyi", ".ini", ".toml", ".cfg", ".typed", *cpp.SUFFIXES)
_UNFINISHED = "the run that was to write {} did not reach its end"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command: pytest's options, without their prefix."""
    for setting in (*SETTINGS, STRICT):
        value: dict[str, Any] = {"metavar": setting.metavar} if setting.metavar else {"action": "store_true"}
        parser.add_argument(
            setting.option.replace("gpucheck-", ""), dest=setting.key, help=setting.help, **value
        )


def values_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Of a command's options for the report files."""
    return {s.key: s.parse(getattr(arguments, s.key) or "", Path.cwd()) for s in (JSON, SARIF, HTML)}


def _files(values: Mapping[str, Any]) -> Iterator[tuple[Setting[str], Path]]:
    return (
        (setting, Path(values[setting.key])) for setting in (JSON, SARIF, HTML) if values.get(setting.key)
    )


def _obstacle(setting: Setting[str], path: Path, merging: bool) -> str:
    """Why the report must not be written there. A slip such as `--json csrc/*.cu` must cost no file."""
    try:
        if stat.S_ISDIR(mode := path.stat().st_mode):
            return "is a folder. Give the name of a file."
        if not stat.S_ISREG(mode):  # Such as /dev/stdout.
            return ""
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return ""
    except (OSError, ValueError) as error:
        return f"cannot be used: {getattr(error, 'strerror', error)}."
    kind, mark = _MERGED if merging and setting is JSON else _KINDS[setting.key]
    if re.search(mark, head) or not (head or path.name.endswith(_MEANINGFUL_IF_EMPTY)):
        return ""
    return f"is not {kind}, so it is not replaced. Give another name, or delete the file."


def refuse_bad_paths(values: Mapping[str, Any], in_use: Iterable[Path] = (), merging: bool = False) -> None:
    """Before the run, which may take hours. `in_use` are the files that the command reads."""
    taken = set(map(os.path.realpath, in_use))
    for setting, path in _files(values):
        if (real := os.path.realpath(path)) in taken:
            raise BadSetting(f"{setting.key}: {path} is already in use, and the report would overwrite it.")
        if obstacle := _obstacle(setting, path, merging):
            raise BadSetting(f"{setting.key}: {path} {obstacle}")
        taken.add(real)


def remove_earlier(values: Mapping[str, Any], unfinished: bool = True) -> None:
    """If this run dies, the reports of an earlier one must not pass for its own.

    With `unfinished`, a JSON report that says so stands in until the end, or a merge would not miss it.
    """
    for setting, path in _files(values):
        real = Path(os.path.realpath(path))
        with contextlib.suppress(OSError):  # Writing it will fail too, and say so.
            if (
                _obstacle(setting, path, False)
                or path.is_relative_to("/dev")
                or (real.exists() and not real.is_file())
            ):
                continue
            if unfinished and setting is JSON:
                results = Results("no device", unchecked=[Unchecked(_UNFINISHED.format(path.name), "all")])
                write_atomically(path, _render(setting, results, path.parent))
            elif path.is_symlink():
                os.truncate(path, 0)
            else:
                path.unlink()


def write_all(results: Results, values: Mapping[str, Any], root: Path) -> list[str]:
    """Returns the problems. One report's failure does not cost the others."""
    problems = []
    for setting, path in _files(values):
        try:
            if obstacle := _obstacle(setting, path, results.is_merged):
                problems.append(f"{setting.key}: {path} {obstacle}")
            else:
                write_atomically(path, _render(setting, results, root))
        except OSError as error:
            problems.append(f"cannot write {path}: {error}")
        except Exception as error:
            problems.append(f"cannot write {path}, by a fault in gpucheck: {error!r}")
    return problems


def _render(setting: Setting[str], results: Results, root: Path) -> str:
    # Imported only now: pre-commit's environment has no Jinja, and most runs write no report.
    if setting is HTML:
        from pytest_gpucheck.reporting import html

        return html.render(results, root)
    from pytest_gpucheck.reporting import json_report, sarif

    return sarif.render(results, root) if setting is SARIF else json_report.render(results)
