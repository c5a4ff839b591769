"""What each operator means for a non-finite value: it may make a mask, repair the value or inspect it."""

from __future__ import annotations

import enum

import numpy as np

from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand, union
from pytest_gpucheck.device import effects


class Trait(enum.IntFlag):
    """How an operator treats its arguments."""

    IGNORED = enum.auto()
    ALLOCATES = enum.auto()
    OVERWRITES_SELF = enum.auto()
    IGNORES_SELF = enum.auto()
    IGNORES_OTHER = enum.auto()
    EXPOSES = enum.auto()
    INITIALISED = enum.auto()
    COLLECTIVE = enum.auto()
    MERGES = enum.auto()  # Each element of its result is a copy of one of an input's.


_EFFECTS = {
    Trait.IGNORED: effects.METADATA,
    Trait.ALLOCATES | Trait.IGNORES_SELF | Trait.IGNORES_OTHER: (*effects.ALLOCATE, *effects.RESIZE),
    Trait.OVERWRITES_SELF: effects.OVERWRITE_SELF,
    Trait.IGNORES_SELF: effects.IGNORE_SELF,
    Trait.IGNORES_OTHER: effects.IGNORE_OTHER,
}
_TRAITS = {
    Trait.MERGES: """scatter scatter_ index_put index_put_ _index_put_impl_ index_copy index_copy_ index_fill
        index_fill_ masked_scatter masked_scatter_ masked_fill masked_fill_ put put_ slice_scatter
        select_scatter diagonal_scatter fill_diagonal_ where cat concat concatenate stack""",
    Trait.EXPOSES: "resolve_conj",  # The last operator that `numpy()` and `tolist()` call.
    Trait.INITIALISED: "lift_fresh",  # `torch.tensor` fills an empty tensor itself.
}
_NAMESPACES = {
    Trait.COLLECTIVE: "c10d _c10d_functional _c10d_functional_autograd c10d_functional",
    Trait.IGNORED: "profiler inductor",
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("to to_copy copy type_as")
LOGARITHMS = _names("log log2 log10 log1p logit xlogy xlog1py")
ADDITIONS = _names("add sub subtract rsub")
_SCALINGS = _names("mul multiply div divide true_divide")
_USERS_OF_MASKS = _names("addmm baddbmm log_softmax sum cumsum masked_fill where index_put")
_SELECTIONS = _names(
    """where masked_fill masked_scatter masked_select index index_select index_put index_put_impl index_fill
    index_copy scatter fill_diagonal tril triu nan_to_num nansum nanmean nanmedian nanquantile fmax fmin"""
)
_CLAMPS = _names("clamp clamp_min clamp_max clip maximum minimum hardtanh")
_INSPECTIONS = _names("isnan isinf isfinite isposinf isneginf")
_COMPARISONS = _names("eq ne not_equal equal isclose allclose")
REPAIRS_OR_INSPECTS = _SELECTIONS - {"index", "index_select", "tril", "triu"} | _CLAMPS | _INSPECTIONS
TO_PYTHON = _names("item local_scalar_dense resolve_conj")
GRAD_SCALER_CHECK = "amp_foreach_non_finite_check_and_unscale"

MASK_LEVEL = -1e9
LARGEST = {"float16": 65504.0, "bfloat16": 3.389e38, "float32": 3.402e38, "float64": 1.797e308}


def native_traits() -> dict[str, int]:
    traits = {f"aten::{name}": trait for trait, names in _TRAITS.items() for name in names.split()}
    traits |= {name: trait for trait, names in _EFFECTS.items() for name in names}
    return traits | {name: trait for trait, names in _NAMESPACES.items() for name in names.split()}


def is_log_of_zero(call: Call) -> bool:
    return call.made == Kinds.MINUS_INF and call.operation in LOGARITHMS


def makes_mask(call: Call) -> bool:
    """-Inf from a value that already stood for it, such as `finfo.min` or -1e9."""
    if call.made != Kinds.MINUS_INF or (
        call.operation in ADDITIONS and dict(call.numbers).get("alpha", 1) != 1
    ):
        return False
    if call.operation in _SCALINGS:  # Two large tensors are an ordinary overflow.
        if sum(operand.shape != () and operand.dtype in LARGEST for operand in call.read) > 1:
            return False
    elif call.operation not in CASTS | ADDITIONS | _USERS_OF_MASKS:
        return False
    either_sign = call.operation in _SCALINGS or "sub" in call.operation  # As in `scores - mask * 1e9`.
    return any(number <= MASK_LEVEL for _, number in call.numbers) or any(
        _holds_mask_value(operand, either_sign) for operand in call.read
    )


def _holds_mask_value(operand: Operand, either_sign: bool) -> bool:
    values = operand.values()
    if values is None:  # Overwritten in place, so we cannot tell; a lone -Inf is far more often a mask.
        return True
    if not values.size or np.iscomplexobj(values):
        return False
    lowest = min(float(values.min()), -float(values.max())) if either_sign else float(values.min())
    # A mask of `finfo.min` is a little above it once scores have been added.
    return lowest <= max(MASK_LEVEL, -0.99 * LARGEST.get(operand.dtype, np.inf))


def is_repair(call: Call, carrier: Operand) -> bool:
    """Whether the call got rid of the non-finite values in `carrier`, in a way that shows intent."""
    supplied = call.literals | union(operand.kinds for operand in call.read if not operand.tag)
    if call.made & ~supplied or not call.outputs:
        return False
    if not carrier.read:  # `x[i] = 0` overwrites a view; overwriting everything only reuses a buffer.
        return not carrier.covers_storage and carrier.name == "self"
    binary_extreme = call.operation in ("max", "min") and len(call.read) == 2
    return call.operation in _SELECTIONS or call.operation in _CLAMPS or binary_extreme


def is_inspection(call: Call) -> bool:
    if call.operation in _INSPECTIONS:
        return True
    if call.operation not in _COMPARISONS:
        return False
    # `x != x`, or a comparison with a value that is itself not finite.
    both_non_finite = sum(bool(operand.kinds) for operand in call.read) > 1
    return bool(both_non_finite or call.literals or dict(call.numbers).get("equal_nan"))
