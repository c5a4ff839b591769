"""How a check's own fixtures and pytest hooks reach it. Every pytest run loads this module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

import pytest

if TYPE_CHECKING:
    from pytest_gpucheck.api.check import Check

AnyCheck = TypeVar("AnyCheck", bound="Check")


class Host(Protocol):
    def check(self, cls: type[AnyCheck], start: bool) -> AnyCheck: ...


HOST = pytest.StashKey[Host]()


def check_of(config: pytest.Config, cls: type[AnyCheck], start: bool = False) -> AnyCheck:
    """The run's instance. With `start`, it watches the rest of the running test, selected or not."""
    return config.stash[HOST].check(cls, start)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    from pytest_gpucheck.api.check import CannotStart
    from pytest_gpucheck.api.files import BadFile
    from pytest_gpucheck.settings.settings import BadSetting

    try:
        yield
    except (BadSetting, CannotStart, BadFile) as error:
        raise pytest.UsageError(f"gpucheck: {error}") from None
