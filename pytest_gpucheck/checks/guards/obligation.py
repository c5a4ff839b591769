"""What is to be proved about one compiled graph, and the verdict. Plain data that travels as JSON."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_gpucheck.checks.guards.terms import Term

LARGEST_SIZE = 2**31  # Proofs hold for sizes and other numbers up to this, either side of zero.
MOST_ELEMENTS = 2**40  # And for input tensors with up to this many elements.

Stack = list[tuple[str, int, str]]  # File, line and function, innermost first.


class Variable(NamedTuple):
    type: Literal["int", "float"]
    traced: int | float | None  # None if it depends on data.
    chosen: bool = True  # Whether a caller can choose it, so that it may be part of a counterexample.


@dataclass
class Problem:
    """Do the premises imply every goal? Holds no name or line, so that equal problems are proved once."""

    variables: list[Variable]
    terms: list[Term]
    premises: list[int]
    goals: list[int]  # In the order of the trace.
    # Pairs of a term and what torch simplified it to. The prover uses only those that it can prove.
    steps: list[tuple[int, int]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        # execnet, which carries this between xdist's processes, refuses subclasses of tuple.
        return {**vars(self), "variables": [list(variable) for variable in self.variables]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Problem:
        return cls(**{**data, "variables": [Variable(*variable) for variable in data["variables"]]})

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json()).encode()).hexdigest()


class Goal(NamedTuple):
    """What a condition means to the user."""

    kind: Literal["decision", "size", "value", "relation"]  # A relation gives one input in terms of others.
    condition: int
    subject: int  # The term that was decided or computed, as the program wrote it.
    simplified: int  # What torch made of the subject.
    stack: int  # A position in `Obligation.stacks`.
    guarded: bool = False  # Whether torch added a guard for it.


@dataclass
class Obligation:
    # "once" is the converse of the others: a range of sizes implies the guards.
    kind: Literal["compile", "export", "once"]
    problem: Problem
    names: list[str]  # Of the variables, as torch's guards spell them.
    goals: list[Goal]
    guards: list[tuple[int, str]]  # Each enforced guard's term and text.
    stacks: list[Stack]  # The first is where the compiled function is; it may be empty.
    step_stacks: list[int]  # For each of the problem's steps.
    origins: list[tuple[int, int]]  # Each variable that comes from data, with its stack.
    unread: str = ""  # A guard with no translation. Without it, a proof stands but a counterexample does not.
    claim: str = ""  # For "once": the stated range, in words.
    varied: list[int] = field(default_factory=list)  # And the variables that it is about.

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "problem": self.problem.to_json(), "goals": [list(goal) for goal in self.goals]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Obligation:
        goals = [Goal(*goal) for goal in data["goals"]]
        return cls(**{**data, "problem": Problem.from_json(data["problem"]), "goals": goals})


class Verdict(NamedTuple):
    outcome: Literal["proved", "unsound", "undecided"]
    goal: int | None = None  # Which of the problem's goals fails, or is the first that stayed open.
    values: list[Any] | None = None  # The counterexample, by variable.
    reason: str = ""  # Why it is undecided.


def as_user_writes(source: str) -> str:
    """`L['x'].size()[0]` becomes `x.size(0)`."""
    source = re.sub(r"___as_tensor\((.*?)\)(\.item\(\))?", r"\1", source)
    source = re.sub(r"\b[LG]\['([\w.]+)'\]", r"\1", source)
    source = re.sub(r"\._(?:modules|parameters|buffers)\['([A-Za-z_]\w*)'\]", r".\1", source)
    return re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)", source)
