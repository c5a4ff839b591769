"""A tensor's address that goes to a kernel which we cannot see, as through ctypes, CuPy or DLPack."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from pytest_gpucheck.device import undefined
from pytest_gpucheck.device.events import UNSEEN
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks.address_uses import is_handed_on
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)

_SEEN_ANYWAY = ("torch", "triton", "pytest_gpucheck")
_LAUNCHERS = ("torch.cuda._utils", "torch._inductor.runtime.compile_tasks")  # These call kernels by ctypes.


@never_compiled
def _is_foreign(caller: FrameType) -> bool:
    if "__name__" not in caller.f_globals and caller.f_back:  # Generated code, such as Triton's binder.
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__"))
    if module.partition(".")[0] in _SEEN_ANYWAY:
        return module.startswith(_LAUNCHERS)
    return caller.f_code.co_name != "__torch_function__"  # It passes on a call that we have seen.


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def expose(owner: torch.Tensor | torch.UntypedStorage) -> None:
        """An address reaches all of its storage."""
        if undefined.exist():
            with torch._C.DisableTorchFunction():
                undefined.written_unseen(
                    owner.untyped_storage() if isinstance(owner, torch.Tensor) else owner
                )

    def taken(owner: torch.Tensor | torch.UntypedStorage, address: int, caller: FrameType) -> None:
        if not (tap.native.is_watched(address) and is_handed_on(caller, "data_ptr")):
            return
        expose(owner)
        op = tap.operator_id("data_ptr()", "self")
        if isinstance(owner, torch.Tensor):
            tap.touch(UNSEEN, op, 0, owner)
        else:
            tap.touch_storage(UNSEEN, op, owner, owner.nbytes())

    def watch_data_ptr(cls: Any) -> None:
        original = cls.data_ptr

        def data_ptr(self: Any) -> Any:
            __tracebackhide__ = True
            address = original(self)
            if feed.listening and type(address) is int and _is_foreign(caller := sys._getframe(1)):
                feed.attempt(taken, self, address, caller)
            return address

        patches.replace(cls, "data_ptr", data_ptr)
        data_ptr._torchdynamo_inline = original  # type: ignore[attr-defined]

    def exported(tensor: torch.Tensor, how: str) -> None:
        expose(tensor)
        tap.touch(UNSEEN, tap.operator_id(how, "self"), 0, tensor, exports=True)

    def dlpack(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        capsule = original(tensor, *args, **kwargs)
        if _is_foreign(sys._getframe(2)):
            feed.attempt(exported, tensor, "DLPack")
        return capsule

    interface: Any = vars(torch.Tensor)["__cuda_array_interface__"]

    @never_compiled
    def array_interface(tensor: torch.Tensor) -> Any:
        __tracebackhide__ = True
        description = interface.fget(tensor)
        if _is_foreign(sys._getframe(1)):
            feed.attempt(exported, tensor, "__cuda_array_interface__")
        return description

    watch_data_ptr(torch.Tensor)
    watch_data_ptr(torch.UntypedStorage)
    patches.wrap(torch.Tensor, "__dlpack__", dlpack)
    patches.callback(setattr, torch.Tensor, "__cuda_array_interface__", interface)
    torch.Tensor.__cuda_array_interface__ = property(array_interface, doc=interface.__doc__)  # type: ignore[method-assign, assignment]
