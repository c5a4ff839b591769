"""Lends the line that calls backward() to the autograd engine's threads, which have no frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    from pytest_gpucheck.checks.races.watcher import Watcher


def install(watcher: Watcher, patches: Patches) -> None:
    native = watcher.tap.native

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outer_site = native.enter_backward()
        try:
            return original(*args, **kwargs)
        finally:
            native.leave_backward(outer_site)

    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
