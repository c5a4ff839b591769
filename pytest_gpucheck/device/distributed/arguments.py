"""Turns the arguments of a c10d operator into those of NCCL's calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.distributed.events import NOBODY, Arguments

# Torch has several operators for one of NCCL's calls, and ranks may use different ones.
KINDS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "gather_": "gather",
    "gather_into_tensor_": "gather",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
}
Parts = tuple[Tensor, Sequence[int], Sequence[int]]  # For the dtype; the elements for and from each member.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def binder(operator: Any) -> Callable[[Sequence[Any]], dict[str, Any]]:
    """Names the values that a kernel gets. Those at the end that are the defaults are missing there."""
    names = [argument.name for argument in operator._schema.arguments]
    defaults = [argument.default_value for argument in operator._schema.arguments]
    return lambda values: dict(zip(names, [*values, *defaults[len(values) :]], strict=True))


def _split(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    return [count * tensor.shape[1:].numel() for count in rows] or [tensor.numel() // size] * size


def _parts(name: str, values: Mapping[str, Any], size: int) -> Iterator[Parts]:
    first, second = (list(tensors_in(value)) for value in list(values.values())[:2])
    outputs, inputs = ([tensor.numel() for tensor in side] for side in (first, second))
    if name == "alltoall_base_":
        sends = _split(second[0], values["input_split_sizes"], size)
        yield second[0], sends, _split(first[0], values["output_split_sizes"], size)
    elif name == "alltoall_":
        yield from ((tensor, inputs, outputs) for tensor in second[:1])
    elif name in ("allgather_", "gather_"):
        yield from ((tensor, inputs * size, outputs or inputs * size) for tensor in second[:1])
    elif name in ("reduce_scatter_", "scatter_"):
        yield from ((tensor, inputs or outputs * size, outputs * size) for tensor in first[:1])
    else:  # One tensor is each member's part. A coalesced operator makes a call for each.
        shares = second if KINDS[name] in ("all_gather", "gather") else first
        yield from ((tensor, [tensor.numel()], ()) for tensor in shares)


def describe(name: str, values: Mapping[str, Any], size: int) -> Iterator[Arguments]:
    """`values` have the names of the operator's schema. They need not be valid."""
    if name == "barrier":
        yield Arguments(name)
        return
    peer = next((values[key] for key in ("root_rank", "dst", "src") if key in values), NOBODY)
    operation = ""
    if "reduce_op" in values:
        operation = torch.distributed.ReduceOp.RedOpType(values["reduce_op"].op()).name  # type: ignore[call-arg]
    for tensor, sends, receives in _parts(name, values, size):
        common = Arguments(KINDS[name], str(tensor.dtype).removeprefix("torch."), 0, peer, operation)
        if len(counts := {*sends, *receives}) == 1:
            yield common._replace(elements=counts.pop())
        else:
            yield common._replace(sends=tuple(sends), receives=tuple(receives))
