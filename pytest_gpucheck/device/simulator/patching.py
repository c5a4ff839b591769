"""Puts the simulator's functions and classes in the place of torch's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.instrument.dynamo import never_compiled

C: Any = torch._C
cuda: Any = torch.cuda

_bindings: set[str] = set()
_replacements: dict[int, tuple[object, object]] = {}


def replace(owner: object, name: str, new: object) -> None:
    """Modules that hold the old object under any name get the new one at `update_importers`."""
    if callable(old := vars(owner).get(name)):
        _replacements[id(old)] = (old, new)
    setattr(owner, name, new)


def replace_bindings(bindings: Mapping[str, Callable[..., object]]) -> None:
    """Dynamo keys its tables on the functions of `torch._C`, so each must be an object of its own."""
    for name, function in bindings.items():
        if isinstance(function, FunctionType):
            never_compiled(function)
            function.__name__ = function.__qualname__ = name
            function.__module__ = "torch._C"
        replace(C, name, function)
        _bindings.add(name)


def is_replaced(binding: str) -> bool:
    return binding in _bindings


def update_importers() -> None:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")  # Without waking a lazy module.
            for name in [name for name, value in names.items() if id(value) in _replacements]:
                names[name] = _replacements[id(names[name])][1]
    _replacements.clear()


def rebase(module: ModuleType, name: str, base: type) -> type:
    """Keeps torch's own Python class, with `base` under it. The layouts differ, so it is made anew."""
    old = getattr(module, name)
    members = {key: value for key, value in vars(old).items() if key not in ("__dict__", "__weakref__")}
    new = type(name, (base,), members)
    for function in functions_of(old):
        for cell, variable in zip(function.__closure__ or (), function.__code__.co_freevars, strict=True):
            if variable == "__class__":  # What super() goes by.
                cell.cell_contents = new
    replace(module, name, new)
    return new


def functions_of(owner: object) -> Iterator[FunctionType]:
    for member in list(vars(owner).values()):
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(member, FunctionType):
            yield member


def hide_from_dynamo(module: ModuleType) -> None:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    for owner in (module, *classes):
        for function in functions_of(owner):
            if function.__globals__ is vars(module):
                never_compiled(function)


def refusal(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotSimulated(feature)

    return never_compiled(refuse)
