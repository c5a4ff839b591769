"""Where an operator's schema does not tell what it reads and writes."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_gpucheck.device.events import NOTHING, READ, READ_SOME, UPDATE, WRITE, WRITE_SOME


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


class Effect(NamedTuple):
    argument: str  # "*" for all but `out`; "return" for results that are newly allocated.
    kind: int
    condition: str = ""  # Unless this argument is true or a tensor, `otherwise` applies.
    otherwise: int = NOTHING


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
    # tolist() calls it, and then reads the memory with no operator.
    "aten::resolve_neg": Style.HOST_READ,
    **{f"c10d::{name}": Style.COLLECTIVE for name in _COLLECTIVES.split()},
}


def _each(arguments: str, kind: int, condition: str = "", otherwise: int = NOTHING) -> list[Effect]:
    return [Effect(argument, kind, condition, otherwise) for argument in arguments.split()]


# A pattern for the names of operators, and what they do.
_EFFECTS: dict[str, list[Effect]] = {
    # These run no kernel.
    r"aten::(new_)?empty(_like|_strided|_permuted)?|aten::_efficientzerotensor": _each(
        "* out return", NOTHING
    ),
    r"aten::(_unsafe_view|unsafe_split(_with_sizes)?|lift|set_|resize_|resize_as_|_resize_output_|set_data"
    r"|is_pinned|is_set_to|is_same_size|sym_\w+|_has_\w+|_assert_tensor_metadata|_use_\w+|_fused_sdp_choice"
    r"|dense_dim|sparse_dim|_nested_view_from_\w+|_sparse_\w+_with_dims_and_tensors)"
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
    r"aten::_?index_(put|put_impl|add|copy|fill|reduce)_": _each("self", WRITE_SOME),
    r"aten::(scatter(_add|_reduce)?|put|embedding_renorm)_": _each("self", WRITE_SOME),
    r"aten::(index|_unsafe_index|_unsafe_masked_index|index_select|gather|take|masked_select)": _each(
        "self", READ_SOME
    ),
    r"aten::(embedding|_embedding_bag(_forward_only)?)": _each("weight", READ_SOME),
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
