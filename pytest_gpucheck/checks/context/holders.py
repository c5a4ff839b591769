"""Walks Python's objects to find who holds a block of device memory."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import operator
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, filterfalse, repeat
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.jit._script import RecursiveScriptModule

from pytest_gpucheck.checks.context.paths import spell
from pytest_gpucheck.sources import origin_of

_C: Any = torch._C
_LEAVES = frozenset([str, bytes, int, float, bool, complex, type(None), CodeType, torch.dtype, torch.device])
_TEST_RUNNER = ("_pytest", "pytest", "pluggy", "xdist", "execnet", "pytest_gpucheck")
# What the compiler caches is a library's workspace, as are the names that it adds to the user's modules.
_COMPILER = (
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "torch._subclasses",
    "torch.fx",
    "triton",
)
_COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "___", "__import_", "__builtins")


def _is_under(module: object, packages: Iterable[str]) -> bool:
    return isinstance(module, str) and any(f"{module}.".startswith(f"{name}.") for name in packages)


def _address_of(value: Any) -> int:
    """Of the memory under a tensor or storage; 0 if it has none, as a sparse tensor or a wrapper."""
    try:
        if type(value) is torch.UntypedStorage:
            return int(value.data_ptr())
        return int(_C._data_address(value) - value.storage_offset() * value.itemsize)
    except RuntimeError:
        return 0


def gradient_blocks(modules: Iterable[torch.nn.Module | None]) -> set[int]:
    tables = [vars(module).get("_parameters") for module in modules if module is not None]
    parameters = [x for table in tables if type(table) is dict for x in table.values() if x is not None]
    with torch._C.DisableTorchFunction():
        return {_address_of(gradient) for x in parameters if x.is_leaf and (gradient := x.grad) is not None}


def _is_node(kind: type) -> bool:
    """Autograd's nodes share no base class."""
    return any("next_functions" in vars(base) for base in kind.__mro__)


# What the garbage collector does not know that an object holds.


def _held_by_tensor(tensor: torch.Tensor) -> list[Any]:
    if node := tensor.grad_fn:
        return [node, tensor.grad] if tensor.retains_grad else [node]
    return [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor.grad]


def _held_by_node(node: Any) -> list[Any]:
    held = [following for following, _ in node.next_functions]
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):  # Unlike `_saved_*`, these run none of the user's hooks.
            with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
                saved = getattr(node, name)
                held += [item.data for item in (saved if isinstance(saved, tuple) else [saved]) if item]
    return [*held, getattr(node, "variable", None)]


