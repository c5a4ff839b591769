"""The torch versions that we support."""

from __future__ import annotations

import re
from types import ModuleType

from pytest_gpucheck.api.check import CannotStart

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)


def _release(torch: ModuleType) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def import_torch() -> ModuleType:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise CannotStart(f"torch cannot be imported: {error}") from None
    if _release(torch) < OLDEST:
        raise CannotStart(
            f"torch {torch.__version__} is too old. Install torch {OLDEST[0]}.{OLDEST[1]} or later."
        )
    return torch


def is_tested() -> bool:
    return _release(import_torch()) <= NEWEST_TESTED


def describe_torch() -> str:
    return f"torch {import_torch().__version__}" + ("" if is_tested() else " (untested)")
