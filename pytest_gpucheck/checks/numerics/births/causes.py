"""The likely cause of a birth, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpucheck.checks.numerics.births import operators
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand

Advice = tuple[str, str]  # Why, and the fix.

_DIVISIONS = ("div", "divide", "true_divide", "floor_divide", "remainder", "fmod", "addcdiv", "reciprocal")
_MASK_FIRST = (
    "Make the input safe before the call: masking the result afterwards does not protect the gradient."
)
_CLAMP = "Clamp the input first, as in x.clamp({})."
_NAN_BY_OPERATION: dict[tuple[str, ...], Advice] = {
    ("sqrt", "rsqrt"): (
        "the root of a negative number, often a zero that rounding pushed below.",
        _CLAMP.format("min=0"),
    ),
    ("pow", "float_power"): ("a fractional power of a negative number.", _CLAMP.format("min=0")),
    ("log", "log2", "log10", "log1p", "xlogy", "logdet"): (
        "the logarithm of a negative number.",
        _CLAMP.format("min=eps"),
    ),
    ("acos", "asin", "arccos", "arcsin", "atanh", "arctanh", "erfinv"): (
        "an input lies outside [-1, 1], often by rounding.",
        _CLAMP.format("-1 + eps, 1 - eps"),
    ),
    ("std", "var", "std_mean", "var_mean", "cov", "corrcoef"): (
        "with one sample, n - 1 is 0; a correlation also divides by a deviation that may be 0.",
        "Pass correction=0, or treat the degenerate case apart.",
    ),
    ("cross_entropy_loss", "nll_loss", "nll_loss_nd"): (
        "the mean is over no elements, as when every target is ignore_index, or a row of logits is all -Inf.",
        "Use reduction='sum' and divide by a count that is clamped to 1, or skip such batches.",
    ),
}


@dataclass(frozen=True)
class Circumstances:
    call: Call
    output: Operand
    is_nan: bool
    there: tuple[float | None, ...]  # The inputs at the first bad element, where the call is elementwise.
    node: str
    in_optimizer: bool

    @property
    def divides_by_zero(self) -> bool:
        if self.call.operation in _DIVISIONS:
            return self.there[-1:] == (0,) or dict(self.call.numbers).get("other") == 0
        return self.call.operation in ("rsqrt", "pow") and self.there[:1] == (0,)


def likely_cause(case: Circumstances) -> Advice:
    if case.node:
        return _in_backward(case)
    if case.in_optimizer and case.output.dtype == "float16":
        return (
            "float16 cannot hold an optimizer's state: an eps of 1e-8 and small squared gradients\n"
            "round to 0, and large ones overflow.",
            "Keep the parameters in float32 and use torch.autocast, or at least pass eps=1e-4.",
        )
    if case.call.name == COMPILED_REGION:
        return (
            "a compiled region counts as one call, so the operator inside it is not known.",
            "Run the test with TORCH_COMPILE_DISABLE=1 to get the line.",
        )
    if case.call.name.startswith(("kernel ", "Triton kernel ")):
        return (
            "the kernel computed it from inputs that held none, as 0 / 0, Inf - Inf or an overflow does.",
            "Guard the kernel's divisions, logarithms and exponentials, and mind wholly masked rows.",
        )
    return _nan(case) if case.is_nan else _overflow(case)


COMPILED_REGION = "a compiled region"


def _nan(case: Circumstances) -> Advice:
    call = case.call
    if call.given & Kinds.MINUS_INF and ("softmax" in call.operation or "attention" in call.operation):
        return (
            "a row is -Inf everywhere, so softmax computes 0 / 0: the mask hides every position of it.",
            "Mask with torch.finfo(dtype).min instead of -inf, or leave one position of each row visible.",
        )
    if any(0 in operand.shape for operand in call.read):
        return (
            "a mean over no elements is 0 / 0.",
            "Check for the empty case, or divide a sum by max(count, 1).",
        )
    for operations, advice in _NAN_BY_OPERATION.items():
        if call.operation in operations:
            return advice
    if call.given:
        return (
            "an infinity, perhaps a mask or the log of 0, met 0 * Inf, Inf - Inf or Inf / Inf.",
            "Apply masks with masked_fill or torch.where, and write p * log(p) as torch.xlogy(p, p).",
        )
    if call.operation in _DIVISIONS:
        return "0 / 0.", _safe_divisor(case.output.dtype)
    return (
        f"an input is outside the function's domain, or a value inside it overflowed {case.output.dtype}.",
        "Compare the inputs above with what the function accepts.",
    )


def _overflow(case: Circumstances) -> Advice:
    operation, dtype = case.call.operation, case.output.dtype
    if case.divides_by_zero:
        return "division by zero.", _safe_divisor(dtype)
    if operation in operators.LOGARITHMS:
        return (
            "the logarithm of 0.",
            "Stay in log space (log_softmax, logsigmoid), or use x.clamp(min=eps).log().",
        )
    why = f"the result is too large for {_range(dtype)}."
    if operation in operators.CASTS:
        return why, "Keep this tensor in float32 or bfloat16, or clamp it to torch.finfo(dtype).max first."
    if operation in ("exp", "exp2", "expm1", "cosh", "sinh"):
        return why, "Subtract the maximum first, or use softmax, logsumexp or softplus, which do."
    if dtype == "float16":
        return why, "Compute this step in float32, as in x.float(), or use bfloat16."
    return (
        why,
        "Scale the inputs down. If they have grown step by step, lower the learning rate or clip gradients.",
    )


def _in_backward(case: Circumstances) -> Advice:
    if case.divides_by_zero and not case.call.given:
        return (
            "the value is finite here, but the derivative divides by zero, as that of sqrt does at 0.",
            f"Keep the input away from that point, as in (x + eps).sqrt().\n{_MASK_FIRST}",
        )
    if case.is_nan or case.call.given:
        return (
            "the derivative uses a value that is not finite. Even where that element was discarded later,\n"
            "its gradient of 0 times NaN or Inf is NaN.",
            f"{_MASK_FIRST}\nFor example, torch.where(ok, f(torch.where(ok, x, 1.0)), other).",
        )
    why = f"the gradient is too large for {_range(case.output.dtype)}."
    if case.output.dtype == "float16":
        return (
            why,
            "Use torch.amp.GradScaler, which lowers the loss scale when this happens, or use bfloat16.",
        )
    return why, "Keep the input away from where the derivative has no bound, or scale the loss down."


def _range(dtype: str) -> str:
    largest = operators.LARGEST.get(dtype)
    return f"{dtype}, which ends at {largest:.5g}" if dtype == "float16" else dtype


def _safe_divisor(dtype: str) -> str:
    caveat = " In float16 an eps below 6e-8 rounds to 0." if dtype == "float16" else ""
    return f"Keep the divisor from 0, as in x / y.clamp(min=eps).{caveat}"
