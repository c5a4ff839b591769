"""Launches of compiled Triton kernels, Inductor's included. Each is an access to whole arguments."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from pytest_gpucheck.device.events import READ, WRITE
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks import ttir
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def tensors_in(arguments: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Looks into tuples, tensor descriptors and reinterpreted tensors."""
    for name, value in arguments:
        if isinstance(value, tuple):
            yield from tensors_in((f"{name}.{index}", member) for index, member in enumerate(value))
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield name, tensor


def install(feed: Feed, patches: Patches) -> None:
    if feed.simulated:  # There, every kernel is interpreted.
        return
    tap = feed.tap
    kinds_of: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()

    def touch(name: str, tensors: dict[str, torch.Tensor], kinds: dict[str, int]) -> None:
        op = tap.operator_id(name, *tensors)
        for index, (argument, tensor) in enumerate(tensors.items()):
            if argument in kinds and tensor.is_cuda:
                tap.touch(kinds[argument], op, index, tensor)

    def launched(function: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = f"Triton kernel {function.fn.__name__}"
        try:
            if compiled not in kinds_of:
                kinds_of[compiled] = ttir.accesses(compiled.asm.get("ttir", ""))
        except ttir.Untraceable as reason:
            feed.not_checked(f"{name} {reason}")
            return
        arguments = [*zip(function.arg_names, args, strict=False), *kwargs.items()]
        touch(name, dict(tensors_in(arguments)), kinds_of[compiled])

    def run_kernel(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        compiled = original(function, *args, **kwargs)
        if compiled is not None and not kwargs.get("warmup"):
            feed.attempt(launched, function, compiled, args, kwargs)
        return compiled

    def launched_by_inductor(kernel: Any, args: tuple[Any, ...]) -> None:
        pointers = [name for name, kind in kernel.triton_meta["signature"].items() if kind.startswith("*")]
        given = [value for value in args if isinstance(value, torch.Tensor)]
        name = f"Inductor kernel {kernel.inductor_meta.get('kernel_name', '')}".strip()
        if len(pointers) != len(given):
            feed.not_checked(f"{name} takes arguments that we cannot match with its signature")
            return
        written = {
            p for p in pointers if p.startswith(("out_ptr", "in_out_ptr")) or p in kernel.mutated_arg_names
        }
        touch(
            name,
            dict(zip(pointers, given, strict=True)),
            {p: WRITE if p in written else READ for p in pointers},
        )

    def run_inductor_kernel(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = original(kernel, *args, **kwargs)
        feed.attempt(launched_by_inductor, kernel, args)
        return result

    def patch(cls: str, around: Any, module: ModuleType) -> None:
        patches.wrap(getattr(module, cls), "run", around)

    patches.after_import("triton.runtime.jit", functools.partial(patch, "JITFunction", run_kernel))
    patches.after_import(
        "torch._inductor.runtime.triton_heuristics",
        functools.partial(patch, "CachingAutotuner", run_inductor_kernel),
    )
