"""Which arguments a compiled Triton kernel loads from and stores to, read from its IR.

The IR has its calls inlined and its `constexpr` branches decided, so a store that is switched off is gone.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from pytest_gpucheck.device.events import ATOMIC, READ, WRITE

_VALUE = r"%[\w$.#-]+"
_STATEMENT = re.compile(rf'(?:(?P<results>{_VALUE}[^=]*?) = )?"?(?P<op>[\w.]+)(?P<rest>.*)')
_LOADS = re.compile(r"tt\.(load|descriptor_(load|gather)|atomic_(load|poll))")
_STORES = re.compile(r"tt\.(store|descriptor_(store|scatter))")
# Atomics from two streams are no race with each other, only with a plain access.
_ATOMICS = re.compile(r"tt\.(atomic_\w+|descriptor_reduce)")
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise", "cf.br", "cf.cond_br")

_LOADED = "a load"  # Among the roots of a value that comes from memory.

Roots = frozenset[str]


class Use(NamedTuple):
    """What one program does through one parameter."""

    kind: int
    most: float  # It touches no more elements than this.
    unmasked: int  # Its largest tile that has no mask.
    is_indexed: bool  # An address depends on data.


class Untraceable(Exception):
    """The message completes a sentence that starts with the kernel's name."""


def accesses(ttir: str) -> dict[str, Use]:
    """By parameter name. A member of a tuple is named as in `pair.0`."""
    header, _, body = ttir.partition("tt.func public")[2].partition("\n")
    if not header:
        raise Untraceable("has no Triton IR to tell its reads from its writes")
    parameters = re.findall(r"%([\w.]+): !tt\.(?:ptr|tensordesc)", header)
    roots: dict[str, Roots] = {f"%{name}": frozenset([name]) for name in parameters}
    uses: dict[str, list[Use]] = {}
    has_loop = "scf.for" in body or "scf.while" in body
    regions: list[list[str]] = []  # The results of each statement whose body we are in.

    def bind(names: list[str], values: list[str]) -> None:
        for name, value in zip(names, values, strict=False):
            roots[name] = roots.get(name, frozenset()) | roots.get(value, frozenset())

    for line in map(str.strip, body.partition("tt.func")[0].splitlines()):
        line = line.partition(" loc(")[0] if not line.startswith("^") else line
        if line.startswith("}"):
            if not line.endswith("{") and regions:
                regions.pop()
        elif line.startswith("^"):  # A while loop's body gets what its condition passed on.
            names = re.findall(rf"({_VALUE}):", line)
            roots.update(dict.fromkeys(names, frozenset()))
            bind(names, regions[-1] if regions else [])
        elif statement := _STATEMENT.match(line):
            op, results = statement["op"], _results(statement["results"] or "")
            operands = re.findall(_VALUE, statement["rest"])
            reached = frozenset().union(*(roots.get(operand, frozenset()) for operand in operands))
            roots.update(dict.fromkeys(results, frozenset()))  # Sibling regions reuse names.
            if (kind := _kind(op)) is not None:
                pointer = roots.get(operands[0], frozenset())
                if not pointer - {_LOADED}:
                    raise Untraceable("uses a pointer that is none of its arguments")
                tile = re.search(r"tensor<([\dx]+)x", statement["rest"])
                lanes = math.prod(map(int, tile[1].split("x"))) if tile else 1
                is_masked = len(operands) > (1 if kind == READ else 2)
                use = Use(
                    kind, math.inf if has_loop else lanes, 0 if is_masked else lanes, _LOADED in pointer
                )
                for name in pointer - {_LOADED}:
                    uses.setdefault(name, []).append(use)
                roots.update(dict.fromkeys(results, frozenset([_LOADED])))
            elif line.endswith("{"):
                carried = re.findall(rf"({_VALUE}) = ({_VALUE})(?=[,)])", statement["rest"])
                roots.update({name: roots.get(value, frozenset()) for name, value in carried})
                regions.append(results)
            elif op in ("scf.yield", "scf.condition"):
                bind(regions[-1], operands[op == "scf.condition" :])
            elif op in _OPAQUE and reached - {_LOADED}:
                raise Untraceable("passes a pointer to code that we cannot follow")
            else:
                roots.update(dict.fromkeys(results, reached))
    return {name: _together(found) for name, found in uses.items()}


def _together(uses: list[Use]) -> Use:
    kinds = {use.kind for use in uses}
    kind = WRITE if WRITE in kinds else ATOMIC if ATOMIC in kinds else READ
    most = sum(use.most for use in uses if use.kind == kind)
    return Use(kind, most, max(use.unmasked for use in uses), any(use.is_indexed for use in uses))


def _kind(op: str) -> int | None:
    patterns = ((_LOADS, READ), (_STORES, WRITE), (_ATOMICS, ATOMIC))
    return next((kind for pattern, kind in patterns if pattern.fullmatch(op)), None)


def _results(text: str) -> list[str]:
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
