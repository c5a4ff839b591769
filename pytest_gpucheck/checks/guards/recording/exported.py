"""The obligation of a program that `torch.export` has made."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_gpucheck.checks.guards.obligation import Obligation, Stack, Variable
from pytest_gpucheck.checks.guards.recording.builder import Builder, Role, plain_number
from pytest_gpucheck.checks.guards.recording.trace import SYMBOLIC, Trace


def _input_values(program: Any) -> list[Any]:
    return [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]


def shape_env_of(program: Any) -> Any:
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            return value.node.shape_env
        if mode := getattr(value, "fake_mode", None):
            return mode.shape_env
    return None


def obligation_of(program: Any, env: Any, trace: Trace, home: Stack) -> Obligation:
    """Enforced are the program's guards, and the ranges and relations that its inputs are declared with."""
    builder = Builder(env, trace, home)
    for symbol, hint in env.backed_var_to_val.items():
        if sources := env.var_to_sources.get(symbol):
            _bind(builder, symbol, sources[0].name, plain_number(hint))
    for symbol, position in list(builder.symbols.items()):
        if symbol in env.replacements:
            replacement = builder.forms.term(env.replacements[symbol])
            builder.assumptions.append(builder.table.add("eq", position, replacement))
        lowest, highest = env.var_to_range[symbol].lower, env.var_to_range[symbol].upper
        if symbol in program.range_constraints or symbol in env.replacements:
            lowest, highest = min(lowest, 2), None  # Export takes sizes 0 and 1 on trust.
        builder.assume_between(position, lowest, highest)
    for expression, bounds in program.range_constraints.items():
        builder.assume_between(builder.forms.term(expression), bounds.lower, bounds.upper)
    for value in _input_values(program):
        if isinstance(value, torch.Tensor) and any(isinstance(size, torch.SymInt) for size in value.shape):
            sizes = [builder.forms.term(n.node._expr if isinstance(n, SYMBOLIC) else n) for n in value.shape]
            traced = [n.node.hint if isinstance(n, SYMBOLIC) else n for n in value.shape]
            builder.assume_fits_in_memory(sizes, traced)
    for text in program._guards_code:
        builder.add_guard(text)
    trace.note_results(program.graph_module, "val")
    return _with_input_names(builder.finish("export"), program.graph_signature.user_inputs)


def _with_input_names(obligation: Obligation, inputs: Sequence[Any]) -> Obligation:
    """Strict export numbers its inputs."""

    def named(text: str) -> str:
        return re.sub(r"L\['flat_args'\]\[(\d+)\]", lambda found: f"L['{inputs[int(found[1])]}']", text)

    guards = [(position, named(text)) for position, text in obligation.guards]
    return replace(obligation, names=list(map(named, obligation.names)), guards=guards)


def _bind(builder: Builder, symbol: Any, name: str, traced: int | float | None) -> None:
    if name in builder.inputs:
        builder.symbols[symbol] = builder.inputs[name]
        return
    role: Role = "size" if ".size()[" in name else "stride" if ".stride()[" in name else "number"
    variable = Variable("int" if symbol.is_integer else "float", traced, traced is not None)
    builder.symbols[symbol] = builder.add_input(name, variable, role)
