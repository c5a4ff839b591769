"""pytest's settings as they were written: in a pytest run, or without pytest, which pre-commit lacks."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

# In pytest's order: the file, and the tables that may hold its settings.
_FILES = {
    "pytest.toml": ("pytest",),
    ".pytest.toml": ("pytest",),
    "pytest.ini": ("pytest",),
    ".pytest.ini": ("pytest",),
    "pyproject.toml": ("tool.pytest.ini_options", "tool.pytest"),
    "tox.ini": ("pytest",),
    "setup.cfg": ("tool:pytest",),
}
_MAX_BYTES = 8 << 20
_ROOT_MARKS = ("pyproject.toml", "setup.py", ".git")


def values_of(config: pytest.Config) -> dict[str, Any]:
    """pytest has no public way to list them. Those of `-o` come first, to win over another spelling."""
    in_file = vars(config).get("_inicfg") or vars(config).get("inicfg") or {}
    overrides = getattr(config.known_args_namespace, "override_ini", None) or ()
    given = dict(entry.split("=", 1) for entry in overrides if "=" in entry)
    # pytest 9 wraps each value.
    return given | {key: getattr(value, "value", value) for key, value in in_file.items() if key not in given}


def find(folder: Path) -> tuple[Path | None, dict[str, Any]]:
    """The root directory of the project around `folder`, if there is one, and its settings as written."""
    above = (folder, *folder.parents)
    for base in above:
        for name, tables in _FILES.items():
            if (path := base / name).is_file():
                values = _read(path, tables)
                if values is not None or "pytest" in name:
                    return base, values or {}
    return next((base for mark in _ROOT_MARKS for base in above if (base / mark).exists()), None), {}


def _read(path: Path, tables: tuple[str, ...]) -> dict[str, Any] | None:
    import configparser

    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if path.suffix == ".toml":
            return next((found for table in tables if (found := _toml_table(text, table)) is not None), None)
        parser = configparser.ConfigParser(interpolation=None, strict=False, default_section="")
        parser.read_string(text, str(path))
        return dict(parser[tables[0]]) if tables[0] in parser else None
    except (OSError, ValueError, configparser.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _toml_table(text: str, name: str) -> dict[str, Any] | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    table: Any = tomllib.loads(text)
    for key in name.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else None
