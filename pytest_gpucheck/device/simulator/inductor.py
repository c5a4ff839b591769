"""Lets Inductor compile for the simulated GPU. Its Triton kernels then run on the PTX engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from pytest_gpucheck.device.simulator.patching import C, replace


def configure(config: Any) -> None:
    """Timings mean nothing here, so nothing is compiled only to be timed, and no winner is kept on disk."""
    config.compile_threads = 1  # A worker process would ask NVIDIA's driver for the target.
    config.use_static_cuda_launcher = False
    config.autotune_local_cache = config.shape_padding = False
    config.triton.autotune_pointwise = config.dynamic_scale_rblock = False
    config.max_autotune_gemm_backends = config.max_autotune_conv_backends = "ATEN"


def _empty(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like the binding, it is hidden from modes and from autograd."""
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def keep_our_driver(helpers: ModuleType) -> None:
    """Each generated kernel would switch Triton to NVIDIA's."""
    replace(helpers, "set_driver_to_gpu", lambda: None)


def _run_once(benchmarker: object, trial: Callable[[], object], **options: Any) -> float | list[float]:
    trial()
    quantiles = options.get("quantiles")
    return [1.0] * len(quantiles) if quantiles else 1.0


def time_nothing(benchmarking: ModuleType) -> None:
    """Each candidate runs once and takes the same time, so the first one wins."""
    for kind in vars(benchmarking).values():
        if isinstance(kind, type) and issubclass(kind, benchmarking.Benchmarker):
            kind.benchmark_gpu = kind.benchmark_gpu_with_cuda_graph = _run_once  # type: ignore[attr-defined]


def install() -> dict[str, Callable[[ModuleType], None]]:
    """Returns what is left to do when Inductor's modules are imported."""
    replace(C._dynamo.guards, "_empty_strided_cuda", _empty)
    return {
        "torch._inductor.config": configure,
        "torch._inductor.runtime.triton_helpers": keep_our_driver,
        "torch._inductor.runtime.benchmarking": time_nothing,
    }
