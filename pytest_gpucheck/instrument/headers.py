"""Writes what C++ and Python both need to know as a header, for `build(generated=...)`."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable, Mapping

_C_TYPES = {"i": "int32_t", "q": "int64_t"}  # By the letters of the `struct` module.


def c_enum(name: str, members: Mapping[str, int]) -> str:
    listed = ", ".join(f"{member} = {int(value)}" for member, value in members.items())
    return f"enum {name} : int32_t {{ {listed} }};"


def c_enum_of(python: type[enum.IntEnum] | type[enum.IntFlag]) -> str:
    return c_enum(python.__name__, python.__members__)


def c_constants(python: type[enum.IntEnum] | type[enum.IntFlag]) -> str:
    """With `kPlusInf` for PLUS_INF, since a name such as NAN is a macro."""
    members = {"k" + name.title().replace("_", ""): value for name, value in python.__members__.items()}
    return c_enum(python.__name__, members)


def c_struct(name: str, fields: Iterable[str], letters: str) -> str:
    members = (f"{_C_TYPES[letter]} {field};" for field, letter in zip(fields, letters, strict=True))
    return f"struct {name} {{ {' '.join(members)} }};"


def c_strings(name: str, texts: Iterable[str]) -> str:
    return f"inline constexpr const char* {name}[] = {{{', '.join(map(json.dumps, texts))}}};"


def header(namespace: str, *declarations: str) -> str:
    return "\n".join(
        ["#pragma once", "#include <cstdint>", f"namespace {namespace} {{", *declarations, "}\n"]
    )
