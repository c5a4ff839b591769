"""Runs a problem in plain Python: to confirm a counterexample, to search for one, and to make it small."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pytest_gpucheck.checks.guards.obligation import Problem
from pytest_gpucheck.checks.guards.proving.budget import Budget
from pytest_gpucheck.checks.guards.terms import Term, cone, evaluate, variables_in

Values = list[Any]  # By variable.

_INTEGER_OPERATIONS = {"int", "add", "sub", "mul", "floordiv", "mod", "neg", "min", "max", "same"}
_MOST_POINTS = 100_000
_COMBINATIONS_WHEN_SHRINKING = 4096
_FAR = 2**128  # Beyond any bound that the recorder states.


def conjuncts(terms: Sequence[Term], roots: Sequence[int]) -> list[int]:
    found, pending = [], list(reversed(roots))
    while pending:
        term = terms[position := pending.pop()]
        if term[0] == "and":
            pending += reversed(term[1:])
        else:
            found.append(position)
    return list(dict.fromkeys(found))


def with_definitions(problem: Problem) -> Problem:
    """Substitutes the variables that a premise fixes, such as strides, so that the rest vary freely."""
    terms = list(problem.terms)
    premises = conjuncts(terms, problem.premises)

    def defines(name: int, meaning: int) -> bool:
        if terms[name][0] != "var":
            return False
        if problem.variables[terms[name][1]].type == "float":
            return bool(terms[meaning][0] == "float")
        return all(
            part != name and problem.variables[terms[part][1]].type == "int"
            if terms[part][0] == "var"
            else terms[part][0] in _INTEGER_OPERATIONS
            for part in cone(terms, [meaning])
        )

    for premise in premises:
        operation, *sides = terms[premise]
        if operation == "eq":
            for name, meaning in (sides, sides[::-1]):
                if defines(name, meaning):
                    terms[name] = ["same", meaning]
                    break
    return replace(problem, terms=terms, premises=premises)


def first_failure(problem: Problem, values: Values) -> int | None:
    """The first goal that is false although every premise holds. None also if Python would raise first."""
    results = evaluate(problem.terms, cone(problem.terms, [*problem.premises, *problem.goals]), values)
    if all(results[premise] for premise in problem.premises):
        for index, goal in enumerate(problem.goals):
            if not results[goal]:
                return None if results[goal] is None else index
    return None


class Replay:
    def __init__(self, original: Problem, reduced: Problem, budget: Budget) -> None:
        self._budget = budget
        self.problem = reduced
        self._premises = cone(reduced.terms, reduced.premises)
        self._positions = {term[1]: at for at, term in enumerate(original.terms) if term[0] == "var"}
        self.bounds = self._read_bounds()

    def admits(self, values: Values) -> bool:
        results = evaluate(self.problem.terms, self._premises, values)
        return all(results[premise] for premise in self.problem.premises)

    def completed(self, values: Values) -> Values:
        """With the variables that were substituted."""
        terms = self.problem.terms
        results = evaluate(terms, cone(terms, self._positions.values()), values)
        return [results[self._positions[i]] if i in self._positions else v for i, v in enumerate(values)]

    def refutes(self, goal: int, values: Values, order: Sequence[int] = ()) -> bool:
        result = evaluate(self.problem.terms, order or cone(self.problem.terms, [goal]), values)[goal]
        return result is not None and not result and self.admits(values)

    def search(self, goal: int, start: Values, reach: int) -> Values | None:
        """Tries the `reach` smallest values of each variable alone, then about as many combinations."""
        order = cone(self.problem.terms, [goal])
        free = variables_in(self.problem.terms, [goal])
        trials: list[Iterator[dict[int, Any]]] = [self._grid([number], reach) for number in free]
        if len(free) > 1:
            trials.append(self._combinations(free, reach))
        for change in itertools.chain([{}], *trials):
            if self.refutes(goal, values := _changed(start, change), order):
                return values
        return None

    def holds_everywhere(self, goal: int) -> bool:
        """A proof by trying every value, where the variables have few."""
        terms = self.problem.terms
        free = variables_in(terms, [goal])
        spans = [self.bounds[number][1] - self.bounds[number][0] + 1 for number in free]
        if any(self.problem.variables[n].type == "float" for n in free) or math.prod(spans) > _MOST_POINTS:
            return False
        premises = [p for p in self.problem.premises if set(variables_in(terms, [p])) <= set(free)]
        order, start = cone(terms, [goal, *premises]), [None] * len(self.problem.variables)
        for change in self._grid(free, _MOST_POINTS):
            results = evaluate(terms, order, _changed(start, change))
            if not results[goal] and all(results[premise] for premise in premises):
                return False
        return True

    def shrunk(self, goal: int, values: Values, start: Values, reach: int) -> Values:
        """Makes the variables that matter small, and puts the others back to where they were."""
        order = cone(self.problem.terms, [goal])
        free = variables_in(self.problem.terms, [goal])
        for number in range(len(values)):
            if number not in free and self.refutes(goal, trial := _changed(values, {number: start[number]})):
                values = trial
        if len(free) > 1:  # Sizes that depend on each other cannot shrink one at a time.
            for change in self._combinations(free, _COMBINATIONS_WHEN_SHRINKING):
                if _total(change.values()) >= _total(values[number] for number in free):
                    break
                if self.refutes(goal, trial := _changed(values, change), order):
                    values = trial
                    break
        for number in free * min(len(free), 2):
            for candidate in itertools.islice(self._candidates(number), reach):
                if abs(candidate) >= abs(values[number]):
                    break
                if self.refutes(goal, trial := _changed(values, {number: candidate}), order):
                    values = trial
                    break
        return values

    def _combinations(self, numbers: Sequence[int], most: int) -> Iterator[dict[int, Any]]:
        grid = self._grid(numbers, int(most ** (1 / len(numbers))))
        return iter(sorted(grid, key=lambda change: _total(change.values())))

    def _grid(self, numbers: Sequence[int], side: int) -> Iterator[dict[int, Any]]:
        axes = [itertools.islice(self._candidates(number), side) for number in numbers]
        for point in itertools.product(*axes):
            self._budget.seconds_left()
            yield dict(zip(numbers, point, strict=True))

    def _candidates(self, number: int) -> Iterator[Any]:
        """The variable's values, nearest to zero first."""
        if self.problem.variables[number].type == "float":
            return (sign * step / 20 for step in itertools.count() for sign in (1, -1))
        lowest, highest = self.bounds[number]
        up, down = range(max(lowest, 0), highest + 1), range(min(highest, -1), lowest - 1, -1)
        return (value for pair in itertools.zip_longest(up, down) for value in pair if value is not None)

    def _read_bounds(self) -> list[list[int]]:
        terms, bounds = self.problem.terms, [[-_FAR, _FAR] for _ in self.problem.variables]
        for premise in self.problem.premises:
            operation, *sides = terms[premise]
            if operation in ("le", "lt", "ge", "gt"):
                small, large = (terms[side] for side in (sides if operation[0] == "l" else sides[::-1]))
                gap = int(operation[1] == "t")
                if (small[0], large[0]) == ("int", "var"):
                    bounds[large[1]][0] = max(bounds[large[1]][0], small[1] + gap)
                elif (small[0], large[0]) == ("var", "int"):
                    bounds[small[1]][1] = min(bounds[small[1]][1], large[1] - gap)
        return bounds


def _total(numbers: Iterable[Any]) -> Any:
    return sum(map(abs, numbers))


def _changed(values: Values, change: dict[int, Any]) -> Values:
    changed = list(values)
    for number, value in change.items():
        changed[number] = value
    return changed