def _held_by_script(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


class _Role(enum.IntEnum):
    WALL = enum.auto()
    COLLECTION = enum.auto()
    CONTAINER = enum.auto()
    DEFINITION = enum.auto()
    FUNCTION = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    NODE = enum.auto()
    SCRIPT = enum.auto()


@functools.lru_cache(maxsize=1024)
def _role_of(kind: type) -> _Role:
    if kind in (dict, OrderedDict, set, list, tuple):
        return _Role.COLLECTION
    if kind in _LEAVES or issubclass(kind, ModuleType):
        return _Role.WALL
    if _is_under(kind.__dict__.get("__module__"), (*_TEST_RUNNER, *_COMPILER[:2])):
        return _Role.CONTAINER if issubclass(kind, torch.nn.Module) else _Role.WALL
    roles: dict[Any, _Role] = {
        torch.Tensor: _Role.TENSOR,
        torch.UntypedStorage: _Role.STORAGE,
        RecursiveScriptModule: _Role.SCRIPT,
        FunctionType: _Role.FUNCTION,
        type: _Role.DEFINITION,
        FrameType: _Role.DEFINITION,
    }
    found = next((roles[base] for base in kind.__mro__ if base in roles), None)
    return found or (_Role.NODE if _is_node(kind) else _Role.CONTAINER)


_HELD_IN_CPP: dict[_Role, Callable[[Any], list[Any]]] = {
    _Role.TENSOR: _held_by_tensor,
    _Role.NODE: _held_by_node,
    _Role.SCRIPT: _held_by_script,
}


class Walk:
    """Breadth first. It never enters a module or pytest's own objects, or everything would be reachable.

    It runs after most tests that have a fixture on the GPU, so it handles a whole level in each C call.
    """

    def __init__(self, roots: Sequence[Any] = (), *, into_definitions: bool = False) -> None:
        self._levels: list[list[Any]] = []
        self._roots = roots
        self._next = list(roots)
        self._seen: set[int] = set()
        self._references: list[int] = []  # The id of each object that a visited one refers to.
        self._into_definitions = into_definitions
        if into_definitions:
            modules = [
                module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
            ]
            self._seen = {id(object.__getattribute__(module, "__dict__")) for module in modules}

    def add(self, roots: Iterable[Any]) -> None:
        self._next += roots

    def find(self, addresses: Collection[int], most_objects: int = sys.maxsize) -> dict[int, Any]:
        """The tensors on those blocks. A later call goes on from where this one has stopped."""
        found: dict[int, Any] = {}
        with torch._C.DisableTorchFunction():
            while (
                self._next
                and len(found) < len(addresses)
                and len(self._seen) + len(self._next) < most_objects
            ):
                groups = self._enter_level()
                for value in (*groups.get(_Role.TENSOR, ()), *groups.get(_Role.STORAGE, ())):
                    if (address := _address_of(value)) in addresses:
                        found.setdefault(address, value)
                self._next = self._held_by(groups)
        return found

    def modules(self) -> list[torch.nn.Module]:
        values = list(chain.from_iterable(self._levels))
        kinds = {kind for kind in set(map(type, values)) if issubclass(kind, torch.nn.Module)}
        return list(compress(values, map(kinds.__contains__, map(type, values))))

    def held_from_outside(self, references_to_roots: int) -> list[Any]:
        """After a whole walk, as the collector does: what has more references than we have come across."""
        inside = Counter(self._references)
        inside.update(map(id, list(self._roots) * references_to_roots))
        values = list(chain.from_iterable(self._levels))
        # Besides those: the level, `values` and the argument.
        counts = list(map(sys.getrefcount, values))
        outside = map(operator.sub, counts, map(inside.get, map(id, values), repeat(0)))
        with torch._C.DisableTorchFunction():  # C++ holds a gradient or a saved tensor through Python too.
            return [
                value
                for value in compress(values, map((3).__lt__, outside))
                if not issubclass(type(value), torch.Tensor) or value._use_count() == 1
            ]

    def path_to(self, value: Any) -> tuple[Any, str]:
        """The root that leads to a value, and the attributes and items on the way."""
        path = [value]
        depth = next(i for i, level in enumerate(self._levels) if id(value) in map(id, level))
        with torch._C.DisableTorchFunction():
            for level in reversed(self._levels[:depth]):
                if not (holders := self._holders_among(level, path[0])):
                    break
                path.insert(0, holders[0])
            return path[0], spell(path)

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

    def _enter_level(self) -> dict[_Role, list[Any]]:
        groups = _by_role(self._next)
        groups.pop(_Role.WALL, None)
        if not self._into_definitions:
            groups.pop(_Role.DEFINITION, None)
        for role, values in groups.items():
            # Most of a model's objects are its empty tables of hooks.
            filled = list(filter(None, values)) if role is _Role.COLLECTION else values
            by_id = dict(zip(map(id, filled), filled, strict=True))
            groups[role] = list(map(by_id.__getitem__, filterfalse(self._seen.__contains__, by_id)))
        self._levels.append(level := list(chain.from_iterable(groups.values())))
        self._seen.update(map(id, level))
        return groups

    def _held_by(self, groups: dict[_Role, list[Any]]) -> list[Any]:
        held: list[Any] = []
        for role, values in groups.items():
            if role is _Role.FUNCTION and not self._into_definitions:  # A factory owns what it closes over.
                held += [function.__closure__ for function in values]
                continue
            held += (referents := list(filter(gc.is_tracked, gc.get_referents(*values))))
            if not self._into_definitions:
                self._references += map(id, referents)
            if role in _HELD_IN_CPP:
                held += chain.from_iterable(map(_HELD_IN_CPP[role], values))
        return held


def _by_role(values: list[Any]) -> dict[_Role, list[Any]]:
    kinds = list(map(type, values))
    kinds_of: defaultdict[_Role, set[type]] = defaultdict(set)
    for kind in dict.fromkeys(kinds):
        kinds_of[_role_of(kind)].add(kind)
    return {role: list(compress(values, map(own.__contains__, kinds))) for role, own in kinds_of.items()}


def _global_roots() -> Iterator[list[tuple[str, Any]]]:
    """Named roots: first the user's globals, then the libraries', then the locals of other threads."""
    own: list[tuple[str, Any]] = []
    libraries: list[tuple[str, Any]] = []
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or _is_under(name, (*_TEST_RUNNER, *_COMPILER)):
            continue
        names = object.__getattribute__(module, "__dict__")
        file = names.get("__file__")
        is_own = isinstance(file, str) and origin_of(file) == "user" and "-packages" not in file
        (own if is_own else libraries).extend(
            (f"{name}.{key}", value)
            for key, value in list(names.items())
            if type(value) not in _LEAVES and not str(key).startswith(_COMPILER_GLOBALS)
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

    def name(self, address: int) -> str:
        root, path = self._walk.path_to(self.tensors[address])
        return self._names.get(id(root), f"a {type(root).__name__}") + path
