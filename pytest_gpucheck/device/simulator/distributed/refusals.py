"""What NCCL and gloo refuse whatever the sizes, in their own words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.distributed.arguments import KINDS

NOT_IN_NCCL = ("allgather_coalesced_", "recv_any_source_")
# The dtypes that NCCL lacks, with their names in C++.
_LACKING = {
    "int16": "Short",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
    "float8_e8m0fnu": "Float8_e8m0fnu",
    "float4_e2m1fn_x2": "Float4_e2m1fn_x2",
}
_COMPLEX = {"complex32": "ComplexHalf", "complex64": "ComplexFloat", "complex128": "ComplexDouble"}
_VIEW_AS_REAL = ("all_reduce", "broadcast", "reduce", "reduce_scatter")
_MADE_OF_SENDS = ("gather", "scatter", "all_to_all")
_ONLY_COPY_ON_ONE_RANK = ("scatter", "reduce_scatter")


def check_for_nccl(name: str, tensors: Sequence[Tensor], device: torch.device, backend: Any) -> None:
    __tracebackhide__ = True
    if name in NOT_IN_NCCL:
        raise RuntimeError(f"ProcessGroupNCCL does not support {name.rstrip('_')}")
    if (bound := backend.bound_device_id) and bound != device:
        raise torch.distributed.DistBackendError(
            "Attempt to perform collective on tensor not on device passed to init_process_group"
        )
    kind = KINDS[name]
    if kind in _ONLY_COPY_ON_ONE_RANK and backend.size() == 1:
        return
    for tensor in tensors:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not (lacking := _LACKING.get(dtype) or (kind not in _VIEW_AS_REAL and _COMPLEX.get(dtype))):
            continue
        if kind not in _MADE_OF_SENDS:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {lacking}")
        if tensor.numel():
            raise RuntimeError(f"Unconvertible NCCL type {lacking}")


def check_for_gloo(name: str) -> None:
    if name in ("send", "recv_", "recv_any_source_"):
        raise RuntimeError("Bad address: gloo sends and receives only tensors that are on the CPU")
