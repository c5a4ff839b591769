"""Lends the line that calls backward() to the autograd engine's threads, which have no frames."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (
    Observer.rows,
    Observer.distributed,
)


def install(feed: Feed, patches: Patches) -> None:
    native = feed.tap.native

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outer_site = native.enter_backward()
        try:
            return original(*args, **kwargs)
        finally:
            native.leave_backward(outer_site)

    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
