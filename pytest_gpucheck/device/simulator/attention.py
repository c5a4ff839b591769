"""Fused attention, by the CPU's fused kernel. Like a GPU's, it never holds the whole matrix of scores."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.operators import override
from pytest_gpucheck.device.simulator.patching import C, replace_bindings

_aten: Any = torch.ops.aten


def _sequence_major(tensor: Tensor) -> Tensor:
    """The layout that a GPU's kernel returns, on which a later `view` can depend."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_sums: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout_p:
        raise NotSimulated("dropout in a direct call of a fused attention kernel")
    output, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu.default(
        query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    log_sums = (
        pad(log_sums, (0, -query.size(2) % 32)).contiguous() if keeps_sums else log_sums[..., :0].clone()
    )
    seed, offset = (torch.empty((), dtype=torch.long, device="cpu") for _ in range(2))
    return _sequence_major(output), log_sums, seed, offset


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if bias is not None and wanted[3]:
        raise NotSimulated("the bias's gradient in a direct call of a fused attention kernel")
    log_sums = _sequence_major(log_sums[..., : query.size(2)])
    gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        gradient, query, key, value, output, log_sums, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    return (*map(_sequence_major, gradients), None)


def _asks_about(backend: Any) -> Callable[..., bool]:
    def can_use(call: Any, debug: bool = False) -> bool:
        tensors = [
            tensor for tensor in (call.query, call.key, call.value, call.attn_mask) if tensor is not None
        ]
        return bool(
            native.attention_fits(int(backend), [tensor._cdata for tensor in tensors], call.is_causal)
        )

    return can_use


def _unless_it_is_required(call: Any, debug: bool = False) -> bool:
    if call.query.is_nested and not C._get_math_sdp_enabled():
        raise NotSimulated("fused attention on jagged tensors")
    return False


def keep_to_the_public_function(module: ModuleType) -> None:
    """Told that a fused kernel fits, these parts of torch would call it directly."""
    for kind in ("flash", "efficient", "cudnn"):
        setattr(module, f"can_use_{kind}_attention", _unless_it_is_required)


def install() -> None:
    replace_bindings(
        {
            "_is_flash_attention_available": lambda: True,
            "_can_use_flash_attention": _asks_about(C._SDPBackend.FLASH_ATTENTION),
            "_can_use_mem_efficient_attention": _asks_about(C._SDPBackend.EFFICIENT_ATTENTION),
            "_can_use_cudnn_attention": _asks_about(C._SDPBackend.CUDNN_ATTENTION),
        }
    )
    override("aten::_scaled_dot_product_efficient_attention", _forward)
    override("aten::_scaled_dot_product_efficient_attention_backward", _backward)
