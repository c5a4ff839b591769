"""Direct calls of FlashAttention's and the memory-efficient kernel, as `varlen_attn` makes them.

Their tensors are laid out as batch, position, head. The work here is in float32, as batch, head, position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.operators import override
from pytest_gpucheck.device.simulator.patching import C

_FROM_TOP_LEFT = 1  # Of the efficient kernel's kinds of mask. 0 is none, and 2 is from the bottom right.


class _Sequences:
    """A batch, or one run of sequences with the `bounds` between them. The host reads no length."""

    def __init__(self, tensor: Tensor, bounds: Tensor | None, longest: int | None) -> None:
        self._bounds = bounds = None if bounds is None else bounds.long()
        self._shape = tensor.shape[:-2]
        self.longest = tensor.size(1) if bounds is None else longest or tensor.size(-3)
        self.places = torch.arange(self.longest, device=tensor.device)
        self.lengths = (
            self.places.new_full((1, 1), self.longest) if bounds is None else bounds.diff()[:, None]
        )
        self.exists = self.places < self.lengths

    def padded(self, tensor: Tensor) -> Tensor:
        if self._bounds is not None:
            rows = torch.where(self.exists, self._bounds[:-1, None] + self.places, 0)
            tensor = tensor.flatten(0, -3)[rows].masked_fill(~self.exists[..., None, None], 0)
        return tensor.transpose(1, 2).float()

    def as_given(self, padded: Tensor, dtype: torch.dtype) -> Tensor:
        tensor = padded.transpose(1, 2)
        if self._bounds is not None:
            rows = torch.arange(self._shape.numel(), device=padded.device).view(self._shape)
            owners = torch.searchsorted(self._bounds[1:-1], rows, right=True)
            tensor = tensor[owners, (rows - self._bounds[owners]).clamp(0, self.longest - 1)]
        return tensor.to(dtype).contiguous()


class _Attention:
    def __init__(self, tensors: tuple[Tensor, ...], bounds: tuple[Any, ...], scale: float | None) -> None:
        """Takes the query, key and value; and the bounds of queries and of keys, then the longest of each."""
        query, key, value = tensors
        self.rows, self.columns = _Sequences(query, *bounds[::2]), _Sequences(key, *bounds[1::2])
        self.dtype, self.group = query.dtype, query.size(-2) // key.size(-2)
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        self.query = self.rows.padded(query)
        self.key, self.value = (self.columns.padded(x).repeat_interleave(self.group, 1) for x in (key, value))
        self.scores = self.query @ self.key.mT * self.scale
        self._keep(self.rows.exists[..., None] & self.columns.exists[:, None])

    def limit(self, left: int | None, right: int | None, from_bottom: bool = True) -> None:
        """How far from the diagonal a query sees. None, or a negative number, sets no limit."""
        diagonal = self.rows.places + (self.columns.lengths - self.rows.lengths) * from_bottom
        ahead = self.columns.places - diagonal[..., None]
        for distance, most in ((-ahead, left), (ahead, right)):
            if most is not None and most >= 0:
                self._keep(distance <= most)

    def _keep(self, seen: Tensor) -> None:
        self.scores = self.scores.masked_fill(~seen[:, None], -torch.inf)

    def _weights(self, log_sums: Tensor) -> Tensor:
        return (self.scores - log_sums[..., None]).exp().masked_fill(self.scores.isneginf(), 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        log_sums = self.scores.logsumexp(-1)
        return self.rows.as_given(self._weights(log_sums) @ self.value, self.dtype), log_sums

    def backward(self, gradient: Tensor, output: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        """The gradients of query, key, value and scores. Ring attention gives the sums of all parts."""
        gradient, weights = self.rows.padded(gradient), self._weights(log_sums)
        of_scores = weights * (gradient @ self.value.mT - (gradient * self.rows.padded(output)).sum(-1, True))
        shared = of_scores.mT @ self.query * self.scale, weights.mT @ gradient
        return (
            self.rows.as_given(of_scores @ self.key * self.scale, self.dtype),
            *(self.columns.as_given(x.unflatten(1, (-1, self.group)).sum(2), self.dtype) for x in shared),
            of_scores.to(self.dtype),
        )


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise NotSimulated(f"{name} in a direct call of a fused attention kernel")


def _is_ampere(tensor: Tensor) -> bool:
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def _flash(
    tensors: tuple[Tensor, ...],
    bounds: tuple[Any, ...],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **others: object,
) -> _Attention:
    if not _is_ampere(tensors[0]):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if tensors[0].dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    _refuse(dropout=dropout_p, **others)
    attention = _Attention(tensors, bounds, scale)
    attention.limit(window_size_left, 0 if is_causal else window_size_right)
    return attention


def _flash_forward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    tensors, bounds, (dropout_p, is_causal, return_debug_mask) = args[:3], args[3:7], args[7:]
    attention = _flash(tensors, bounds, dropout_p, is_causal, return_debug_mask=return_debug_mask, **options)
    output, log_sums = attention.forward()
    log_sums = log_sums.masked_fill(log_sums.isneginf(), torch.inf)
    if bounds[0] is not None:
        log_sums = attention.rows.as_given(log_sums[..., None], torch.float32)[..., 0].T.contiguous()
    state, unused = (output.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return output, log_sums, state, unused, output.new_empty(0)


def _flash_backward(gradient: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    tensors, (output, log_sums), bounds = args[:3], args[3:5], args[5:9]
    attention = _flash(tensors, bounds, *args[9:11], **options)
    if bounds[0] is not None:
        log_sums = attention.rows.padded(log_sums.T[..., None])[..., 0]
    return attention.backward(gradient, output, log_sums)[:3]


def _heads_first_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    bounds = None, None, query.size(2), key.size(2)
    output, log_sums, *rest = _flash_forward(
        *tensors, *bounds, dropout_p, is_causal, return_debug_mask, **options
    )
    return output.transpose(1, 2), log_sums, *bounds, *rest


def _heads_first_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradients = _flash_backward(*(x.transpose(1, 2) for x in args[:5]), *args[5:], **options)
    return tuple(x.transpose(1, 2) for x in gradients)


def _efficient(
    tensors: tuple[Tensor, ...],
    bias: Tensor | None,
    bounds: tuple[Any, ...],
    dropout_p: float,
    mask_type: int,
    scale: float | None = None,
    num_splits_key: int | None = None,
    **others: object,
) -> _Attention:
    if tensors[0].dtype not in (torch.float32, torch.float16, *[torch.bfloat16] * _is_ampere(tensors[0])):
        raise RuntimeError("cutlassF: no kernel found to launch!")
    _refuse(dropout=dropout_p, **others)
    attention = _Attention(tensors, bounds, scale)
    if bias is not None:
        attention.scores = attention.scores + bias
    if mask_type:
        attention.limit(None, 0, from_bottom=mask_type != _FROM_TOP_LEFT)
    return attention


def _efficient_forward(*args: Any, **options: Any) -> tuple[Any, ...]:
    tensors, bias, bounds, (dropout_p, mask_type, *keeps_sums) = args[:3], args[3], args[4:8], args[8:]
    attention = _efficient(tensors, bias, bounds, dropout_p, mask_type, **options)
    output, log_sums = attention.forward()
    log_sums = pad(log_sums, (0, -log_sums.size(2) % 32)) if any(keeps_sums) else log_sums[..., :0].clone()
    seed, offset = (torch.zeros((), dtype=torch.long, device="cpu") for _ in range(2))
    return output, log_sums, seed, offset, attention.rows.longest, attention.columns.longest


def _efficient_backward(gradient: Tensor, *args: Any, **options: Any) -> tuple[Tensor | None, ...]:
    tensors, (bias, output), bounds = args[:3], args[3:5], args[5:9]
    log_sums, dropout_p, _seed, _offset, mask_type, wants_bias = args[9:]
    attention = _efficient(tensors, bias, bounds, dropout_p, mask_type, **options)
    *gradients, of_bias = attention.backward(gradient, output, log_sums[..., : attention.rows.longest])
    return *gradients, of_bias if wants_bias else None


def _without_autocast(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **options: Any) -> Any:
        with C._DisableAutocast():
            return kernel(*args, **options)

    return run


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_flash_attention": _heads_first_forward,
        "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
        "_efficient_attention_forward": _efficient_forward,
        "_efficient_attention_backward": _efficient_backward,
    }
    for name, kernel in kernels.items():
        override(f"aten::{name}", _without_autocast(kernel))
