"""Finds a test's tensors by name through torch's global hooks, so that the test needs no change."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils._python_dispatch import _disable_current_modes

from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches


class Listener(Protocol):
    def on_outermost(self, module: torch.nn.Module) -> None: ...
    def on_activation(self, kind: str, module: torch.nn.Module, value: object) -> None: ...
    def on_gradients(self, optimizer: torch.optim.Optimizer) -> None: ...
    def on_step(self) -> None: ...


class Hooks:
    def __init__(self, listener: Listener, guard: Callable[..., None]) -> None:
        self._listener = listener
        self._guard = guard
        self._thread = threading.local()

    def install(self, patches: Patches) -> None:
        handles = [
            module_hooks.register_module_forward_pre_hook(self._before_forward),
            module_hooks.register_module_forward_hook(self._after_forward, always_call=True),
            optimizer_hooks.register_optimizer_step_pre_hook(self._before_step),
            optimizer_hooks.register_optimizer_step_post_hook(self._after_step),
        ]

        def has_other_hooks() -> bool:
            """A compiled module warns about global hooks, and under -W error that would fail the test."""
            tables = (module_hooks._global_forward_pre_hooks, module_hooks._global_forward_hooks)
            backward = module_hooks._global_backward_pre_hooks or module_hooks._global_backward_hooks
            return bool(backward) or sum(map(len, tables)) > 2

        patches.replace(module_hooks, "_has_any_global_hook", has_other_hooks)
        for handle in handles:
            patches.callback(handle.remove)

    # Dynamo traces these four, and must find nothing in them.

    def _before_forward(self, module: torch.nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._guard(self._enter, module, inputs)

    def _after_forward(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            self._guard(self._leave, module, output)

    def _before_step(self, optimizer: torch.optim.Optimizer, arguments: Any, named: Any) -> None:
        if not torch.compiler.is_compiling() and not _has_closure(arguments, named) and not _is_inner_step():
            self._guard(self._listener.on_gradients, optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, arguments: Any, named: Any) -> None:
        if not torch.compiler.is_compiling() and not _is_inner_step():
            if _has_closure(arguments, named):  # Its gradients did not exist before the step.
                self._guard(self._listener.on_gradients, optimizer)
            self._guard(self._listener.on_step)

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        if _is_compiled_graph(module):
            return
        running = vars(self._thread).setdefault("running", [])
        running.append(id(module))
        if torch._C._current_autograd_node() is None:  # Else a checkpoint repeats its forward.
            if len(running) == 1:
                self._listener.on_outermost(module)
            self._listener.on_activation("input", module, inputs)

    def _leave(self, module: torch.nn.Module, output: object) -> None:
        running = vars(self._thread).setdefault("running", [])
        if id(module) in running:
            while running.pop() != id(module):
                pass
        if torch._C._current_autograd_node() is None:
            self._listener.on_activation("output", module, output)


def _is_compiled_graph(module: torch.nn.Module) -> bool:
    """Some backends call Dynamo's graph as a module, but it is none of the user's."""
    return "compile_subgraph_reason" in vars(module)


def _has_closure(arguments: tuple[Any, ...], named: Mapping[str, Any]) -> bool:
    return any(callable(value) for value in (*arguments[1:], named.get("closure")))


def _is_inner_step() -> bool:
    """An optimizer that extends or wraps another runs the hooks twice for one step."""
    wrapper = sys._getframe(2)
    frame = wrapper.f_back
    while frame and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None


for _hook in (Hooks._before_forward, Hooks._after_forward, Hooks._before_step, Hooks._after_step):
    never_compiled(_hook, callees=True)


def plain_name(name: str) -> str:
    """Without the part that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


class Unreadable(Exception):
    """The message says why."""


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """A copy, which neither the other checks nor the test's own modes see being made."""
    with (
        unobserved(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
    ):
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's shard on this rank.
        if (
            tensor.is_meta
            or tensor.is_nested
            or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        ):
            raise Unreadable("it is a meta tensor, a nested one or a subclass")
        if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise Unreadable("its storage has been freed")
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unreadable("a CUDA graph is being captured")
        with _sync_allowed() if tensor.is_cuda else contextlib.nullcontext():
            host = tensor.detach().to("cpu", copy=True)
        host = host.dequantize() if host.is_quantized else host.to_dense()
        if host.is_floating_point() and host.dtype not in (torch.float16, torch.float32, torch.float64):
            host = host.float()
        return host.contiguous().numpy(force=True)


@contextlib.contextmanager
def _sync_allowed() -> Iterator[None]:
    if mode := torch.cuda.get_sync_debug_mode():
        torch._C._cuda_set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch._C._cuda_set_sync_debug_mode(mode)
