"""Settings: each is an ini key, and some are command-line options too."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from pytest_gpucheck.settings import files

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
    is_path: bool = False  # Made absolute: an option from the working directory, an ini key from the root.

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
        if (given := getattr(options, self.key, None)) is not None:
            return self.parse(given, config.invocation_params.dir, self.option)
        written = files.values_of(config)
        if spelling := next((key for key in written if normal_key(key) == self.key), None):
            return self.parse_ini(written[spelling], config.rootpath)
        return self.parse(config.getini(self.key), config.rootpath)

    def parse_ini(self, value: Any, root: os.PathLike[str]) -> T:
        """pytest leaves quotes and a trailing comment in the value. In a list, a comment may be a reason."""
        if isinstance(value, str):
            value = value if self.type == "linelist" else re.sub(r"\s+#.*", "", value)
            value = re.sub(r"""^(["'])([^"']*)\1$""", r"\2", value.strip())
        return self.parse(value, root)

    def parse(self, value: Any, folder: os.PathLike[str], name: str = "") -> T:
        """From an ini file's text, or from a value of TOML or Python. Paths start at `folder`."""
        try:
            if isinstance(value, str | os.PathLike):
                value = _FROM_TEXT[self.type](os.fspath(value))
            elif not (isinstance(value, _NATIVE[self.type]) or (self.clean and self.type == "string")):
                raise ValueError(f"{value!r} is not of the type {self.type}.")
            if self.is_path and value:
                value = os.path.normpath(Path(folder, os.path.expanduser(os.path.expandvars(value))))  # noqa: PTH111
            return self.clean(value) if self.clean else cast(T, value)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise BadSetting(f"{name or self.key}: {error}") from None


def read_project(
    folder: Path, settings: Iterable[Setting[Any]], fallback: Path
) -> tuple[Path, dict[str, Any], list[str]]:
    """Of the project around `folder`: its root (or `fallback`), these settings, and all keys in its file."""
    try:
        root, in_file = files.find(folder)
    except ValueError as error:
        raise BadSetting(str(error)) from None
    root, written = root or fallback, {normal_key(key): value for key, value in in_file.items()}
    values = {one.key: one.parse_ini(written[one.key], root) for one in settings if one.key in written}
    return root, values, list(written)


def normal_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _truth(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "y", "t", "false", "no", "off", "0", "n", "f"):
        raise ValueError(f"'{text}' is neither true nor false.")
    return word in ("true", "yes", "on", "1", "y", "t")


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "string": str,
    "bool": _truth,
    "int": int,
    "float": float,
    "linelist": lambda text: [line.strip() for line in text.splitlines() if line.strip()],
    "args": shlex.split,
}
_NATIVE: dict[str, tuple[type, ...]] = {
    "string": (str, type(None)),
    "bool": (bool, type(None)),
    "int": (int, type(None)),
    "float": (int, float, type(None)),
    "linelist": (list, tuple, type(None)),
    "args": (list, tuple, type(None)),
}


def suggestion(name: str, known: Collection[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    return f"unknown {kind} '{name}'.{suggestion(name, known)} Choose from: {', '.join(known)}."


def one_of(kind: str, *choices: str) -> Callable[[str], str]:
    def clean(text: str) -> str:
        value = text.strip().lower()
        if value not in choices:
            raise ValueError(unknown_name(kind, text, choices))
        return value

    return clean


def byte_size(least: int) -> Callable[[str | int], int]:
    def clean(text: str | int) -> int:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", str(text).strip().lower())
        size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
        if not least <= size <= 1 << 46:
            lowest = f"{least >> 20} MiB" if least >> 20 else f"{least} B"
            raise ValueError(f"'{text}' is not a size from {lowest} to 64 TiB, such as '2GiB' or '512MiB'.")
        return size

    return clean


def names(value: str | Iterable[str]) -> list[str]:
    """Splits at commas, blanks and line ends, and ignores letter case and comments."""
    lines = value.splitlines() if isinstance(value, str) else value
    return " ".join(line.partition("#")[0] for line in lines).replace(",", " ").lower().split()


def _check_names(value: str | Iterable[str]) -> list[str]:
    if not (listed := names(value)):
        raise ValueError("give check names, 'all', or changes to the default such as '+NAME'.")
    return listed


ENABLED = Setting("gpucheck", "Check the tests for GPU bugs.", False, "bool", metavar="")
CHECKS: Setting[list[str]] = Setting(
    "gpucheck_checks",
    "The checks to run: names, 'all', or changes to the default such as '+NAME,-NAME'.",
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
CONFIRM = Setting(
    "gpucheck_confirm",
    "Run a test that has a race again, with a stream held back, to show the wrong value.",
    False,
    "bool",
    metavar="",
)
GENERAL: tuple[Setting[Any], ...] = (ENABLED, CHECKS, DEVICE, STRICT, CONFIRM)
