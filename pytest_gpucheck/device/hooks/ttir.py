"""Which arguments a compiled Triton kernel loads from and stores to, read from its IR.

The IR has its calls inlined and its `constexpr` branches decided, so a store that is switched off is gone.
"""

from __future__ import annotations

import re

from pytest_gpucheck.device.events import ATOMIC, READ, WRITE

_VALUE = r"%[\w$.#-]+"
_STATEMENT = re.compile(rf'(?:(?P<results>{_VALUE}[^=]*?) = )?"?(?P<op>[\w.]+)(?P<rest>.*)')
_LOADS = re.compile(r"tt\.(load|descriptor_(load|gather)|atomic_(load|poll))")
_STORES = re.compile(r"tt\.(store|descriptor_(store|scatter))")
# Atomics from two streams are no race with each other, only with a plain access.
_ATOMICS = re.compile(r"tt\.(atomic_\w+|descriptor_reduce)")
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise", "cf.br", "cf.cond_br")

Roots = frozenset[str]


class Untraceable(Exception):
    """The message completes a sentence that starts with the kernel's name."""


def accesses(ttir: str) -> dict[str, int]:
    """The kind of access by parameter name. A member of a tuple is named as in `pair.0`."""
    header, _, body = ttir.partition("tt.func public")[2].partition("\n")
    if not header:
        raise Untraceable("has no Triton IR to tell its reads from its writes")
    parameters = re.findall(r"%([\w.]+): !tt\.(?:ptr|tensordesc)", header)
    roots: dict[str, Roots] = {f"%{name}": frozenset([name]) for name in parameters}
    kinds: dict[str, set[int]] = {}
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
                if not roots.get(operands[0]):
                    raise Untraceable("uses a pointer that is none of its arguments")
                for name in roots[operands[0]]:
                    kinds.setdefault(name, set()).add(kind)
            elif line.endswith("{"):
                carried = re.findall(rf"({_VALUE}) = ({_VALUE})(?=[,)])", statement["rest"])
                roots.update({name: roots.get(value, frozenset()) for name, value in carried})
                regions.append(results)
            elif op in ("scf.yield", "scf.condition"):
                bind(regions[-1], operands[op == "scf.condition" :])
            elif op in _OPAQUE and reached:
                raise Untraceable("passes a pointer to code that we cannot follow")
            else:
                roots.update(dict.fromkeys(results, reached))
    return {name: WRITE if WRITE in found else max(found) for name, found in kinds.items()}


def _kind(op: str) -> int | None:
    patterns = ((_LOADS, READ), (_STORES, WRITE), (_ATOMICS, ATOMIC))
    return next((kind for pattern, kind in patterns if pattern.fullmatch(op)), None)


def _results(text: str) -> list[str]:
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
