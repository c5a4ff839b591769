"""The uses of undefined bytes that are no operator: `tolist()`, and an optimizer's step."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pytest_gpucheck.device.simulator import shadow
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    from pytest_gpucheck.device.feed import Feed


def _tolist(original: Any, tensor: torch.Tensor) -> Any:
    """Its download is a copy like any other, except that Python reads all of it."""
    __tracebackhide__ = True
    shadow.read_downloads(1)
    try:
        return original(tensor)
    finally:
        shadow.read_downloads(-1)


def _parts(tensor: Any) -> Iterator[torch.Tensor]:
    """A wrapper, such as a DTensor, has its bytes in other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield tensor


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups if shadow.has_any() else []
    return [part for group in groups for one in group["params"] for part in _parts(one)]


class _Steps:
    """Bytes that were undefined before the step, such as a padded table's last rows, are not its doing."""

    def __init__(self) -> None:
        self._before: weakref.WeakKeyDictionary[Optimizer, dict[int, int]] = weakref.WeakKeyDictionary()

    def begin(self, optimizer: Optimizer) -> None:
        with torch._C.DisableTorchFunction():
            self._before[optimizer] = {id(one): shadow.count_undefined(one) for one in _parameters(optimizer)}

    def end(self, optimizer: Optimizer) -> None:
        before = self._before.get(optimizer, {})
        with torch._C.DisableTorchFunction():
            for one in _parameters(optimizer):
                if shadow.count_undefined(one) > before.get(id(one), 0):
                    shadow.report_parameter(one, f"{type(optimizer).__name__}.step()")


@contextlib.contextmanager
def installed(feed: Feed) -> Iterator[None]:
    steps = _Steps()

    def before_step(optimizer: Optimizer, *unused: object) -> None:
        if not torch.compiler.is_compiling():
            feed.attempt(steps.begin, optimizer)

    def after_step(optimizer: Optimizer, *unused: object) -> None:
        if not torch.compiler.is_compiling():
            feed.attempt(steps.end, optimizer)

    with Patches() as patches:
        tap = feed.tap.native
        shadow.start(*(ctypes.cast(one, ctypes.c_void_p) for one in (tap.current_site, tap.is_hidden)))
        patches.callback(shadow.stop)
        patches.wrap(torch.Tensor, "tolist", _tolist)
        patches.enter_context(register_optimizer_step_pre_hook(never_compiled(before_step)))
        patches.enter_context(register_optimizer_step_post_hook(never_compiled(after_step)))
        yield
