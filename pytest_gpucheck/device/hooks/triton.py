"""Launches of Triton kernels that do not run on the simulator's engine, Inductor's included.

A GPU does not tell which bytes a kernel touched, so that is estimated from the kernel's IR and its arguments.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from pytest_gpucheck.device.events import READ, READ_SOME, WRITE, WRITE_SOME
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks import ttir
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows, Observer.hazard)

_PARTLY = {READ: READ_SOME, WRITE: WRITE_SOME}


def tensors_in(arguments: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Looks into tuples, tensor descriptors and reinterpreted tensors."""
    for name, value in arguments:
        if isinstance(value, tuple):
            yield from tensors_in((f"{name}.{index}", member) for index, member in enumerate(value))
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield name, tensor


def _only_describe(numbers: Iterable[object], tensors: Iterable[torch.Tensor]) -> bool:
    """Whether each integer could be a size or a stride, and so none singles out a part of a tensor."""
    known = {0, 1}
    for tensor in tensors:
        known.update(tensor.shape, tensor.stride())
        for sizes in (tensor.shape, tensor.shape[::-1]):
            known.update(itertools.accumulate(sizes, operator.mul))
    return all(number in known for number in numbers if isinstance(number, int))


class Launches:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._tap = feed, feed.tap
        self._compiled: weakref.WeakKeyDictionary[Any, tuple[str, dict[str, Any], str]] = (
            weakref.WeakKeyDictionary()
        )
        self._uses: weakref.WeakKeyDictionary[Any, dict[str, ttir.Use]] = weakref.WeakKeyDictionary()
        self._inductor = threading.local()

    def load(self, original: Any, compiled: Any) -> None:
        """Every way to launch a kernel ends in its launcher, which knows nothing of the kernel."""
        __tracebackhide__ = True
        original(compiled)
        if compiled.run not in self._compiled:
            self._compiled[compiled.run] = compiled.name, compiled.src.signature, compiled.asm.get("ttir", "")

    def launch(self, original: Any, launcher: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        result = original(launcher, *arguments)
        if not getattr(self._inductor, "is_launching", False):
            self._feed.attempt(
                self._launched, launcher, math.prod(arguments[:3]), arguments[3], arguments[9:]
            )
        return result

    def launch_by_inductor(self, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._inductor.is_launching = True
        try:
            result = original(kernel, *args, **kwargs)
        finally:
            self._inductor.is_launching = False
        self._feed.attempt(self._launched_by_inductor, kernel, args, kwargs.get("stream"))
        return result

    def _launched(self, launcher: Any, programs: int, stream: int | None, values: tuple[Any, ...]) -> None:
        if programs <= 0:
            return
        name, signature, text = self._compiled.get(
            launcher, ("that was loaded before the check began", {}, "")
        )
        name = f"Triton kernel {name}"
        try:
            if launcher not in self._uses:
                self._uses[launcher] = ttir.accesses(text)
        except ttir.Untraceable as reason:
            self._feed.not_checked(f"{name} {reason}", Observer.rows)
            return
        tensors = dict(tensors_in(zip(signature, values, strict=False)))
        scalars = (
            value for kind, value in zip(signature.values(), values, strict=False) if kind != "constexpr"
        )
        is_plain, op = _only_describe(scalars, tensors.values()), self._tap.operator_id(name, *tensors)
        with self._tap.as_kernel(torch.cuda.current_device(), stream or 0):
            for index, (argument, tensor) in enumerate(tensors.items()):
                if use := self._uses[launcher].get(argument):
                    is_whole = is_plain and not use.is_indexed and programs * use.most >= tensor.numel()
                    self._touch(use, is_whole, op, index, tensor)

    def _touch(self, use: ttir.Use, is_whole: bool, op: int, index: int, tensor: torch.Tensor) -> None:
        partly = _PARTLY.get(use.kind, use.kind)
        self._tap.touch(use.kind if is_whole else partly, op, index, tensor)
        # A view that is too small for the kernel's tiles gives only the address to start from.
        if use.unmasked > tensor.numel() > 0 or (tensor.numel() == 1 and use.most > 1 and not tensor.dim()):
            item = tensor.element_size()
            rest = tensor.untyped_storage().nbytes() // item - int(tensor.storage_offset())
            if rest > tensor.numel():
                self._tap.touch_part(partly, op, index, tensor, tensor.data_ptr(), [rest], [item])

    def _launched_by_inductor(self, kernel: Any, args: tuple[Any, ...], stream: int | None) -> None:
        pointers = [name for name, kind in kernel.triton_meta["signature"].items() if kind.startswith("*")]
        given = [value for value in args if isinstance(value, torch.Tensor)]
        name = f"Inductor kernel {kernel.inductor_meta.get('kernel_name', '')}".strip()
        if len(pointers) != len(given):
            self._feed.not_checked(
                f"{name} takes arguments that we cannot match with its signature", Observer.rows
            )
            return
        op = self._tap.operator_id(name, *pointers)
        with self._tap.as_kernel(torch.cuda.current_device(), stream or 0):
            for index, (pointer, tensor) in enumerate(zip(pointers, given, strict=True)):
                is_written = (
                    pointer.startswith(("out_ptr", "in_out_ptr")) or pointer in kernel.mutated_arg_names
                )
                self._tap.touch(WRITE if is_written else READ, op, index, tensor)


def install(feed: Feed, patches: Patches) -> None:
    def note_interpreted(arguments: Iterable[tuple[str, Any]]) -> None:
        if any(tensor.is_cuda for _, tensor in tensors_in(arguments)):
            feed.not_checked("TRITON_INTERPRET is set, so Triton ran a kernel on the CPU, out of our sight")

    def interpret(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        feed.attempt(note_interpreted, [("", args), *kwargs.items()])
        return original(kernel, *args, **kwargs)

    def patch(module: str, cls: str, method: str, around: Any) -> None:
        def wrap(found: ModuleType) -> None:
            patches.wrap(getattr(found, cls), method, around)

        patches.after_import(module, wrap)

    patch("triton.runtime.interpreter", "InterpretedFunction", "run", interpret)
    if not feed.simulated:
        launches = Launches(feed)
        patch("triton.compiler.compiler", "CompiledKernel", "_init_handles", launches.load)
        patch("triton.backends.nvidia.driver", "CudaLauncher", "__call__", launches.launch)
        patch(
            "torch._inductor.runtime.triton_heuristics",
            "CachingAutotuner",
            "run",
            launches.launch_by_inductor,
        )
