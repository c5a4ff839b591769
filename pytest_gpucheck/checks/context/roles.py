"""How a walk of Python's objects treats each kind, and what the garbage collector cannot see them hold."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.jit._script import RecursiveScriptModule

LEAVES = frozenset([str, bytes, int, float, bool, complex, type(None), CodeType, torch.dtype, torch.device])
TEST_RUNNER = ("_pytest", "pytest", "pluggy", "xdist", "execnet", "pytest_gpucheck")
# What the compiler caches is a library's workspace, as are the names that it adds to the user's modules.
COMPILER = (
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "torch._subclasses",
    "torch.fx",
    "triton",
)


def is_under(module: object, packages: Iterable[str]) -> bool:
    return isinstance(module, str) and any(f"{module}.".startswith(f"{name}.") for name in packages)


def _is_node(kind: type) -> bool:
    """Autograd's nodes share no base class."""
    return any("next_functions" in vars(base) for base in kind.__mro__)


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


class Role(enum.IntEnum):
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
def role_of(kind: type) -> Role:
    if kind in (dict, OrderedDict, set, list, tuple):
        return Role.COLLECTION
    if kind in LEAVES or issubclass(kind, ModuleType):
        return Role.WALL
    if is_under(kind.__dict__.get("__module__"), (*TEST_RUNNER, *COMPILER[:2])):
        return Role.CONTAINER if issubclass(kind, torch.nn.Module) else Role.WALL
    roles: dict[Any, Role] = {
        torch.Tensor: Role.TENSOR,
        torch.UntypedStorage: Role.STORAGE,
        RecursiveScriptModule: Role.SCRIPT,
        FunctionType: Role.FUNCTION,
        type: Role.DEFINITION,
        FrameType: Role.DEFINITION,
    }
    found = next((roles[base] for base in kind.__mro__ if base in roles), None)
    return found or (Role.NODE if _is_node(kind) else Role.CONTAINER)


HELD_IN_CPP: dict[Role, Callable[[Any], list[Any]]] = {
    Role.TENSOR: _held_by_tensor,
    Role.NODE: _held_by_node,
    Role.SCRIPT: _held_by_script,
}
