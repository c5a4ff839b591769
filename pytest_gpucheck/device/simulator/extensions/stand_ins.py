"""Runs a compiled operator's CPU kernel where we cannot run its CUDA one, and says so."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.simulator.extensions.card import architecture
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.operators import override
from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.instrument.dynamo import never_compiled

_settled: set[str] = set()  # Whatever its CUDA kernel now is, it stays.


def rebuild_advice() -> str:
    target = f"{architecture() / 10:.1f}+PTX"
    return f"Build it with TORCH_CUDA_ARCH_LIST={target} and NVCC_APPEND_FLAGS=-lineinfo"


def _stand_in(name: str, has_cuda_kernel: bool) -> None:
    cause = "has no PTX for this GPU or a static cudart" if has_cuda_kernel else "was built without one"
    gap = (
        f"the CUDA kernel of {name}, since its library {cause}. Its CPU kernel ran instead. "
        f"{rebuild_advice()}"
    )
    native.register_kernels([name])
    on_host: Any = torch.library.get_kernel(name, "CUDA")

    @never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        gaps.note(gap)
        return on_host.call_boxed(C.DispatchKeySet(C.DispatchKey.CUDA), *args, **kwargs)

    override(name, kernel)


def _adopt(names: Iterable[str], keeps_cuda_kernels: bool) -> None:
    for name in set(names) - _settled:
        has_kernel = functools.partial(C._dispatch_has_kernel_for_dispatch_key, name)
        if has_kernel("CPU") and not (keeps_cuda_kernels and has_kernel("CUDA")):
            _stand_in(name, has_kernel("CUDA"))
        _settled.add(name)


@contextlib.contextmanager
def for_new_operators(keeps_cuda_kernels: bool) -> Iterator[None]:
    """Around the loading of a library. An operator with no CUDA kernel always gets its CPU one."""
    known = set(C._dispatch_get_all_op_names())
    yield
    _adopt(set(C._dispatch_get_all_op_names()) - known, keeps_cuda_kernels)


def install() -> None:
    load = type(torch.ops).load_library

    @functools.wraps(load)
    def load_library(ops: Any, path: Any) -> None:
        # Those of a library that uses CUDA are settled by then.
        with for_new_operators(keeps_cuda_kernels=True):
            load(ops, path)

    type(torch.ops).load_library = load_library  # type: ignore[method-assign, assignment]
    _adopt([name for name in C._dispatch_get_all_op_names() if name.startswith("torchvision::")], False)
