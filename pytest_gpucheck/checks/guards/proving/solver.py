"""Asks Z3 about one problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import z3

from pytest_gpucheck.checks.guards.obligation import Problem
from pytest_gpucheck.checks.guards.proving import encoding
from pytest_gpucheck.checks.guards.proving.budget import Budget
from pytest_gpucheck.checks.guards.proving.encoding import Value
from pytest_gpucheck.checks.guards.terms import LEAVES, cone

# Z3's own measure of work. Unlike time, it gives the same verdicts on a busy machine.
_QUICK_EFFORT = 60_000
_STEP_EFFORT = 300_000
_GOAL_EFFORT = 3_000_000

z3.z3.Z3_DEBUG = False  # The API's checks of its arguments take a third of the time.


class Solver:
    """Torch's simplifications are proved one step at a time, which keeps each question small.

    A term whose step is proved is replaced by its simple form in everything built on it.
    """

    def __init__(self, problem: Problem, reaches: Sequence[int], budget: Budget) -> None:
        self._problem = problem
        self._budget = budget
        self._steps = dict(problem.steps)
        self._variables = [
            encoding.variable(f"v{i}", v.type, reaches[i]) for i, v in enumerate(problem.variables)
        ]
        self._literal: dict[int, Value] = {}
        self._reduced: dict[int, Value] = {}
        self._encoded: dict[tuple[Any, ...], Value] = {}
        self._stepped: dict[tuple[int, int], Value] = {}
        self._answers: dict[int, tuple[Any, bool]] = {}  # The formula is kept, or Z3 would reuse its id.
        self._premises: list[Any] = []
        self._linear: list[Any] = []
        for premise in problem.premises:
            value = self._as_written(premise)
            formula = z3.And(encoding.truth(value), *value.defined, *value.facts)
            self._premises.append(formula)
            if self._is_linear(premise):
                self._linear.append(formula)
        self._quick = z3.SimpleSolver()
        self._quick.add(*self._linear)
        self._quick.set(rlimit=_QUICK_EFFORT)

    def proves_quickly(self, goal: int) -> bool:
        value = self._simplified(goal)
        return value.constant is True or self._is_valid(encoding.truth(value), value, ())

    def proves(self, goal: int) -> bool:
        value = self._simplified(goal)
        question = self._negation(encoding.truth(value), value)
        return any(
            self._check([*premises, *question], _GOAL_EFFORT)[0] == z3.unsat
            for premises in (self._linear, self._premises)
        )

    def examples(
        self, refuting: int | None, most: int, below: tuple[Sequence[int], int] | None = None
    ) -> Iterator[list[Any]]:
        """Values that Z3 believes to pass the premises and fail the goal. `below` limits some of them."""
        formulas = list(self._premises)
        if refuting is None:
            pairs = zip(self._variables, self._problem.variables, strict=True)
            formulas += [v.expr == encoding.constant(x.traced).expr for v, x in pairs if x.traced is not None]
        else:
            value = self._simplified(refuting)
            formulas += self._negation(encoding.truth(value), value)
        if below:
            formulas += [z3.Abs(self._variables[number].expr) < below[1] for number in below[0]]
        for _ in range(most):
            answer, solver = self._check(formulas, _GOAL_EFFORT)
            if answer != z3.sat:
                return
            model = solver.model()
            found = [model.eval(variable.expr, model_completion=True) for variable in self._variables]
            yield [_python_number(number) for number in found]
            formulas.append(z3.Or([v.expr != n for v, n in zip(self._variables, found, strict=True)]))

    def _is_linear(self, root: int) -> bool:
        for position in cone(self._problem.terms, [root]):
            operation, *operands = self._problem.terms[position]
            value = self._literal[position]
            if value.facts:
                return False
            if operation in ("mul", "floordiv", "mod", "pow", "ratio"):
                fixed = [self._literal[operand].constant is not None for operand in operands]
                if not (any(fixed) if operation == "mul" else fixed[1] and operation != "pow"):
                    return False
        return True

    def _as_written(self, root: int) -> Value:
        if root not in self._literal:
            for position in cone(self._problem.terms, [root], self._literal):
                self._literal[position] = self._encode(position, self._literal)
        return self._literal[root]

    def _simplified(self, root: int) -> Value:
        for position in cone(self._problem.terms, [root], self._reduced):
            value = self._encode(position, self._reduced)
            if position in self._steps and value.constant is None:
                simple = self._as_written(self._steps[position])
                if (key := (id(value), id(simple))) not in self._stepped:
                    self._stepped[key] = self._after_step(value, simple)
                value = self._stepped[key]
            self._reduced[position] = value
        return self._reduced[root]

    def _encode(self, position: int, done: dict[int, Value]) -> Value:
        operation, *operands = self._problem.terms[position]
        if operation == "var":
            return self._variables[operands[0]]  # type: ignore[no-any-return]
        # Many terms are the same once their operands are simplified, and Z3's Python API is slow.
        values = [] if operation in LEAVES else [done[operand] for operand in operands]
        if (key := (operation, *(map(id, values) if values else operands))) not in self._encoded:
            if values:
                self._encoded[key] = encoding.apply(operation, values)
            else:
                self._encoded[key] = encoding.constant(
                    float(operands[0]) if operation == "float" else operands[0]
                )
        return self._encoded[key]

    def _after_step(self, value: Value, simple: Value) -> Value:
        if value is simple or value.type != simple.type:
            return value
        both = value._replace(facts=encoding.merged([value.facts, simple.facts]))
        if value.expr.eq(simple.expr) or self._is_valid(value.expr == simple.expr, both, (_STEP_EFFORT,)):
            return simple._replace(defined=value.defined) if value.defined or simple.defined else simple
        return value

    def _is_valid(self, claim: Any, context: Value, efforts: Sequence[int]) -> bool:
        claim = z3.simplify(claim, som=True, arith_lhs=True, sort_sums=True)
        if z3.is_true(claim):
            return True
        question = z3.And(self._negation(claim, context))
        if (key := question.get_id()) not in self._answers:
            self._budget.seconds_left()
            self._quick.push()
            self._quick.add(question)
            answer = self._quick.check()
            self._quick.pop()
            for effort in efforts:
                if answer != z3.unsat:
                    answer = self._check([*self._premises, question], effort)[0]
            self._answers[key] = question, answer == z3.unsat
        return self._answers[key][1]

    def _negation(self, claim: Any, context: Value) -> list[Any]:
        return [z3.Not(claim), *context.defined, *context.facts]

    def _check(self, formulas: Sequence[Any], effort: int) -> tuple[Any, Any]:
        solver = z3.Solver()
        solver.set(rlimit=effort, timeout=int(1000 * self._budget.seconds_left()) + 1)
        solver.add(*formulas)
        return solver.check(), solver


def _python_number(number: Any) -> int | float:
    if number.is_int():
        return int(number.as_long())
    return float((number.approx(20) if z3.is_algebraic_value(number) else number).as_fraction())
