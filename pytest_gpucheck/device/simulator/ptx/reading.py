"""Splits PTX text into variables and functions. A function's body is split when a launch first needs it."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_gpucheck.device.simulator.ptx.interface import Space

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_HEADER = re.compile(r"\.(entry|func)\b\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_BRACE = re.compile("[{}]")
_VARIABLE = re.compile(
    r"(?P<extern>\.extern\s+)?\.(?P<space>global|const|shared|local|param)\s+(?:\.attribute\([^)]*\)\s+)?"
    r"(?:\.align\s+(?P<align>\d+)\s+)?(?:\.v(?P<vector>\d)\s+)?\.(?P<type>[a-z]+(?P<bits>\d+)(?P<pair>x2)?)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s+)*\d*\s*)?(?P<name>[%\w$]+)\s*(?P<axes>(?:\[\d*\]\s*)*)(?:=(?P<values>[^;]*))?"
)
_STATEMENT = re.compile(r"\s*(\.loc\b[^\n]*|[{}]|[\w$]+\s*:(?!:)|[^;]*;)")
_FUNCTION_ADDRESSES = 0x7E << 56


class Unsupported(Exception):
    """The engine lacks what a statement needs."""


def number(text: str, kind: str = "") -> int:
    """The bits of a literal. A floating-point one takes the size of its instruction's type."""
    digits = text.lstrip("-")
    prefix = digits[:2].lower()
    if prefix in ("0f", "0d"):
        if digits == text and (prefix, kind) not in (("0f", "f64"), ("0d", "f32")):
            return int(digits[2:], 16)
        value = struct.unpack(">f" if prefix == "0f" else ">d", bytes.fromhex(digits[2:]))[0]
        text = repr(value if digits == text else -value)
    elif prefix == "0x" or not (kind in ("f32", "f64") or "." in text):
        digits = digits.rstrip("U")
        magnitude = int(digits, 8) if digits[0] == "0" and digits.isdigit() else int(digits, 0)
        return (-magnitude if text[0] == "-" else magnitude) % 2**64
    return int.from_bytes(struct.pack("<d" if kind.endswith("64") else "<f", float(text)), "little")


@dataclass(frozen=True, eq=False)
class Variable:
    space: Space
    name: str
    size: int  # 0 for dynamic shared memory.
    align: int = 16
    type: str = "b8"
    item_size: int = 1
    values: tuple[str, ...] = ()


def variables_in(text: str) -> Iterator[Variable]:
    for found in _VARIABLE.finditer(text):
        space, item_size = Space[found["space"].upper()], int(found["bits"]) // 8 * (1 + bool(found["pair"]))
        if found["extern"] and space is not Space.SHARED:
            continue  # Another module defines it, so an instruction that names it is unsupported.
        values = tuple(re.sub(r"[{}\s]", "", found["values"]).split(",")) if found["values"] else ()
        size = element = item_size * int(found["vector"] or 1)
        for length in re.findall(r"\[(\d*)\]", found["axes"]):
            size *= int(length or len(values))
        yield Variable(
            space, found["name"], size, int(found["align"] or element), found["type"], item_size, values
        )


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    is_entry: bool
    results: str
    parameters: str
    directives: str  # Such as ".maxntid 256, 1, 1".
    body: str
    address: int

    @functools.cached_property
    def statements(self) -> list[str]:
        stripped = (text.strip(" \t\r\n;") for text in _STATEMENT.findall(self.body))
        return [text for text in stripped if text]

    @functools.cached_property
    def formals(self) -> list[Variable]:
        """Its results, then its parameters."""
        return list(variables_in(f"{self.results},{self.parameters}"))


class Text:
    def __init__(self, text: str) -> None:
        self.files = {int(key): path for key, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
        # Inside inline assembly, LLVM counts the assembly's lines as lines of the source.
        text = _ASSEMBLY.sub(lambda match: re.sub(r"\.loc\s.*", "", match[0]), text)
        text = re.split(r"\n\s*\.section\s", text, maxsplit=1)[0]
        text = _COMMENT.sub(lambda match: '""' if match[1] else "", text)
        self.functions: dict[str, Function] = {}
        outside, at = [], 0
        while header := _HEADER.search(text, at):
            outside.append(text[at : header.start()])
            kind, results, name, parameters, directives, ending = header.groups("")
            at = header.end()
            if ending == "{":
                end = _closing_brace(text, at)
                address = _FUNCTION_ADDRESSES + 16 * len(self.functions)
                self.functions[name] = Function(
                    name, kind == "entry", results, parameters, directives, text[at:end], address
                )
                at = end + 1
        self.variables = {
            variable.name: variable for variable in variables_in(";".join([*outside, text[at:]]))
        }

    @functools.cached_property
    def pointed_to(self) -> list[Function]:
        """The functions that an indirect call may reach."""
        texts = [value for variable in self.variables.values() for value in variable.values]
        for function in self.functions.values():
            texts += re.findall(r"\bmov\.\w+\s+[%\w$]+\s*,\s*([A-Za-z_$][\w$]*)", function.body)
        named = set(re.findall(r"[A-Za-z_$][\w$]*", " ".join(texts)))
        return [one for one in self.functions.values() if one.name in named and not one.is_entry]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)
