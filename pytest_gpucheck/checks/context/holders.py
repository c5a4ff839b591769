"""Walks Python's objects to find who holds a block of device memory."""

from __future__ import annotations

import gc
import sys
import threading
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.jit._script import RecursiveScriptModule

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
_LONGEST_PATH = 6


def _is_under(module: object, packages: Iterable[str]) -> bool:
    return isinstance(module, str) and any(f"{module}.".startswith(f"{name}.") for name in packages)


def address_of(value: Any) -> int | None:
    """Of the device block under a tensor or storage."""
    try:
        if issubclass(type(value), torch.Tensor):
            return int(_C._data_address(value) - _offset(value)) if value.is_cuda else None
        if issubclass(type(value), torch.UntypedStorage) and value.device.type == "cuda":
            return int(value.data_ptr())
    except (RuntimeError, NotImplementedError):  # Sparse tensors and wrappers have no storage.
        pass
    return None


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset() * tensor.element_size())


def _is_node(kind: type) -> bool:
    return any("next_functions" in vars(base) for base in kind.__mro__)


def _held_in_cpp(value: Any) -> list[Any]:
    """References that the garbage collector does not know of."""
    kind = type(value)
    try:
        if issubclass(kind, torch.Tensor):
            gradient = value.grad if value.is_leaf or value.retains_grad else None
            parts = [value._values(), value._indices()] if value.is_sparse else []
            return [gradient, value.grad_fn, *parts]
        if issubclass(kind, RecursiveScriptModule):
            return [*value.parameters(), *value.buffers()]
        held = [node for node, _ in value.next_functions]
        for name in dir(kind):
            if name.startswith("_raw_saved_"):  # Unlike `_saved_*`, these run none of the user's hooks.
                saved = getattr(value, name)
                held += [item.data for item in (saved if isinstance(saved, tuple) else [saved]) if item]
        return [*held, getattr(value, "variable", None)]
    except (RuntimeError, AttributeError):  # Saved tensors that a backward pass has freed.
        return []


class Walk:
    """Breadth first. It never enters a module or pytest's own objects, or everything would be reachable."""

    def __init__(self, *, into_definitions: bool) -> None:
        self.references: Counter[int] = Counter()  # Among the objects visited.
        self.visited: dict[int, tuple[Any, int | None]] = {}  # By id: the object, and the id of its holder.
        self._into_definitions = into_definitions
        self._queue: deque[Any] = deque()
        self._kinds: dict[type, tuple[bool, bool]] = {}
        self._module_globals: set[int] = set()
        if into_definitions:
            modules = [
                module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
            ]
            self._module_globals = {id(object.__getattribute__(module, "__dict__")) for module in modules}

    def add(self, roots: Iterable[Any], holder: int | None = None) -> None:
        for value in roots:
            if type(value) not in _LEAVES and id(value) not in self.visited:
                self.visited[id(value)] = (value, holder)
                self._queue.append(value)

    def find(self, addresses: Collection[int], steps: int = sys.maxsize) -> dict[int, Any]:
        """The tensors on those blocks. A later call goes on from where this one has stopped."""
        found: dict[int, Any] = {}
        with torch._C.DisableTorchFunction():
            while self._queue and steps and len(found) < len(addresses):
                steps -= 1
                value = self._queue.popleft()
                if (address := address_of(value)) and address in addresses:
                    found.setdefault(address, value)
                self.add(self._held_by(value), id(value))
        return found

    def _held_by(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind not in self._kinds:
            is_wall = issubclass(kind, ModuleType) or _is_under(
                kind.__dict__.get("__module__"), (*_TEST_RUNNER, *_COMPILER[:2])
            )
            is_wall &= not issubclass(kind, torch.nn.Module)
            has_more = issubclass(kind, torch.Tensor | RecursiveScriptModule) or _is_node(kind)
            self._kinds[kind] = (is_wall, has_more)
        is_wall, has_more = self._kinds[kind]
        if is_wall or id(value) in self._module_globals:
            return []
        if not self._into_definitions:
            if kind is FunctionType:  # A factory owns what it closes over.
                return [value.__closure__, value.__dict__]
            if issubclass(kind, type) or kind is FrameType:
                return []
        held = gc.get_referents(value)
        self.references.update(map(id, held))
        return [*held, *_held_in_cpp(value)] if has_more else held

    def held_from_outside(self) -> list[Any]:
        """As the collector does: what has more references than the visited objects account for."""
        # Besides those: the entry in `visited`, the loop's variable and the argument.
        return [
            value
            for key, (value, _) in self.visited.items()
            if sys.getrefcount(value) > self.references[key] + 3
            and not (issubclass(type(value), torch.Tensor) and value._use_count() > 1)
        ]

    def path_to(self, value: Any) -> tuple[Any, str]:
        """The root that leads to a value, and the attributes and items on the way."""
        steps: list[str] = []
        while (holder_id := self.visited[id(value)][1]) is not None:
            holder, outer = self.visited[holder_id]
            steps.append(_step(holder, value, outer and self.visited[outer][0]))
            value = holder
        steps = [step for step in reversed(steps) if step]
        return value, "".join(steps if len(steps) <= _LONGEST_PATH else [*steps[: _LONGEST_PATH - 1], " ..."])


def _step(holder: Any, value: Any, outer: Any) -> str:
    kind = type(holder)
    if issubclass(kind, dict):
        key = next((key for key, item in dict.items(holder) if item is value), None)
        if key is None:
            return " (a key)"
        is_namespace = isinstance(key, str) and not issubclass(type(outer), dict | list | tuple | type(None))
        if is_namespace and key.isidentifier() and not isinstance(outer, CellType):
            return "" if key in ("_modules", "_parameters", "_buffers") else f".{key}"
        if isinstance(key, str) and issubclass(type(outer), dict) and _is_module_table(holder, outer):
            return f".{key}"
        return f"[{key!r:.30}]" if type(key) in (str, int) else "[...]"
    if kind in (list, deque):
        return f"[{next(index for index, item in enumerate(holder) if item is value)}]"
    if kind is FunctionType and type(value) is tuple:
        return " (its closure)" if value is holder.__closure__ else " (a default argument)"
    if kind.__name__ == "_lru_cache_wrapper":
        return " (its cache)"
    if issubclass(kind, torch.Tensor):
        return (
            ".grad_fn" if _is_node(type(value)) else ".grad" if issubclass(type(value), torch.Tensor) else ""
        )
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return ""
    return next((f".{name}" for name, item in attributes.items() if item is value), "")


def _is_module_table(table: dict[Any, Any], attributes: dict[Any, Any]) -> bool:
    return any(attributes.get(name) is table for name in ("_modules", "_parameters", "_buffers"))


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


def name_holders(addresses: Collection[int]) -> dict[int, str]:
    """For the blocks that some global leads to."""
    walk = Walk(into_definitions=True)
    names: dict[int, str] = {}
    holders: dict[int, str] = {}
    for roots in _global_roots():
        names |= {id(value): name for name, value in reversed(roots) if id(value) not in names}
        walk.add(value for _, value in roots)
        for address, tensor in walk.find(set(addresses) - holders.keys()).items():
            root, path = walk.path_to(tensor)
            holders[address] = names.get(id(root), type(root).__name__) + path
        if len(holders) == len(addresses):
            break
    return holders
