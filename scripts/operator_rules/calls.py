"""Collects the calls of kernels that OpInfo's samples make on the CPU, forward and backward."""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_PER_ENTRY, CALLS_PER_SIGNATURE, LARGEST = 40, 4, 60_000
TYPE_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
# The simulator runs these composites whole, as kernels.cpp says.
RUN_WHOLE = {"_convolution", "convolution_backward", "ldexp", "ldexp_"}
MOVE_NO_VALUES = {"empty", "empty_strided", "resize_", "set_", "copy_", "_local_scalar_dense", "is_set_to"}
NUMBER_KINDS = {bool: "#bool", int: "#int", float: "#float", complex: "#complex"}


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class Call:
    name: str
    overload: str
    values: dict[str, Any]  # Every argument, by its name.

    @property
    def operator(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self.overload)

    def run(self) -> Any:
        arguments = self.operator._schema.arguments
        return self.operator(
            *(self.values[argument.name] for argument in arguments if not argument.kwarg_only),
            **{argument.name: self.values[argument.name] for argument in arguments if argument.kwarg_only},
        )

    def with_values(self, values: dict[str, Any]) -> Call:
        return Call(self.name, self.overload, self.values | values)

    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([self.values[a.name] for a in self.operator._schema.arguments if not a.is_out])

    def signature(self) -> tuple[str, ...]:
        """What a rule can depend on. `signature_of` in the simulator's rules.h must give the same words."""
        words = (_word(a, self.values[a.name]) for a in self.operator._schema.arguments)
        return tuple(word for word in words if word)


def _word(argument: Any, value: Any) -> str:
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    if kind == "int" and argument.name.endswith(("mode", "reduction")):
        return "-" if value is None else str(value)
    if kind not in ("Tensor", "ScalarType", "number", "str", "bool") and "Tensor" not in kind:
        return ""
    if value is None:
        return "-"
    if kind == "bool":
        return str(bool(value)).lower()
    if kind == "str":
        return f"'{value}'"
    if kind == "ScalarType":
        return TYPE_NAMES.get(value, "?")
    if isinstance(value, torch.Tensor):
        return TYPE_NAMES.get(value.dtype, "?") + "()" * (value.dim() == 0 and not argument.is_out)
    if isinstance(value, list | tuple):
        types = {tensor.dtype for tensor in tensors_in(value)}
        return TYPE_NAMES.get(types.pop(), "?") if len(types) == 1 else "?"
    return NUMBER_KINDS[type(value)]


def is_trivial(call: Call, results: object) -> bool:
    """CUDA's kernels often return from such calls before they look at the type."""
    sizes, made = ([tensor.numel() for tensor in tensors] for tensors in (call.inputs(), tensors_in(results)))
    return 0 in sizes or max(sizes or made, default=0) <= 1 or (bool(made) and not any(made))


class Collector(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[object, dict[str, Call]] = defaultdict(dict)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        is_plain = all(tensor.layout == torch.strided for tensor in tensors_in((args, kwargs)))
        if func.namespace != "aten" or func.is_view or name in MOVE_NO_VALUES or not is_plain:
            return func(*args, **kwargs)
        if not has_kernel(func.name(), "CPU") and name not in RUN_WHOLE:
            return self._look_inside(func, args, kwargs)
        arguments = func._schema.arguments
        values = {a.name: a.default_value for a in arguments} | kwargs
        values |= {a.name: value for a, value in zip(arguments, args, strict=False)}
        for argument in arguments:  # A schema gives these defaults as numbers.
            if type(values[argument.name]) is int and "ScalarType" in str(argument.real_type):
                values[argument.name] = torch.int64
        call = Call(
            name, func._overloadname, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), values)
        )
        results = func(*args, **kwargs)
        if not is_trivial(call, results) and all(tensor.numel() <= LARGEST for tensor in call.inputs()):
            kept = self.calls[name, call.signature()]
            if len(kept) < CALLS_PER_SIGNATURE:
                kept.setdefault(str(tree_map_only(torch.Tensor, lambda t: t.shape, call.values)), call)
        return results

    def _look_inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
            if has_kernel(func.name(), key):
                with self:
                    return func._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)
        return func(*args, **kwargs)


def _run_entry(entry: Any, dtype: torch.dtype, samples: int, collector: Collector) -> None:
    backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    backward = backward and (dtype.is_floating_point or dtype.is_complex)
    for sample in itertools.islice(entry.sample_inputs("cpu", dtype, requires_grad=backward), samples):
        with contextlib.suppress(Exception), collector:
            results = tensors_in(entry(sample.input, *sample.args, **sample.kwargs))
            if roots := [result for result in results if result.requires_grad]:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def collect(output: Path) -> None:
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    collector = Collector()
    for entry in op_db:
        usual = [
            t for t in (torch.float32, torch.int64, torch.complex64) if t in entry.supported_dtypes("cpu")
        ]
        for dtype in usual:  # Composites may call other kernels for the other kinds of number.
            _run_entry(entry, dtype, SAMPLES_PER_ENTRY if dtype is usual[0] else 2, collector)
    calls = [call for kept in collector.calls.values() for call in kept.values()]
    torch.save([(call.name, call.overload, call.values) for call in calls], output)


if __name__ == "__main__":
    collect(Path(sys.argv[1]))
