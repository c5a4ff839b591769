"""Puts an obligation together from a trace, its inputs and its guards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from torch.fx.experimental import _config as config

from pytest_gpucheck.checks.guards import python_text
from pytest_gpucheck.checks.guards.obligation import (
    LARGEST_SIZE,
    MOST_ELEMENTS,
    Goal,
    Obligation,
    Problem,
    Stack,
    Variable,
)
from pytest_gpucheck.checks.guards.recording.places import Place, user_frames
from pytest_gpucheck.checks.guards.recording.sympy_forms import SympyForms
from pytest_gpucheck.checks.guards.recording.trace import Shadow, Trace
from pytest_gpucheck.checks.guards.terms import Table, Unsupported

Role = Literal["size", "stride", "number"]


def plain_number(value: Any) -> int | float | None:
    """A hint as a Python number. It may be symbolic itself, and must not be forced."""
    if type(value) in (int, float):
        return value if math.isfinite(value) else None
    if getattr(value, "is_Integer", False):
        return int(value)
    return float(value) if getattr(value, "is_Float", False) else None


class Builder:
    def __init__(self, env: Any, trace: Trace, home: Stack) -> None:
        self.env = env
        self.table = Table()
        self.forms = SympyForms(self.table, self._symbol_term)
        self.inputs: dict[str, int] = {}  # Terms by source text.
        self.symbols: dict[Any, int] = {}
        self.variables: list[Variable] = []
        self.names: list[str] = []
        self.assumptions: list[int] = []
        self.guards: dict[int, str] = {}
        self.goals: dict[int, Goal] = {}
        self.unread = ""
        self._trace = trace
        self._stacks: list[Stack] = [home]
        self._stack_numbers: dict[Place, int] = {(): 0}
        self._origins: list[tuple[int, int]] = []
        self._shadows: dict[Shadow, int] = {}
        self._steps: dict[int, tuple[int, int]] = {}

    def add_input(self, name: str, variable: Variable, role: Role) -> int:
        position = self.inputs[name] = self.table.add("var", len(self.variables))
        self.variables.append(variable)
        self.names.append(name)
        limit = MOST_ELEMENTS if role == "stride" else LARGEST_SIZE
        if abs(variable.traced or 0) > limit:
            limit = max(2**64, 2 * math.ceil(abs(variable.traced or 0)))
        self.assume_between(position, -limit if role == "number" else 0, limit)
        if role == "size" and variable.traced and config.backed_size_oblivious:
            self.assume_between(position, 1, None)  # This mode takes empty tensors on trust.
        return position

    def assume_between(self, position: int, lowest: Any, highest: Any) -> None:
        for operation, bound in (("ge", plain_number(lowest)), ("le", plain_number(highest))):
            if bound is not None:
                self.assumptions.append(self.table.add(operation, position, self.table.constant(bound)))

    def assume_range(self, symbol: Any, position: int) -> None:
        if bounds := self.env.var_to_range.get(symbol):
            self.assume_between(position, bounds.lower, bounds.upper)

    def assume_fits_in_memory(self, sizes: Sequence[int], traced: Sequence[Any]) -> None:
        if len(sizes) > 1 and math.prod(plain_number(size) or 1 for size in traced) <= MOST_ELEMENTS:
            self.assume_between(self.table.chain("mul", sizes), None, MOST_ELEMENTS)

    def add_guard(self, text: str) -> None:
        try:
            self.guards.setdefault(python_text.parse(text, self.table, self.inputs), text)
        except Unsupported as error:
            self.unread = self.unread or str(error)

    def add_relation(self, position: int, expression: Any) -> None:
        other = self.forms.term(expression)
        self._add_goal(Goal("relation", self.table.add("eq", position, other), position, other, 0))

    def finish(self, kind: Literal["compile", "export"]) -> Obligation:
        for assertions in self.env.deferred_runtime_asserts.values():
            self.assumptions += [self.forms.term(assertion.expr) for assertion in assertions]
        self._add_decisions()
        self._add_computed()
        problem = Problem(
            self.variables,
            self.table.terms,
            list(dict.fromkeys([*self.assumptions, *self.guards])),
            list(self.goals),
            [(position, simplified) for position, (simplified, _) in self._steps.items()],
        )
        return Obligation(
            kind,
            problem,
            self.names,
            list(self.goals.values()),
            list(self.guards.items()),
            self._stacks,
            [stack for _, stack in self._steps.values()],
            self._origins,
            self.unread,
        )

    def _add_decisions(self) -> None:
        for decision in self._trace.decisions.values():
            subject = condition = self._shadow_term(decision.subject)
            if decision.outcome is False:
                condition = self.table.add("not", subject)
            elif decision.outcome is not True:
                condition = self.table.add("eq", subject, self.table.constant(decision.outcome))
            simplified, stack = self.forms.term(decision.simplified), self._stack(decision.place)
            self._add_goal(Goal("decision", condition, subject, simplified, stack, decision.guarded))

    def _add_computed(self) -> None:
        for shadow, (expression, is_size, place) in self._trace.computed.items():
            final = expression.xreplace(self.env.replacements)
            subject, simplified = self._shadow_term(shadow), self.forms.term(final)
            if subject != simplified:
                exact = is_size or final.is_integer or final.is_Boolean or final.is_Relational
                condition = self.table.add("eq" if exact else "close", subject, simplified)
                stack = self._stack(place)
                self._add_goal(Goal("size" if is_size else "value", condition, subject, simplified, stack))

    def _add_goal(self, goal: Goal) -> None:
        self.goals.setdefault(goal.condition, goal)

    def _shadow_term(self, root: Shadow) -> int:
        known = self._shadows
        pending = [root]  # Not recursive: a loop in the user's code makes a long chain.
        while pending:
            shadow = pending[-1]
            if shadow in known:
                pending.pop()
            elif None in (operands := list(map(known.get, shadow.meaning[1:]))):
                pending += shadow.meaning[1:]
            else:
                known[pending.pop()] = self._translate(shadow, operands)
        return known[root]

    def _translate(self, shadow: Shadow, operands: list[Any]) -> int:
        if not shadow.meaning:
            if not hasattr(shadow.simplified, "is_Symbol") and not isinstance(shadow.simplified, int | float):
                raise Unsupported("the ragged size of a nested tensor")
            return self.forms.term(shadow.simplified)
        if (operation := shadow.meaning[0]) == "sum":
            position = self.table.chain("add", operands)
        else:
            position = self.table.add(operation, *operands)
        try:
            simplified = self.forms.term(shadow.simplified)
        except Unsupported:  # A step is only a hint.
            return position
        if simplified != position:
            self._steps.setdefault(position, (simplified, self._stack(shadow.place)))
        return position

    def _stack(self, place: Place) -> int:
        if place not in self._stack_numbers:
            self._stack_numbers[place] = len(self._stacks)
            self._stacks.append(user_frames(place))
        return self._stack_numbers[place]

    def _symbol_term(self, symbol: Any) -> int:
        """A symbol that is no input comes from data, or is torch's own. Runtime assertions hold its range."""
        if symbol not in self.symbols:
            if symbol in self.env.replacements:
                position = self.forms.term(self.env.replacements[symbol])
            else:
                from_data = symbol not in self.env.backed_var_to_val
                traced = plain_number(self.env.backed_var_to_val.get(symbol))
                variable = Variable("int" if symbol.is_integer else "float", traced, from_data)
                position = self.add_input(str(symbol), variable, "number")
                if symbol in self._trace.from_data:
                    self._origins.append(
                        (len(self.variables) - 1, self._stack(self._trace.from_data[symbol]))
                    )
            self.symbols[symbol] = position
            self.assume_range(symbol, position)
        return self.symbols[symbol]
