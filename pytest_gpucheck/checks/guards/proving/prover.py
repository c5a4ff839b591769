"""Decides a problem: proved, unsound with a counterexample that Python confirms, or undecided."""

from __future__ import annotations

from pytest_gpucheck.checks.guards.obligation import Problem, Verdict
from pytest_gpucheck.checks.guards.proving.budget import TOO_SLOW, Budget, OutOfTime
from pytest_gpucheck.checks.guards.proving.replay import Replay, Values, first_failure, with_definitions
from pytest_gpucheck.checks.guards.proving.solver import Solver
from pytest_gpucheck.checks.guards.terms import Unsupported, variables_in

VACUOUS = "vacuous: the guards are not shown to accept the traced input"
OPEN = "undecided: Z3 found neither a proof nor a counterexample"

_NEAR, _FAR = 300, 20_000  # How many values of a variable are tried before Z3's models, and after.
_MOST_MODELS = 4


def decide(problem: Problem, seconds: float) -> Verdict:
    """`seconds` is CPU time. Z3 can outrun it, so the caller must be ready to kill this process."""
    prover = None
    try:
        prover = _Prover(problem, Budget(seconds))
        return prover.decide()
    except Unsupported as error:
        return Verdict("undecided", reason=f"unsupported: {error}")
    except OutOfTime:
        return (prover and prover.refuted) or Verdict("undecided", reason=TOO_SLOW)


class _Prover:
    def __init__(self, original: Problem, budget: Budget) -> None:
        self.original = original
        self.problem = with_definitions(original)
        self.replay = Replay(original, self.problem, budget)
        self.solver = Solver(self.problem, [max(map(abs, ends)) for ends in self.replay.bounds], budget)
        self.refuted: Verdict | None = None  # The best counterexample so far.

    def decide(self) -> Verdict:
        start = self._traced_input()
        if start is None:
            return Verdict("undecided", reason=VACUOUS)
        goals = self.problem.goals
        # A cheap look at every goal comes first, so that one hard goal cannot hide a plain fault.
        hard = []
        for index, goal in enumerate(goals):
            if not self.solver.proves_quickly(goal):
                if self._accept(goal, self.replay.search(goal, start, _NEAR), start):
                    break
                hard.append(index)
        still_open = []
        for index in hard:
            if self.refuted and index >= (self.refuted.goal or 0):
                break
            if not (self.solver.proves(goals[index]) or self.replay.holds_everywhere(goals[index])):
                still_open.append(index)
                self._search_further(goals[index], start)
        if self.refuted:
            return self.refuted
        return Verdict("undecided", still_open[0], reason=OPEN) if still_open else Verdict("proved")

    def _traced_input(self) -> Values | None:
        """With values from Z3 for whatever depends on data."""
        traced = [variable.traced for variable in self.problem.variables]
        if None not in traced:
            return traced if self.replay.admits(traced) else None
        for guess in (2, 1):  # Usually enough, and far cheaper.
            if self.replay.admits(values := [guess if value is None else value for value in traced]):
                return values
        return next(filter(self.replay.admits, self.solver.examples(None, _MOST_MODELS)), None)

    def _search_further(self, goal: int, start: Values) -> None:
        free = variables_in(self.problem.terms, [goal])
        for values in self.solver.examples(goal, _MOST_MODELS):
            if self.replay.refutes(goal, values) and self._accept(goal, values, start):
                self._bisect(goal, free, start)
                return
        self._accept(goal, self.replay.search(goal, start, _FAR), start)

    def _bisect(self, goal: int, free: list[int], start: Values) -> None:
        """Brings down the largest value of a counterexample that is too far out to be found by counting."""
        low = 0
        while self.refuted and self.refuted.values:
            high = int(max((abs(self.refuted.values[number]) for number in free), default=0))
            if high <= max(low, _NEAR):
                return
            middle = (low + high + 1) // 2
            models = self.solver.examples(goal, _MOST_MODELS, (free, middle))
            if not any(self.replay.refutes(goal, v) and self._accept(goal, v, start) for v in models):
                low = middle

    def _accept(self, goal: int, values: Values | None, start: Values) -> bool:
        if values is None:
            return False
        values = self.replay.completed(self.replay.shrunk(goal, values, start, _FAR))
        index = first_failure(self.original, values)
        if index is None:
            return False
        involved = variables_in(self.problem.terms, [self.problem.goals[index]])
        if not all(self.problem.variables[number].chosen for number in involved):
            return False
        self.refuted = Verdict("unsound", index, values)
        return True
