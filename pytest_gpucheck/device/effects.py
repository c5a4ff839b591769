"""Where an operator's schema does not tell what it reads and writes, for the tap, simulator and checks."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_gpucheck.device.events import NOTHING, READ, UPDATE, WRITE
from pytest_gpucheck.instrument.headers import c_strings, header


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
    selected_by: str = ""  # The argument that selects, along `dim` or else the first dimension.


def _aten(names: str) -> tuple[str, ...]:
    return tuple(f"aten::{name}" for name in names.split())


# The first three groups touch no element.
ALLOCATE = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
RESIZE = _aten("resize_ resize_as_ _resize_output_")
METADATA = _aten(
    """as_strided_ detach_ requires_grad_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_ set_ set_data
    _unsafe_view unsafe_split unsafe_split_with_sizes lift record_stream retain_grad is_pinned is_same_size
    is_set_to result_type _has_compatible_shallow_copy_type _has_same_storage_numel _assert_tensor_metadata
    dense_dim sparse_dim _dimI _dimV _nnz is_coalesced _coalesced_"""
)
# These take only a shape or a type from their first argument, and the next from their second.
IGNORE_SELF = _aten(
    """zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
    fill zero copy"""
)
IGNORE_OTHER = _aten("to type_as expand_as view_as reshape_as")
OVERWRITE_SELF = _aten(
    """copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_
    _foreach_copy_ _foreach_zero_"""
)
# The batch norm family writes these arguments, and its schemas do not say so.
STATISTICS = ("running_mean", "running_var")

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
    "aten::_new_zeros_with_same_feature_meta": Style.COMPOSITE,  # It fills more than it returns.
    "aten::conj_physical_": Style.COMPOSITE,  # It does nothing to a real tensor.
    **dict.fromkeys((*RESIZE, "inductor::resize_storage_bytes_"), Style.RESIZE),
    # tolist() calls it, and then reads the memory with no operator.
    "aten::resolve_neg": Style.HOST_READ,
    **{f"c10d::{name}": Style.COLLECTIVE for name in _COLLECTIVES.split()},
}


def _each(arguments: str, kind: int, condition: str = "", otherwise: int = NOTHING) -> list[Effect]:
    return [Effect(argument, kind, condition, otherwise) for argument in arguments.split()]


def _part(argument: str, kind: int, selector: Selector, index: str = "index") -> list[Effect]:
    return [Effect(argument, kind, selector=selector, selected_by=index)]


def _stored(selector: Selector, index: str, adds_if: str) -> list[Effect]:
    return [Effect("self", UPDATE, adds_if, WRITE, selector, index)]


def _any(*groups: tuple[str, ...]) -> str:
    return "|".join(name for group in groups for name in group)


_STATISTICS = " ".join(STATISTICS)
# A pattern for the names of operators, and what they do.
_EFFECTS: dict[str, list[Effect]] = {
    _any(ALLOCATE, _aten("_efficientzerotensor")): _each("* out return", NOTHING),
    _any(RESIZE, METADATA): _each("* return", NOTHING),
    # These run no kernel either.
    r"aten::(sym_\w+|_use_\w+|_fused_sdp_choice|_sparse_\w+_with_dims(_and_tensors)?"
    r"|_nested_view_from_\w+|_nested_get_\w+|_nested_tensor_(size|strides|storage_offsets))"
    r"|streams::\w+|inductor::(resize_storage_bytes_|_reinterpret_tensor|_alloc_from_pool)"
    r"|_c10d_functional::(wait_tensors?|_wrap_tensor_autograd)|c10d::\w*barrier_?": _each(
        "* return", NOTHING
    ),
    _any(IGNORE_SELF): _each("self", NOTHING),
    _any(IGNORE_OTHER): _each("other", NOTHING),
    _any(OVERWRITE_SELF): _each("self", WRITE),
    # These take only a shape from the forward's input.
    r"aten::(\w*_pool\dd\w*|(reflection|replication)_pad\dd|nll_loss(2d)?)_backward": _each("self", NOTHING),
    r"aten::resolve_neg": _each("self", READ),
    # torch orders the uses of this state itself, after we have logged them.
    r"aten::_cudnn_rnn(_backward)?": _each("dropout_state", NOTHING),
    r"aten::((native|cudnn|miopen)_batch_norm|_native_batch_norm_legit)": _each(
        _STATISTICS, UPDATE, "training", READ
    ),
    r"aten::batch_norm_(update_stats|gather_stats(_with_counts)?)": _each(_STATISTICS, UPDATE),
    r"aten::native_batch_norm_backward": _each(_STATISTICS, NOTHING, "train", READ),
    r"aten::(cudnn|miopen)_batch_norm_backward": _each(_STATISTICS, NOTHING),
    r"aten::_fused_(adam|adamw|sgd|adagrad)_": _each("grads", UPDATE, "grad_scale", READ),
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
    listing = "".join(f"\n{name}" for name in names)  # A search for a line break is quicker than one for `^`.
    for pattern, effects in _EFFECTS.items():
        for match in re.finditer(f"\n({pattern})$", listing, re.MULTILINE):
            yield from ((match[1], effect) for effect in effects)


@functools.cache
def marks_a_write(name: str) -> bool:
    """Whether the table, as opposed to the schema, says that this operator writes an argument."""
    return any(effect.kind >= WRITE for _, effect in effects_of([name]))


def as_header() -> str:
    """For the simulator's effects.h."""
    touch_nothing = c_strings("kOnlyChangeMetadata", (*RESIZE, *METADATA))
    return header("simulator", touch_nothing, c_strings("kStatistics", STATISTICS))
