"""The operators behind SyncBatchNorm, which torch has only for CUDA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.simulator.operators import override


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _spread(per_channel: Tensor, batch: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (batch.dim() - 2))


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_precise(batch), _other_dims(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """`means` and `invstds` have a row for each rank."""
    counts = means.new_full((len(means),), counts) if isinstance(counts, int) else counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variances = torch.where(shares > 0, invstds.pow(-2) - eps + (means - mean).square(), 0)
    variance = (variances * shares).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(torch.lerp(running.to(value.dtype), value, momentum))
    return mean, (variance + eps).rsqrt()


def _normalize(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (batch - _spread(mean, batch)) * _spread(invstd if weight is None else invstd * weight, batch)
    return (result if bias is None else result + _spread(bias, batch)).to(batch.dtype)


def _backward_reduce(
    gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> Any:
    gradient, dims = _precise(gradient), _other_dims(batch)
    total, centred = gradient.sum(dims), (gradient * (batch - _spread(mean, batch))).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def _backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    along_batch = (batch - _spread(mean, batch)) * _spread(invstd.square() * centred / count, batch)
    scale = _spread(invstd if weight is None else invstd * weight, batch)
    return ((gradient - _spread(total / count, batch) - along_batch) * scale).to(batch.dtype)


def install() -> None:
    override("aten::batch_norm_stats", _stats)
    override("aten::batch_norm_gather_stats", _gather_stats)
    override("aten::batch_norm_gather_stats_with_counts", _gather_stats)
    override("aten::batch_norm_elemt", _normalize)
    override("aten::batch_norm_backward_reduce", _backward_reduce)
    override("aten::batch_norm_backward_elemt", _backward)
