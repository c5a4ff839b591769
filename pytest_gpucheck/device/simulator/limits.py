"""Names what is not simulated, so that it never shows as torch's advice to install a driver."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.simulator.patching import C, cuda, is_replaced, refusal, replace, replace_bindings
from pytest_gpucheck.instrument.build import torch_folder

# By the start of the name of a function in torch._C.
_FEATURES = {
    "_cuda_tunableop": "TunableOp",
    "_cuda_record_untuned": "TunableOp",
    "_cuda_jiterator": "jiterator kernels",
    "_cuda_customAllocator": "pluggable allocators",
    "_cuda_createPythonAllocator": "pluggable allocators",
    "_cuda_changeCurrentAllocator": "pluggable allocators",
    "_gds_": "GPUDirect Storage",
    "_nccl_": "torch.cuda.nccl",
}
_NEEDS_NVML = ("clock_rate", "list_gpu_processes", "memory_usage", "power_draw", "temperature", "utilization")


def _cuda_bindings() -> set[str]:
    """A CPU build lacks them, but for its type stubs."""
    stubs = torch_folder() / "_C" / "__init__.pyi"
    text = stubs.read_text(encoding="utf-8") if stubs.exists() else ""
    names = {*dir(C), *re.findall(r"^def (\w+)", text, re.MULTILINE)}
    return {
        name
        for name in names
        if name.startswith(("_cuda_", *_FEATURES)) and not isinstance(getattr(C, name, None), type)
    }


def _feature_of(binding: str) -> str:
    return next(
        (name for start, name in _FEATURES.items() if binding.startswith(start)), f"torch._C.{binding}"
    )


def _without_device_activity(start: Callable[..., Any]) -> Callable[..., Any]:
    kinds: Any = torch.profiler.ProfilerActivity

    def run(config: Any, activities: set[Any], *args: Any, **kwargs: Any) -> Any:
        if activities == {kinds.CUDA}:
            gaps.note("profiling the device's kernels")
        return start(config, activities - {kinds.CUDA} or {kinds.CPU}, *args, **kwargs)

    return run


def _limit_profiler() -> None:
    """It records the host's side only: CUPTI has no device to watch."""
    autograd: Any = C._autograd
    supported = autograd._supported_activities() | {torch.profiler.ProfilerActivity.CUDA}
    replace(autograd, "_supported_activities", lambda: set(supported))
    for name in ("_prepare_profiler", "_enable_profiler"):
        replace(autograd, name, _without_device_activity(getattr(autograd, name)))


def install() -> None:
    """Comes last: it takes the bindings that no other part has replaced."""
    replace_bindings({name: refusal(_feature_of(name)) for name in _cuda_bindings() if not is_replaced(name)})
    for name in _NEEDS_NVML:
        replace(cuda, name, refusal(f"torch.cuda.{name}"))
    replace(cuda, "_compile_kernel", refusal("kernels compiled with NVRTC"))
    cuda.green_contexts.GreenContext.create = staticmethod(refusal("green contexts"))
    _limit_profiler()
    # Or Hugging Face's libraries download compiled CUDA kernels once they see a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
