"""Where an operator's schema does not tell what it reads and writes."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_gpucheck.device.events import NOTHING, READ, UPDATE, WRITE


class Style(enum.IntEnum):
    """How the tap treats an operator."""

    KERNEL = 0  # Its schema tells all, and the operators inside are its own business.
    COMPOSITE = 1  # It only calls other operators.
    CUSTOM = 2  # We look inside, and take the schema for whatever nothing inside touches.
    COLLECTIVE = 3
    COPY_INTO = 4
    COPY_TO_NEW = 5
    RECORD_STREAM = 6
    HOST_READ = 7  # A composite that is all we see of a read by the host.
    COPY_LIST = 8
    RESIZE = 9  # It copies the old bytes if the storage has to move.
    RELAYED = 10  # Autocast, a transform or a dispatch mode takes this call, and makes calls of its own.
    FUSED = 11  # A kernel that TorchScript made.


class Selector(enum.IntEnum):
    """How another argument chooses the part of a tensor that an operator touches."""

    WHOLE = 0
    BY_INDICES = 1  # As in `tensor[i, :, mask]`.
    BY_SLICE = 2  # As in index_select.
    BY_ELEMENT = 3  # As in gather.
    BY_POSITION = 4  # As in take.
    BY_MASK = 5  # As in masked_select.
    BY_SHAPE = 6  # The corner that has the other argument's shape, as for the source of scatter.


class Effect(NamedTuple):
    argument: str  # "*" for all but `out`; "return" for results that are newly allocated.
    kind: int
    condition: str = ""  # Unless this argument is true or a tensor, `otherwise` applies.
    otherwise: int = NOTHING
    selector: Selector = Selector.WHOLE
    index: str = ""  # The argument that selects, along `dim` or else the first dimension.


_COLLECTIVES = """
    allreduce_ allreduce_coalesced_ broadcast_ reduce_ send recv_ recv_any_source_ gather_ gather_into_tensor_
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ alltoall_base_
    scatter_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
