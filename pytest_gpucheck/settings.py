"""Settings: each is an ini key, and some are command-line options too."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    import pytest

T = TypeVar("T")


class BadSetting(Exception):
    """The message names the setting, the value, and what is accepted."""


@dataclass(frozen=True)
class Setting(Generic[T]):
    key: str  # The ini key.
    help: str
    default: T
    type: Literal["string", "bool", "int", "float", "linelist", "args"] = "string"
    metavar: str | None = None  # If set, the key is an option too; "" for one that takes no value.
    # Raises ValueError, or returns the value in its normal form. That form is JSON: it goes to children.
    clean: Callable[[Any], T] | None = None

    @property
    def option(self) -> str:
        return "--" + self.key.replace("_", "-")

    def declare(self, parser: pytest.Parser) -> None:
        parser.addini(self.key, self.help, type=self.type, default=self.default)
        if self.metavar is not None:
            value: dict[str, Any] = {"metavar": self.metavar} if self.metavar else {"action": "store_true"}
            group = parser.getgroup("gpucheck")
            group.addoption(self.option, dest=self.key, default=None, help=self.help, **value)

    def read(self, config: pytest.Config, options: argparse.Namespace) -> T:
        given = getattr(options, self.key, None)
        try:
            value = config.getini(self.key) if given is None else given
            return self.clean(value) if self.clean else value
        except (ValueError, TypeError) as error:
            raise BadSetting(f"{self.key if given is None else self.option}: {error}") from None


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return f"unknown {kind} '{name}'.{hint} Choose from: {', '.join(known)}."


def one_of(kind: str, *choices: str) -> Callable[[str], str]:
    def clean(text: str) -> str:
        value = text.strip().lower()
        if value not in choices:
            raise ValueError(unknown_name(kind, text, choices))
        return value

    return clean


def names(value: str | Iterable[str]) -> list[str]:
    """Splits at commas, blanks and line ends, and ignores letter case."""
    text = value if isinstance(value, str) else " ".join(value)
    return text.replace(",", " ").lower().split()


def _check_names(value: str | Iterable[str]) -> list[str]:
    if not (listed := names(value)):
        raise ValueError("give check names, 'all', or changes to the default such as '+numerics'.")
    return listed


ENABLED = Setting("gpucheck", "Check the tests for GPU bugs.", False, "bool", metavar="")
CHECKS: Setting[list[str]] = Setting(
    "gpucheck_checks",
    "The checks to run: names, 'all', or changes to the default such as '+numerics,-launches'.",
    ["default"],
    "linelist",
    metavar="LIST",
    clean=_check_names,
)
DEVICE = Setting(
    "gpucheck_device",
    "auto (a real GPU if there is one, else the simulator), cuda, sim or none.",
    "auto",
    metavar="DEVICE",
    clean=one_of("device", "auto", "cuda", "sim", "none"),
)
STRICT = Setting("gpucheck_strict", "Fail the run if anything went unchecked.", False, "bool", metavar="")
JSON_REPORT = Setting("gpucheck_json", "Write the findings to this JSON file.", "", metavar="PATH")

GENERAL: tuple[Setting[Any], ...] = (ENABLED, CHECKS, DEVICE, STRICT, JSON_REPORT)
