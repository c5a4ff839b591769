"""cuDNN runs a GPU's RNNs, and refuses three kinds of backward pass that the CPU's kernels allow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_gpucheck.device.simulator.patching import C

_NO_SECOND_DERIVATIVE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for "
    "CuDNN RNNs due to limitations in the CuDNN API. To run double backwards, please disable the CuDNN "
    "backend temporarily while running the forward pass of your RNN. For example: \n"
    "with torch.backends.cudnn.flags(enabled=False):\n    output = model(inputs)"
)
_NO_BATCHES = "Batching rule not implemented for aten::_cudnn_rnn_backward. We could not generate a fallback."


def _is_surely_cudnns(args: tuple[Any, ...]) -> bool:
    tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
    return (
        all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        and not C._are_functorch_transforms_active()
        and not C._is_tracing()
        and torch.backends.cudnn.enabled
        and tensors[0].is_cuda
        and tensors[0].dtype in (torch.float16, torch.float32, torch.float64)
        and tensors[0].numel() > 0
    )


def _check_backward(is_training: bool, gradients: tuple[Tensor | None, ...]) -> None:
    __tracebackhide__ = True
    for gradient in gradients:
        if gradient is None:
            continue
        if C._functorch.is_batchedtensor(gradient) or C._functorch.is_legacy_batchedtensor(gradient):
            raise RuntimeError(_NO_BATCHES)
        if not is_training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _refuse_second_derivative(gradient: Tensor | None) -> None:
    __tracebackhide__ = True
    if gradient is not None:
        raise NotImplementedError(_NO_SECOND_DERIVATIVE)


def _hooked(hook: Callable[..., Any], tensor: Tensor | None) -> Tensor | None:
    """An alias, so that the hook sees only this use of the tensor."""
    if tensor is not None and tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(hook)  # type: ignore[no-untyped-call]
    return tensor


def _as_on_cudnn(name: str) -> Callable[..., Any]:
    original = getattr(torch._VF, name)

    def run(*args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if (
            torch.compiler.is_compiling()
            or options
            or not (torch.is_grad_enabled() and _is_surely_cudnns(args))
        ):
            return original(*args, **options)
        is_packed = isinstance(args[3], list | tuple)
        only_once = functools.partial(_hooked, _refuse_second_derivative)
        results = original(*tree_map_only(Tensor, functools.partial(_hooked, only_once), args))
        for result in results:
            if result.grad_fn:
                result.grad_fn.register_prehook(functools.partial(_check_backward, args[6 + is_packed]))
        return results

    _register_builtin(run, f"aten::{name}")  # type: ignore[no-untyped-call]  # For TorchScript.
    return run


def install() -> None:
    """Not at the dispatcher, where a kernel of ours would replace the decompositions that export uses."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, _as_on_cudnn(name))
