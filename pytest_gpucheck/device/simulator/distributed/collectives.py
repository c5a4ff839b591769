"""What each of NCCL's collectives computes, for every dtype. Arguments have the names of c10d's schemas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.simulator.distributed import host
from pytest_gpucheck.device.simulator.distributed.reductions import reduction
from pytest_gpucheck.device.simulator.distributed.transport import Transfer, Transport


def _whole(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda or tensor.is_sparse:
        raise ValueError("Tensors must be CUDA and dense")
    if not host.is_contiguous(tensor):
        raise ValueError("Tensors must be contiguous")
    return host.in_memory_order(tensor)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise RuntimeError("Expecting one tensor only but got multiple")
    return tensors[0]


def _one_per_rank(net: Transport, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(tensors) != net.size:
        raise ValueError(f"Expected one tensor for each of the {net.size} ranks, but got {len(tensors)}")
    return tensors


def _store(tensor: Tensor, values: Tensor, view: Callable[[Tensor], Tensor] = host.elements) -> None:
    # Freeing an output in flight is the program's race, and must not become our crash.
    if tensor.numel() and not host.is_freed(tensor):
        target = view(tensor)
        target.copy_(values.view(tensor.dtype).view(target.shape))


def _into(net: Transport, parts: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> Transfer:
    """Each rank's part for us goes to its output."""

    def deliver(received: list[Tensor]) -> None:
        for output, values in zip(outputs, received, strict=True):
            if output is not None:
                _store(output, values)

    return net.exchange(parts, [0 if output is None else output.nbytes for output in outputs], deliver)


def _joined(net: Transport, parts: Sequence[Tensor], output: Tensor, sizes: Sequence[int]) -> Transfer:
    _whole(output)
    return net.exchange(parts, sizes, lambda received: _store(output, torch.cat(received)))


def _reduced(net: Transport, parts: Sequence[Tensor | None], output: Tensor, reduce_op: Any) -> Transfer:
    reduce = reduction(reduce_op, output.dtype)

    def deliver(received: list[Tensor]) -> None:
        if output.numel():
            _store(output, reduce([part.view(output.dtype) for part in received]), host.in_memory_order)

    return net.exchange(parts, [output.nbytes] * net.size, deliver)


def _at(net: Transport, rank: int, tensor: Tensor) -> list[Tensor | None]:
    if not 0 <= rank < net.size:
        raise ValueError(f"invalid root rank: {rank}")
    return [tensor if other == rank else None for other in range(net.size)]


def _together(transfers: list[Transfer]) -> Transfer:
    return Transfer(
        lambda: [transfer.complete() for transfer in transfers],
        lambda: all(transfer.has_arrived() for transfer in transfers),
        lambda wait: [transfer.start(wait) for transfer in transfers],
        lambda wait: [transfer.wait(wait) for transfer in transfers],
    )


def _check_pair(net: Transport, whole: Tensor, share: Tensor, complaint: str) -> None:
    if whole.dtype != share.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != share.numel() * net.size:
        raise ValueError(complaint)


def allreduce(net: Transport, tensors: list[Tensor], reduce_op: Any) -> Transfer:
    return _reduced(net, [_whole(_only(tensors))] * net.size, tensors[0], reduce_op)


def allreduce_coalesced(net: Transport, tensors: list[Tensor], reduce_op: Any) -> Transfer:
    return _together(
        [_reduced(net, [host.in_memory_order(one)] * net.size, one, reduce_op) for one in tensors]
    )


def reduce(net: Transport, tensors: list[Tensor], reduce_op: Any, root_rank: int) -> Transfer:
    parts = _at(net, root_rank, _whole(_only(tensors)))
    if net.rank == root_rank:
        return _reduced(net, parts, tensors[0], reduce_op)
    return _into(net, parts, [None] * net.size)


def broadcast(net: Transport, tensors: list[Tensor], root_rank: int) -> Transfer:
    values = _whole(_only(tensors))
    if net.rank == root_rank:
        return _into(
            net, [None if rank == root_rank else values for rank in range(net.size)], [None] * net.size
        )
    return _into(net, [None] * net.size, _at(net, root_rank, tensors[0]))


def allgather(net: Transport, output_tensors: list[list[Tensor]], input_tensors: list[Tensor]) -> Transfer:
    return _into(net, [_whole(_only(input_tensors))] * net.size, _one_per_rank(net, _only(output_tensors)))


def allgather_base(net: Transport, output_tensor: Tensor, input_tensor: Tensor) -> Transfer:
    complaint = "output tensor size must be equal to world_size times input tensor size"
    _check_pair(net, output_tensor, input_tensor, complaint)
    return _joined(net, [_whole(input_tensor)] * net.size, output_tensor, [input_tensor.nbytes] * net.size)


