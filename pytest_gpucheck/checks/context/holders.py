"""Walks Python's objects to find who holds a block of device memory."""

from __future__ import annotations

import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, filterfalse
from types import ModuleType
from typing import Any

import torch

from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.checks.context.paths import spell
from pytest_gpucheck.checks.context.roles import (
    COMPILER,
    HELD_IN_CPP,
    LEAVES,
    TEST_RUNNER,
    Role,
    is_under,
    role_of,
)

_C: Any = torch._C
_COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "___", "__import_", "__builtins")


def _address_of(value: Any) -> int:
    """Of the memory under a tensor or storage; 0 if it has none, as a sparse tensor or a wrapper."""
    try:
        if type(value) is torch.UntypedStorage:
            return int(value.data_ptr())
        return int(_C._data_address(value) - value.storage_offset() * value.itemsize)
    except RuntimeError:
        return 0


class Walk:
    """Breadth first. It never enters a module or pytest's own objects, or everything would be reachable.

    It may meet every object of the process, so it handles a whole level in each C call.
    """

    def __init__(self, roots: Sequence[Any] = (), *, into_definitions: bool = False) -> None:
        self._levels: list[list[Any]] = []
        self._next = list(roots)
        self._seen: set[int] = set()
        self._into_definitions = into_definitions
        if into_definitions:
            modules = [
                module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
            ]
            self._seen = {id(object.__getattribute__(module, "__dict__")) for module in modules}

    def add(self, roots: Iterable[Any]) -> None:
        self._next += roots

    def find(self, addresses: Collection[int]) -> dict[int, Any]:
        """The tensors on those blocks. A later call goes on from where this one has stopped."""
        found: dict[int, Any] = {}
        with torch._C.DisableTorchFunction():
            while self._next and len(found) < len(addresses):
                groups = self._enter_level()
                for value in (*groups.get(Role.TENSOR, ()), *groups.get(Role.STORAGE, ())):
                    if (address := _address_of(value)) in addresses:
                        found.setdefault(address, value)
                self._next = self._held_by(groups)
        return found

    def path_to(self, value: Any, source: str) -> tuple[Any, str]:
        """The root that leads to a value, and the attributes and items on the way."""
        path = [value]
        depth = next(i for i, level in enumerate(self._levels) if id(value) in map(id, level))
        with torch._C.DisableTorchFunction():
            for level in reversed(self._levels[:depth]):
                if not (holders := self._holders_among(level, path[0])):
                    break
                path.insert(0, holders[0])
            return path[0], spell(path, source)

    def _holders_among(self, values: list[Any], held: Any) -> list[Any]:
        """At most one, found by halving."""
        if id(held) not in map(id, self._held_by(_by_role(values))):
            return []
        half = len(values) // 2
        return (
            (self._holders_among(values[:half], held) or self._holders_among(values[half:], held))
            if half
            else values
        )

    def _enter_level(self) -> dict[Role, list[Any]]:
        groups = _by_role(self._next)
        groups.pop(Role.WALL, None)
        if not self._into_definitions:
            groups.pop(Role.DEFINITION, None)
        for role, values in groups.items():
            # Most of a model's objects are its empty tables of hooks.
            filled = list(filter(None, values)) if role is Role.COLLECTION else values
            by_id = dict(zip(map(id, filled), filled, strict=True))
            groups[role] = list(map(by_id.__getitem__, filterfalse(self._seen.__contains__, by_id)))
        self._levels.append(level := list(chain.from_iterable(groups.values())))
        self._seen.update(map(id, level))
        return groups

    def _held_by(self, groups: dict[Role, list[Any]]) -> list[Any]:
        held: list[Any] = []
        for role, values in groups.items():
            if role is Role.FUNCTION and not self._into_definitions:  # A factory owns what it closes over.
                held += [function.__closure__ for function in values]
                continue
            held += filter(gc.is_tracked, gc.get_referents(*values))
            if role in HELD_IN_CPP:
                held += chain.from_iterable(map(HELD_IN_CPP[role], values))
        return held


def _by_role(values: list[Any]) -> dict[Role, list[Any]]:
    kinds = list(map(type, values))
    kinds_of: defaultdict[Role, set[type]] = defaultdict(set)
    for kind in dict.fromkeys(kinds):
        kinds_of[role_of(kind)].add(kind)
    return {role: list(compress(values, map(own.__contains__, kinds))) for role, own in kinds_of.items()}


def _global_roots() -> Iterator[list[tuple[str, Any]]]:
    """Named roots: first the user's globals, then the libraries', then the locals of other threads."""
    own: list[tuple[str, Any]] = []
    libraries: list[tuple[str, Any]] = []
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or is_under(name, (*TEST_RUNNER, *COMPILER)):
            continue
        names = object.__getattribute__(module, "__dict__")
        file = names.get("__file__")
        is_own = isinstance(file, str) and origin_of(file) == "user" and "-packages" not in file
        (own if is_own else libraries).extend(
            (f"{name}.{key}", value)
            for key, value in list(names.items())
            if type(value) not in LEAVES and not str(key).startswith(_COMPILER_GLOBALS)
        )
    yield own
    yield libraries
    running = []
    for thread, frame in sys._current_frames().items():
        while thread != threading.get_ident() and frame:
            where = f"of {frame.f_code.co_name} in a thread that still runs"
            running += [(f"the variable {key} {where}", value) for key, value in frame.f_locals.items()]
            frame = frame.f_back  # type: ignore[assignment]
    yield running


class Holders:
    """Finds the blocks that some global leads to."""

    def __init__(self, addresses: Collection[int]) -> None:
        self.tensors: dict[int, Any] = {}
        self._walk = Walk(into_definitions=True)
        self._names: dict[int, str] = {}
        for roots in _global_roots():
            self._names = {id(value): name for name, value in reversed(roots)} | self._names
            self._walk.add(value for _, value in roots)
            self.tensors |= self._walk.find(set(addresses) - self.tensors.keys())
            if len(self.tensors) == len(addresses):
                break

    def size(self, address: int) -> int:
        with torch._C.DisableTorchFunction():
            value = self.tensors[address]
            return int((value.untyped_storage() if isinstance(value, torch.Tensor) else value).nbytes())

    def name(self, address: int, source: str) -> str:
        """`source` is as for `spell`."""
        root, path = self._walk.path_to(self.tensors[address], source)
        return self._names.get(id(root), f"a {type(root).__name__}") + path
