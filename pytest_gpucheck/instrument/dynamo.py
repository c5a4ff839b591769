"""Keeps `torch.compile` out of our own functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function, *, callees: bool = False) -> Function:
    """Dynamo compiles each frame that starts inside a compiled region, unless it is torch's own.

    Unlike `torch.compiler.disable`, this adds no wrapper and does not import Dynamo, which takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
