"""The obligation of a frame that `torch.compile` has compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pytest_gpucheck.checks.guards.graphs import Input
from pytest_gpucheck.checks.guards.obligation import Obligation, Stack, Variable
from pytest_gpucheck.checks.guards.recording.builder import Builder, Role, plain_number
from pytest_gpucheck.checks.guards.recording.trace import SYMBOLIC, Trace


@dataclass
class _Number:
    name: str
    role: Role
    value: Any  # Symbolic or plain.
    implied: bool = False  # A nested tensor's shape follows from its inner tensors, and has no guards.

    @property
    def traced(self) -> int | float | None:
        return plain_number(self.value.node.hint if isinstance(self.value, SYMBOLIC) else self.value)


def _tensors(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), torch.Tensor):
                yield from _tensors(f"{name}.{attribute}", inner)
    yield name, tensor


def _numbers(name: str, tensor: Any) -> list[_Number]:
    numbers = [_Number(f"{name}.size()[{i}]", "size", size) for i, size in enumerate(tensor.shape)]
    if tensor.layout in (torch.strided, torch.jagged):
        numbers += [_Number(f"{name}.stride()[{i}]", "stride", n) for i, n in enumerate(tensor.stride())]
        numbers.append(_Number(f"{name}.storage_offset()", "stride", tensor.storage_offset()))
    return [replace(number, implied=True) for number in numbers] if tensor.is_nested else numbers


def _tracked(env: Any) -> Iterator[tuple[str, list[_Number]]]:
    """Each input that torch makes guards for, with the numbers that describe it."""
    for tracked in env.tracked_fakes or ():
        name, fake = tracked.source.name, tracked.fake
        if isinstance(fake, torch.Tensor):
            yield from ((path, _numbers(path, tensor)) for path, tensor in _tensors(name, fake))
        elif isinstance(fake, (torch.SymInt, torch.SymFloat, int, float)):
            yield name, [_Number(name, "number", fake)]


def inputs_of(env: Any) -> list[Input]:
    inputs = {}
    for name, numbers in _tracked(env):
        sizes, strides = ([n.traced for n in numbers if n.role == role] for role in ("size", "stride"))
        is_tensor = [number.role for number in numbers] != ["number"]
        inputs[name] = Input(name, is_tensor, sizes, strides[:-1], None if is_tensor else numbers[0].traced)
    return list(inputs.values())


def obligation_of(env: Any, trace: Trace, guards: Sequence[str], home: Stack) -> Obligation:
    builder = Builder(env, trace, home)
    tracked = dict(_tracked(env))
    related = []
    for number in (number for numbers in tracked.values() for number in numbers):
        if not isinstance(number.value, SYMBOLIC):
            builder.inputs[number.name] = builder.table.constant(number.value)
        elif not _bind(builder, number):
            related.append(number)
    for number in related:
        position, expression = builder.inputs[number.name], number.value.node._expr
        if number.implied or number.traced is None:  # For the latter, runtime assertions stand in for guards.
            builder.assumptions.append(builder.table.add("eq", position, builder.forms.term(expression)))
        else:
            builder.add_relation(position, expression)
    for numbers in tracked.values():
        sizes = [number for number in numbers if number.role == "size"]
        if any(isinstance(size.value, SYMBOLIC) for size in sizes):
            builder.assume_fits_in_memory([builder.inputs[n.name] for n in sizes], [n.traced for n in sizes])
    for text in guards:
        builder.add_guard(text)
    return builder.finish("compile")


def _bind(builder: Builder, number: _Number) -> bool:
    """Declares a symbolic input. Returns whether the trace gave it a symbol of its own."""
    node = number.value.node
    ragged = node.hint is not None and number.traced is None and getattr(node.hint, "node", None) is not None
    variable = Variable("float" if node.pytype is float else "int", number.traced, not ragged)
    position = builder.add_input(number.name, variable, number.role)
    if number.role != "number" and node.expr.is_number:  # It turned static, and the tensor check enforces it.
        builder.add_guard(f"{number.name} == {node.expr}")
    if not node._expr.is_Symbol or node._expr in builder.symbols:
        return False
    builder.symbols[node._expr] = position
    if number.implied or number.traced is None:
        builder.assume_range(node._expr, position)
    return True
