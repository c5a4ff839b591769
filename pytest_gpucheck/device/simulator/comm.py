"""The copies behind `DataParallel` and `torch.cuda.comm`, which a CUDA build makes in C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.simulator.patching import cuda, replace, replace_bindings


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    scattered = []
    for chunk, device, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with cuda.stream(stream):
            scattered.append(chunk.to(device, non_blocking=True))
    return scattered


def _scatter_out(tensor: Tensor, outputs: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split([output.size(dim) for output in outputs], dim)
    for chunk, output, stream in zip(chunks, outputs, streams or [None] * len(outputs), strict=True):
        with cuda.stream(stream):
            output.copy_(chunk, non_blocking=True)
    return list(outputs)


def _gather_out(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    start = 0
    for tensor in tensors:
        output.narrow(dim, start, tensor.size(dim)).copy_(tensor, non_blocking=output.is_cuda)
        start += tensor.size(dim)
    return output


def _gather(tensors: Sequence[Tensor], dim: int, device: int | None) -> Tensor:
    target = "cpu" if device == -1 else "cuda" if device is None else f"cuda:{device}"
    return torch.cat([tensor.to(target) for tensor in tensors], dim)


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[Any]:
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def install() -> None:
    replace(cuda.nccl, "is_available", lambda tensors: False)
    replace_bindings(
        {
            "_scatter": _scatter,
            "_scatter_out": _scatter_out,
            "_gather": _gather,
            "_gather_out": _gather_out,
            "_broadcast": lambda tensor, devices: [
                tensor.to(device, non_blocking=True) for device in devices
            ],
            "_broadcast_out": lambda tensor, outputs: [
                out.copy_(tensor, non_blocking=True) for out in outputs
            ],
            "_broadcast_coalesced": _broadcast_coalesced,
        }
    )
