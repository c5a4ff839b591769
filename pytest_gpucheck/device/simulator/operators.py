"""Gives each operator a CUDA kernel; those that have no fitting CPU kernel are written here."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C, refusal

_libraries: list[torch.library.Library] = []  # A registration lasts as long as its library.


def override(operator: str, kernel: Callable[..., object], key: str = "CUDA") -> None:
    """`operator` is a name such as "aten::add.Tensor"; one that this torch lacks is passed over."""
    namespace, name = operator.split("::")
    packet, _, overload = name.partition(".")
    if not hasattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default"):
        return
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[-1].impl(name, kernel, key, allow_override=True)
    # Torch refuses a second kernel from Python, and ours stand for native ones, which may be overridden.
    torch.library._impls.difference_update(_libraries[-1]._op_impls)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), new


def _rms_norm(*args: Any) -> Any:
    return torch.ops.aten._fused_rms_norm.default.decompose(*args)


def _dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return (values * mask).mul_(0 if p == 1 else 1 / (1 - p)), mask


def _product_in(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, **options: Any) -> Tensor:
        *tensors, dtype = args
        return product(*(tensor.to(dtype) for tensor in tensors), **options)

    return kernel


def _resize_storage(tensor: Tensor, size: int) -> None:
    tensor.untyped_storage().resize_(size)


def _validate_sparse(
    indices: Tensor,
    values: Tensor,
    size: list[int],
    is_coalesced: bool | None = None,
    check_pinning: bool | None = None,
) -> None:
    """To see whether the indices are coalesced, torch would launch a CUDA kernel past the dispatcher."""
    validate = torch.ops.aten._validate_sparse_coo_tensor_args.default
    validate.decompose(indices, values, size, None, check_pinning)
    if is_coalesced:
        validate(indices.cpu(), torch.empty_like(values, device="cpu"), size, True)


def _cudnn_takes_ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: list[int], target_lengths: list[int], blank: int
) -> bool:
    """It matters here because cuDNN's is the only CTC loss with a deterministic backward pass."""
    return (
        torch.backends.cudnn.enabled
        and (blank, log_probs.dtype, targets.dtype, targets.dim()) == (0, torch.float32, torch.int32, 1)
        and (targets.is_cuda or all(length == log_probs.size(0) for length in input_lengths))
        and all(
            0 <= mine <= min(255, most) for mine, most in zip(target_lengths, input_lengths, strict=False)
        )
    )


def _cudnn_ctc_loss(*args: Any) -> Any:
    """The targets stay int32, so that the backward's rule, which is for torch's own int64, does not apply."""
    *inputs, _deterministic, zero_infinity = args
    return torch.ops.aten._ctc_loss.default(*inputs, zero_infinity)


def _never(*args: object) -> bool:
    return False


def _read_rules() -> None:
    """A newer torch may have gained a kernel, so there a refusal makes the test not checked."""
    _, version, rules = (
        Path(__file__).with_name("operator_rules.txt").read_text(encoding="utf-8").split("\n", 2)
    )
    known = ".".join(version.split()[1].split(".")[:2])
    is_newer = TorchVersion(".".join(torch.__version__.split(".")[:2])) > known
    doubt = f"a call that CUDA refuses in torch {known}, and may accept in this newer one"
    native.read_operator_rules(rules, doubt if is_newer else "")


def install() -> None:
    _read_rules()
    native.register_kernels([name for name in C._dispatch_get_all_op_names() if name.startswith("aten::")])
    override("inductor::resize_storage_bytes_", _resize_storage)
    for name in ("aten::bmm.out", "aten::baddbmm.out", "aten::_spsolve"):
        override(name, refusal(f"{name} on compressed sparse tensors"), "SparseCsrCUDA")
    override("aten::native_dropout", _dropout)
    for product in ("mm", "bmm", "addmm", "baddbmm"):
        override(f"aten::{product}.dtype", _product_in(getattr(torch, product)))
        override(f"aten::{product}.dtype_out", _product_in(getattr(torch, product)))
    override("aten::_use_cudnn_ctc_loss", _cudnn_takes_ctc_loss)
    for name in ("cudnn_ctc_loss.Tensor", "miopen_ctc_loss", "miopen_ctc_loss.Tensor"):
        override(f"aten::_use_{name}", _never)
    # Or TransformerEncoder would turn a padded batch into a nested tensor.
    override("aten::_nested_tensor_from_mask_left_aligned", _never)
    for key in ("AutogradCUDA", "CUDA"):  # Autograd records the pieces, so no fused backward is needed.
        override("aten::_thnn_fused_lstm_cell", _lstm_cell, key)
        override("aten::_thnn_fused_gru_cell", _gru_cell, key)
        override("aten::_cudnn_ctc_loss", _cudnn_ctc_loss, key)
        override("aten::_fused_rms_norm", _rms_norm, key)
        override("aten::_validate_sparse_coo_tensor_args", _validate_sparse, key)
