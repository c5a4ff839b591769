"""The report files, for pytest and for the commands alike."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting.options import HTML, JSON, SARIF, SETTINGS
from pytest_gpucheck.settings.settings import STRICT, BadSetting, Setting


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


def refuse_bad_paths(values: Mapping[str, Any], in_use: Iterable[Path] = ()) -> None:
    """Before the run, which may take hours."""
    taken = {path.resolve() for path in in_use}
    for setting, path in _files(values):
        if path.is_dir():
            raise BadSetting(f"{setting.key}: {path} is a folder. Give the name of a file.")
        if path.resolve() in taken:
            raise BadSetting(f"{setting.key}: {path} is already in use, and the report would overwrite it.")
        taken.add(path.resolve())


def remove_earlier(values: Mapping[str, Any]) -> None:
    """If this run dies, the reports of an earlier one must not pass for its own."""
    for _, path in _files(values):
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(OSError):  # Writing it will fail too, and say so.
                path.unlink()


def write_all(results: Results, values: Mapping[str, Any], root: Path) -> list[str]:
    """Returns the problems. One report's failure does not cost the others."""
    problems = []
    for setting, path in _files(values):
        try:
            write_atomically(path, _render(setting, results, root))
        except OSError as error:
            problems.append(f"cannot write {path}: {error}")
        except Exception as error:
            problems.append(f"cannot write {path}, by a fault in gpucheck: {error!r}")
    return problems


def _render(setting: Setting[str], results: Results, root: Path) -> str:
    # Imported only now, since this module loads in every pytest run.
    if setting is HTML:
        from pytest_gpucheck.reporting import html

        return html.render(results)
    from pytest_gpucheck.reporting import json_report, sarif

    return sarif.render(results, root) if setting is SARIF else json_report.render(results)
