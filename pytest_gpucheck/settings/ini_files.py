"""pytest's settings as they were written. pytest has no public way to list them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest


def _unwrapped(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "value", value) for key, value in values.items()}  # pytest 9 wraps them.


def values_of(config: pytest.Config) -> dict[str, Any]:
    """Those of `-o` first, so that they win over another spelling of the key in the file."""
    in_file = vars(config).get("_inicfg") or vars(config).get("inicfg") or {}
    overrides = getattr(config.known_args_namespace, "override_ini", None) or ()
    given = dict(entry.split("=", 1) for entry in overrides if "=" in entry)
    return {**given, **{key: value for key, value in _unwrapped(in_file).items() if key not in given}}