"""
STYLES = {
    "aten::copy_": Style.COPY_INTO,
    "aten::_to_copy": Style.COPY_TO_NEW,
    "aten::_foreach_copy_": Style.COPY_LIST,
    "aten::record_stream": Style.RECORD_STREAM,
    "aten::_unsafe_masked_index": Style.COMPOSITE,
    **dict.fromkeys(
        ("aten::resize_", "aten::resize_as_", "aten::_resize_output_", "inductor::resize_storage_bytes_"),
        Style.RESIZE,
    ),
    # tolist() calls it, and then reads the memory with no operator.
    "aten::resolve_neg": Style.HOST_READ,
    **{f"c10d::{name}": Style.COLLECTIVE for name in _COLLECTIVES.split()},
}


def _each(arguments: str, kind: int, condition: str = "", otherwise: int = NOTHING) -> list[Effect]:
    return [Effect(argument, kind, condition, otherwise) for argument in arguments.split()]


def _part(argument: str, kind: int, selector: Selector, index: str = "index") -> list[Effect]:
    return [Effect(argument, kind, selector=selector, index=index)]


def _stored(selector: Selector, index: str, adds_if: str) -> list[Effect]:
    return [Effect("self", UPDATE, adds_if, WRITE, selector, index)]


# A pattern for the names of operators, and what they do.
_EFFECTS: dict[str, list[Effect]] = {
    # These run no kernel.
    r"aten::(new_)?empty(_like|_strided|_permuted)?|aten::_efficientzerotensor": _each(
        "* out return", NOTHING
    ),
    r"aten::(_unsafe_view|unsafe_split(_with_sizes)?|lift|set_|resize_|resize_as_|_resize_output_|set_data"
    r"|is_pinned|is_set_to|is_same_size|sym_\w+|_has_\w+|_assert_tensor_metadata|_use_\w+|_fused_sdp_choice"
    r"|dense_dim|sparse_dim|_dimI|_dimV|_nnz|is_coalesced|_coalesced_|_sparse_\w+_with_dims(_and_tensors)?"
    r"|_nested_view_from_\w+|_nested_get_\w+|_nested_tensor_(size|strides|storage_offsets))"
    r"|streams::\w+|inductor::(resize_storage_bytes_|_reinterpret_tensor|_alloc_from_pool)"
    r"|_c10d_functional::(wait_tensors?|_wrap_tensor_autograd)|c10d::\w*barrier_?": _each(
        "* return", NOTHING
    ),
    # These take only a shape from a tensor.
    r"aten::(\w+_like|_?new_\w+|fill|zero|uniform|normal_functional|copy"
    r"|\w*_pool\dd\w*_backward|(reflection|replication)_pad\dd_backward|nll_loss(2d)?_backward)": _each(
        "self", NOTHING
    ),
    r"aten::resolve_neg": _each("self", READ),
    r"aten::_new_zeros_with_same_feature_meta": _each("other", NOTHING),
    # torch orders the uses of this state itself, after we have logged them.
    r"aten::_cudnn_rnn(_backward)?": _each("dropout_state", NOTHING),
    r"aten::((native|cudnn|miopen)_batch_norm|_native_batch_norm_legit)": _each(
        "running_mean running_var", UPDATE, "training", READ
    ),
    r"aten::batch_norm_(update_stats|gather_stats(_with_counts)?)": _each("running_mean running_var", UPDATE),
    r"aten::native_batch_norm_backward": _each("running_mean running_var", NOTHING, "train", READ),
    r"aten::(cudnn|miopen)_batch_norm_backward": _each("running_mean running_var", NOTHING),
    r"aten::_fused_(adam|adamw|sgd|adagrad)_": _each("grads", UPDATE, "grad_scale", READ),
    # These do not read what they overwrite.
    r"aten::(copy|fill|zero|uniform|normal|bernoulli|random|exponential|cauchy|geometric|log_normal"
    r"|_foreach_copy|_foreach_zero)_": _each("self", WRITE),
    # Indices choose the part that these touch.
    r"aten::(_unsafe_)?index": _part("self", READ, Selector.BY_INDICES, "indices"),
    r"aten::(index_put_|_index_put_impl_)": _stored(Selector.BY_INDICES, "indices", "accumulate"),
    r"aten::index_select": _part("self", READ, Selector.BY_SLICE),
    r"aten::index_(copy|fill)_": _part("self", WRITE, Selector.BY_SLICE),
    r"aten::index_(add|reduce)_": _part("self", UPDATE, Selector.BY_SLICE),
    r"aten::(embedding|_embedding_bag(_forward_only|_per_sample_weights_backward)?)": _part(
        "weight", READ, Selector.BY_SLICE, "indices"
    ),
    r"aten::embedding_renorm_": _part("self", UPDATE, Selector.BY_SLICE, "indices"),
    r"aten::gather": _part("self", READ, Selector.BY_ELEMENT),
    r"aten::scatter_": _stored(Selector.BY_ELEMENT, "index", "reduce"),
    r"aten::scatter_(add|reduce)_": _part("self", UPDATE, Selector.BY_ELEMENT),
    r"aten::scatter(_add|_reduce)?_?": _part("src", READ, Selector.BY_SHAPE),
    r"aten::take": _part("self", READ, Selector.BY_POSITION),
    r"aten::put_": _stored(Selector.BY_POSITION, "index", "accumulate"),
    r"aten::masked_select": _part("self", READ, Selector.BY_MASK, "mask"),
    r"aten::masked_(fill|scatter)_": _part("self", WRITE, Selector.BY_MASK, "mask"),
    # The schemas of collectives mark nothing as written.
    r"c10d::(allreduce_|allreduce_coalesced_|reduce_)": _each("tensors", UPDATE),
    r"c10d::(broadcast_|recv_|recv_any_source_)": _each("tensors", WRITE),
    r"c10d::(_?allgather|_?reduce_scatter|alltoall|gather|scatter)\w*": _each(
        "output outputs output_tensor output_tensors output_lists", WRITE
    ),
}

# Dynamo, Inductor and the functional collectives define these when they are imported.
DEFINED_LATER = {
    "_c10d_functional::_wrap_tensor_autograd",
    "streams::sync_dealloc",
    "streams::record_stream",
    "inductor::resize_storage_bytes_",
}


def effects_of(names: Iterable[str]) -> Iterator[tuple[str, Effect]]:
    listing = "\n".join(names)
    for pattern, effects in _EFFECTS.items():
        for match in re.finditer(f"^(?:{pattern})$", listing, re.MULTILINE):
            yield from ((match[0], effect) for effect in effects)
