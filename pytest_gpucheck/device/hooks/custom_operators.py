"""From torch 2.14, `torch.library.custom_op` takes a shortcut past the dispatcher, and so past the tap."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    overload: Any = torch._ops.OpOverload
    if not hasattr(overload, "_enable_pyobj_dispatch"):
        return
    for definition in list(torch._library.custom_ops.OPDEFS.values()):
        operator: Any = definition._opoverload
        if operator._is_pyobj_dispatcher_enabled():
            operator._enable_pyobj_dispatch(False)
            patches.callback(operator._enable_pyobj_dispatch, True)
    patches.wrap(overload, "_can_enable_pyobj_dispatch", lambda original, operator: False)