def allgather_into_tensor_coalesced(net: Transport, outputs: list[Tensor], inputs: list[Tensor]) -> Transfer:
    return _together([allgather_base(net, *pair) for pair in zip(outputs, inputs, strict=True)])


def gather(
    net: Transport, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], root_rank: int
) -> Transfer:
    outputs = _one_per_rank(net, _only(output_tensors)) if net.rank == root_rank else [None] * net.size
    return _into(net, _at(net, root_rank, host.elements(_only(input_tensors))), outputs)


def gather_into_tensor(
    net: Transport, output_tensor: Tensor, input_tensor: Tensor, root_rank: int
) -> Transfer:
    parts = _at(net, root_rank, _whole(input_tensor))
    if net.rank != root_rank:
        return _into(net, parts, [None] * net.size)
    _check_pair(net, output_tensor, input_tensor, "the output must be world_size times the size of the input")
    sizes = [input_tensor.nbytes] * net.size
    return net.exchange(parts, sizes, lambda received: _store(output_tensor, torch.cat(received)))


def scatter(
    net: Transport, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], root_rank: int
) -> Transfer:
    parts: Sequence[Tensor | None] = [None] * net.size
    if net.rank == root_rank:
        parts = [host.elements(part) for part in _one_per_rank(net, _only(input_tensors))]
    return _into(net, parts, _at(net, root_rank, _only(output_tensors)))


def reduce_scatter(
    net: Transport, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], reduce_op: Any
) -> Transfer:
    _whole(_only(output_tensors))
    parts = [host.elements(part) for part in _one_per_rank(net, _only(input_tensors))]
    return _reduced(net, parts, output_tensors[0], reduce_op)


def reduce_scatter_base(
    net: Transport, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any
) -> Transfer:
    complaint = "input tensor must be the same size as output size times world size"
    _check_pair(net, input_tensor, output_tensor, complaint)
    parts = host.in_memory_order(input_tensor).tensor_split(net.size)
    return _reduced(net, parts, output_tensor, reduce_op)


def reduce_scatter_tensor_coalesced(
    net: Transport, outputs: list[Tensor], inputs: list[Tensor], reduce_op: Any
) -> Transfer:
    return _together(
        [reduce_scatter_base(net, *pair, reduce_op) for pair in zip(outputs, inputs, strict=True)]
    )


def alltoall(net: Transport, output_tensors: list[Tensor], input_tensors: list[Tensor]) -> Transfer:
    parts = [_whole(part) for part in _one_per_rank(net, input_tensors)]
    return _into(net, parts, _one_per_rank(net, output_tensors))


def _split(net: Transport, tensor: Tensor, rows: list[int]) -> list[int]:
    """The number of elements for each rank."""
    if not rows and tensor.size(0) % net.size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    rows = rows or [tensor.size(0) // net.size] * net.size
    if len(rows) != net.size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if sum(rows) != tensor.size(0):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    return [count * tensor.shape[1:].numel() for count in rows]


def alltoall_base(
    net: Transport, output: Tensor, input: Tensor, output_split_sizes: list[int], input_split_sizes: list[int]
) -> Transfer:
    parts = _whole(input).split(_split(net, input, input_split_sizes))
    sizes = [count * output.element_size() for count in _split(net, output, output_split_sizes)]
    return _joined(net, parts, output, sizes)


def barrier(net: Transport) -> Transfer:
    return _into(net, [None] * net.size, [None] * net.size)


def _dense(tensors: list[Tensor]) -> Tensor:
    tensor: Tensor = _only(tensors)
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not host.alias(tensor).permute(by_stride).is_contiguous():
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    return tensor


def send(net: Transport, tensors: list[Tensor], dst: int) -> Transfer:
    return net.send(host.in_memory_order(_dense(tensors)), dst)


def recv(net: Transport, tensors: list[Tensor], src: int) -> Transfer:
    tensor = _dense(tensors)
    return net.receive(tensor.nbytes, src, lambda values: _store(tensor, values, host.in_memory_order))


BY_OPERATOR: dict[str, Callable[..., Transfer]] = {
    "allreduce_": allreduce,
    "allreduce_coalesced_": allreduce_coalesced,
    "reduce_": reduce,
    "broadcast_": broadcast,
    "allgather_": allgather,
    "_allgather_base_": allgather_base,
    "allgather_into_tensor_coalesced_": allgather_into_tensor_coalesced,
    "gather_": gather,
    "gather_into_tensor_": gather_into_tensor,
    "scatter_": scatter,
    "reduce_scatter_": reduce_scatter,
    "_reduce_scatter_base_": reduce_scatter_base,
    "reduce_scatter_tensor_coalesced_": reduce_scatter_tensor_coalesced,
    "alltoall_": alltoall,
    "alltoall_base_": alltoall_base,
    "barrier": barrier,
    "send": send,
    "recv_": recv,
}
