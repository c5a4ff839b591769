"""Wraps methods of torch's `ProcessGroup` and `Work`."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

_CALL = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|gather|scatter|broadcast|barrier|send|recv)\w*")


def call_names(cls: type) -> list[str]:
    """Those of its methods that communicate."""
    return list(filter(_CALL.fullmatch, vars(cls)))


def wait_holds_host(*args: Any, **kwargs: Any) -> bool:
    """From the arguments of `Work.wait`."""
    flag = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return bool(args[0] if args else kwargs.get("timeout")) or flag.lower() in ("1", "y", "yes", "t", "true")


class _Watched:
    """A subclass keeps the original: pybind11 would take a Python function for its override, and recurse."""

    def __init__(self, cls: type, original: Any, around: Callable[..., Any]) -> None:
        self._cls, self._original, self._around = cls, original, around

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        original = self._original.__get__(instance, owner)
        if type(instance) is not self._cls:
            return original
        # DeepSpeed, for one, asks `work.wait` for its name.
        return functools.update_wrapper(functools.partial(self._around, original, instance), original)


def watch(patches: Patches, cls: type, name: str, around: Callable[..., Any]) -> None:
    """`around` is called with the bound original, the instance, and then the caller's arguments."""
    original = vars(cls)[name]
    never_compiled(_Watched.__get__)
    never_compiled(getattr(around, "func", around), callees=True)
    patches.callback(setattr, cls, name, original)
    setattr(cls, name, _Watched(cls, original, around))
