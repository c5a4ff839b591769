"""Writes a chain of references as the user would: `.head.weight`, `[0].grad_fn`."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from types import FunctionType
from typing import Any, cast

import torch

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MOST_STEPS = 6
_NAME = re.compile(r"[^\W\d]\w*|\d{1,3}")  # As code would have it, or a position in a Sequential.


def spell(chain: Sequence[Any], source: str) -> str:
    """Each object holds the next. Steps that have no spelling are left out.

    A key may be the program's data, such as a token, so it is shown only if `source` has it as a literal.
    """
    tables = [issubclass(type(one), torch.nn.ModuleDict | torch.nn.ParameterDict) for one in chain]
    keyed = [any(tables[max(0, index - 2) : index + 1]) for index in range(len(chain))]
    steps = [step for step in map(_step, chain, chain[1:], [None, *chain], keyed, repeat(source)) if step]
    return "".join(steps if len(steps) <= _MOST_STEPS else [*steps[: _MOST_STEPS - 1], " ..."])


def _step(holder: Any, value: Any, outer: Any, keyed: bool, source: str) -> str:
    """From `holder` to `value`. `outer` holds `holder`. `keyed`: a module's dictionary is just before."""
    kind = type(holder)
    if issubclass(kind, dict):
        key = next((key for key, item in dict.items(holder) if item is value), None)
        if key is None:
            return " (a key)"
        if isinstance(key, str) and (isinstance(outer, type) or _attributes(outer) is holder):
            return _attribute_step(key)
        # Since Python 3.13 an object may hold its attributes with no dictionary in between.
        names = outer if type(outer) is dict else _attributes(outer)
        is_literal = type(key) is str and (f"'{key}'" in source or f'"{key}"' in source)
        if any(names.get(name) is holder for name in _MODULE_TABLES):
            return _attribute_step(key) if is_literal or not keyed else "[...]"
        return f"[{key!r:.30}]" if is_literal else "[...]"
    if kind in (list, deque):
        return f"[{next(index for index, item in enumerate(holder) if item is value)}]"
    if kind is FunctionType and type(value) is tuple:
        return " (its closure)" if value is holder.__closure__ else " (a default argument)"
    if kind.__name__ == "_lru_cache_wrapper":
        return " (its cache)"
    if issubclass(kind, torch.Tensor) and (
        value is holder.grad_fn or (holder.is_leaf and value is holder.grad)
    ):
        return ".grad" if holder.is_leaf else ".grad_fn"
    return next((_attribute_step(name) for name, item in _attributes(holder).items() if item is value), "")


def _attributes(value: Any) -> Mapping[Any, Any]:
    try:
        return cast(Mapping[Any, Any], object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _attribute_step(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        return "[...]"
    return "" if name in _MODULE_TABLES else f".{name}"
