"""What was computed and decided under one of torch's shape environments, before any simplification."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.sym_node import SymNode

from pytest_gpucheck.checks.guards.recording.places import Place, current_place, place_of_arithmetic

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SHADOW = "_gpucheck_shadow"  # The attribute of a SymNode; None on the class.
# The line of a condition is that of the decision on it.
_CONDITIONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"))
Meaning = tuple[Any, ...]  # An operation's name, then the shadows of its operands.


class Shadow:
    """What a symbolic value stands for. With no meaning, `simplified` is all that is known of it."""

    __slots__ = ("meaning", "outcome", "place", "simplified", "truth")

    def __init__(self, meaning: Meaning, simplified: Any, place: Place) -> None:
        self.meaning = meaning
        self.simplified = simplified  # A SymPy expression or a Python number.
        self.place = place
        self.outcome: Any = None  # For the hooks' short paths: a recorded decision on it, as SymPy's value,
        self.truth: Any = None  # and as Python's.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Nothing of ours gets into a pickle or a deep copy.


class Decision(NamedTuple):
    subject: Shadow
    outcome: bool | int | float
    simplified: Any
    place: Place
    guarded: bool


class Computed(NamedTuple):
    simplified: Any
    is_size: bool
    place: Place


class Trace:
    def __init__(self) -> None:
        self.decisions: dict[tuple[Shadow, Any], Decision] = {}
        self.computed: dict[Shadow, Computed] = {}
        self.from_data: dict[Any, Place] = {}  # Where each data-dependent symbol was made.
        self.cache_hits = 0  # Torch's count of them when the backend was called.
        self.operations: dict[Meaning, Shadow] = {}
        self.integers: dict[int, Shadow] = {}
        self._other_leaves: dict[tuple[type, Any], Shadow] = {}  # With the type: 1, 1.0 and True are equal.
        self._guards_seen = 0

    def leaf(self, value: Any) -> Shadow:
        is_integer = type(value) is int
        leaves: dict[Any, Shadow] = self.integers if is_integer else self._other_leaves
        key = value if is_integer else (type(value), value)
        if (shadow := leaves.get(key)) is None:
            shadow = leaves[key] = Shadow((), value, ())
        return shadow

    def shadow_of(self, value: Any) -> Shadow:
        """Of a SymNode, or of a Python number. One that torch built straight from SymPy is taken on trust."""
        if type(value) is not SymNode:
            return self.leaf(value)
        node: Any = value
        if node.constant is not None:
            return self.leaf(node.constant)
        shadow: Shadow | None = node._gpucheck_shadow
        if shadow is None:
            shadow = node._gpucheck_shadow = self.leaf(node._expr)
        return shadow

    def operation(self, meaning: Meaning, simplified: Any) -> Shadow:
        if (shadow := self.operations.get(meaning)) is None:
            place = () if meaning[0] in _CONDITIONS else place_of_arithmetic()
            shadow = self.operations[meaning] = Shadow(meaning, simplified, place)
        return shadow

    def decide(self, subject: Shadow, outcome: bool | int | float, simplified: Any, env: Any) -> bool:
        """Returns whether the decision is on record."""
        if (subject, outcome) not in self.decisions:
            if env._suppress_guards_tls():
                return False
            guarded, self._guards_seen = len(env.guards) > self._guards_seen, len(env.guards)
            decision = Decision(subject, outcome, simplified, current_place(), guarded)
            self.decisions[subject, outcome] = decision
        return True

    def note_results(self, module: Any, key: str) -> None:
        """Notes the sizes of a graph's tensors, and the numbers that its tensor operations are given."""
        for node, value, is_size in _results(module, key):
            shadow = getattr(value.node, SHADOW, None)
            known = self.computed.get(shadow) if shadow else None
            if shadow and shadow.meaning and (not known or is_size > known.is_size):
                place = shadow.place or node.meta.get("stack_trace") or ()
                self.computed[shadow] = Computed(value.node._expr, is_size, place)


def _results(module: Any, key: str) -> Iterator[tuple[Any, Any, bool]]:
    for graph in (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.nodes:
            value = node.meta.get(key)
            if isinstance(value, SYMBOLIC):
                if any(_uses_as_data(user, key) for user in node.users):
                    yield node, value, False
                continue
            for tensor in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                    yield from ((node, n, True) for n in tensor.shape if isinstance(n, torch.SymInt))


def _uses_as_data(node: Any, key: str) -> bool:
    return node.op == "output" or isinstance(node.meta.get(key), (torch.Tensor, tuple, list))
