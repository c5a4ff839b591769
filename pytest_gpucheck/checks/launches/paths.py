"""Searches for a path on which a launch's status is lost."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_gpucheck.checks.launches.directives import Fact
from pytest_gpucheck.checks.launches.graph import Graph, Kind, Node
from pytest_gpucheck.checks.launches.lexer import Token
from pytest_gpucheck.checks.launches.limits import (
    MAX_CALL_DEPTH,
    MAX_SEARCH_STEPS,
    TOO_MANY_CALLS,
    Unreadable,
)
from pytest_gpucheck.checks.launches.program import Program, is_same_site
from pytest_gpucheck.checks.launches.vocabulary import BINDING_BLOCKS, DRIVER_LAUNCHES

Cause = Literal["launch", "cleared", "left", "dropped"]
_DECISIONS_SHOWN = 3  # In each function: the last ones before the status is lost.


@dataclass(frozen=True)
class Step:
    note: str
    token: Token
    follows: bool = True  # It happens after the step before.


Trail = tuple[Step, ...]


@dataclass(frozen=True)
class Loss:
    cause: Cause
    trail: Trail
    node: Node | None = None  # Where it happens.


class _State(NamedTuple):
    node: Node
    depth: int  # The fewest branches that have held the path since the launch.
    left_branch: bool  # The path has left a branch that holds the launch.

    def step(self, node: Node) -> _State:
        return _State(node, node.depth, True) if node.depth < self.depth else _State(node, *self[1:])


@dataclass
class _Outcome:
    """What becomes of a launch within one function."""

    loss: Loss | None = None
    exits: dict[bool, Trail] = field(default_factory=dict)  # By `left_branch`.


def _steps(note: str, node: Node) -> Trail:
    """A step inside a macro is shown at the macro's use."""
    token = node.macro_use or node.token
    return (Step(note, token),) if token and note else ()


class PathFinder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._known: dict[tuple[_State, tuple[Fact, ...]], _Outcome] = {}
        self._effort: Counter[Graph] = Counter()

    def find_loss(self, graph: Graph, launch: Node) -> Loss | None:
        """Fastest if a function's launches are asked about from the last to the first."""
        assert launch.token
        if launch.status_is_used:
            return None
        trail: Trail = ()
        if launch.macro_use:
            trail = (Step("in this use of the macro", launch.macro_use, follows=False),)
        if launch.token.text in DRIVER_LAUNCHES:
            return Loss("dropped", trail)
        return self._follow(graph, launch, False, trail, launch, set())

    def _follow(
        self,
        graph: Graph,
        origin: Node,
        left_branch: bool,
        trail: Trail,
        launch: Node,
        seen: set[tuple[Graph, bool]],
        depth: int = 0,
    ) -> Loss | None:
        """From the launch, or from a call that leads to it, and on into the callers."""
        if depth > MAX_CALL_DEPTH:
            raise Unreadable(TOO_MANY_CALLS)
        outcome = self._search(graph, origin, left_branch, launch)
        if outcome.loss:
            return Loss(outcome.loss.cause, trail + outcome.loss.trail, outcome.loss.node)
        for left, way_out in outcome.exits.items():
            if (graph, left) in seen:
                continue
            seen.add((graph, left))
            is_called = False
            for caller, call in self.program.callers(graph):
                is_called, is_bound = True, caller.name.startswith(BINDING_BLOCKS)
                note = f"`{graph.name}` returns to " + (
                    "Python, through this binding" if is_bound else "this call"
                )
                if loss := self._follow(
                    caller, call, left, trail + way_out + _steps(note, call), launch, seen, depth + 1
                ):
                    return loss
            if not is_called:
                return Loss("left", self._leave(graph, trail, way_out))
        return None

    def _leave(self, graph: Graph, trail: Trail, way_out: Trail) -> Trail:
        if graph.name.startswith(BINDING_BLOCKS):
            return trail
        subject = f"`{graph.name}`" if graph.name else "the file"
        if way_out and way_out[-1].token.text == "return":
            return (*trail, *way_out[:-1], Step(f"{subject} returns with no check", way_out[-1].token))
        unused = " (nothing in the project uses it)" if graph.definition.macro else ""
        return trail + way_out + _steps(f"{subject} ends with no check{unused}", graph.exit)

    def _search(self, graph: Graph, origin: Node, left_branch: bool, launch: Node) -> _Outcome:
        # Launches in neighbouring branches meet at the same point, and share what is known from there on.
        start = _State(origin, origin.depth, left_branch)
        parents: dict[_State, _State | None] = {}
        while (
            len(start.node.next) == 1 and start.node.next[0].kind is Kind.PASS and not start.node.next[0].note
        ):
            if start in parents:  # An endless loop.
                return _Outcome()
            parents[start] = None
            start = start.step(start.node.next[0])
        if start.node is not origin and (known := self._recall(start, origin)):
            return known
        outcome, met_itself = self._explore(graph, start, origin, launch)
        if start.node is not origin and not met_itself:
            self._known[start, origin.facts] = outcome
        return outcome

    def _recall(self, state: _State, origin: Node) -> _Outcome | None:
        known = self._known.get((state, origin.facts))
        return None if known and known.loss and known.loss.node is origin else known

    def _explore(self, graph: Graph, start: _State, origin: Node, launch: Node) -> tuple[_Outcome, bool]:
        outcome, met_itself = _Outcome(), False
        refuted = {(condition, not holds) for condition, holds in origin.facts}
        parents: dict[_State, _State] = {}
        queue = deque([start])

        def trail(state: _State, tail: Trail = ()) -> Trail:
            steps = list(reversed(tail))
            while len(steps) <= _DECISIONS_SHOWN:
                steps += _steps(state.node.note, state.node)
                state = parents[state]
                if state == start:
                    break
            return tuple(reversed(steps))

        while queue:
            previous = queue.popleft()
            self._effort[graph] += len(previous.node.next)
            if self._effort[graph] > MAX_SEARCH_STEPS:
                raise Unreadable(f"following its branches takes more than {MAX_SEARCH_STEPS:,} steps")
            for node in previous.node.next:
                state = previous.step(node)
                if state in parents or (refuted and not refuted.isdisjoint(node.facts)):
                    continue
                parents[state] = previous
                loss, goes_on = None, node.kind is not Kind.CHECK
                if known := self._recall(state, origin):
                    loss, goes_on = known.loss, False
                    for left_branch, way_out in known.exits.items():
                        outcome.exits.setdefault(left_branch, trail(state, way_out))
                elif node.kind is Kind.EXIT:
                    outcome.exits.setdefault(state.left_branch, trail(state))
                elif node.kind is Kind.CLEAR:
                    loss = Loss("cleared", _steps("the error is cleared, and never looked at", node), node)
                elif node.kind in (Kind.LAUNCH, Kind.CALL):
                    loss, goes_on = self._meet(graph, state, launch if node is origin else None)
                    met_itself |= node is origin and not (state.left_branch and node.depth > state.depth)
                if loss:
                    return _Outcome(Loss(loss.cause, trail(state, loss.trail), loss.node)), met_itself
                if goes_on:
                    queue.append(state)
        return outcome, met_itself

    def _meet(self, graph: Graph, state: _State, repeated: Node | None) -> tuple[Loss | None, bool]:
        """At a launch or call: the loss, and whether the path goes on. `repeated` is back by a loop."""
        node = state.node
        effect = self.program.effect(graph, node) if node.kind is Kind.CALL else None
        through = _steps(f"`{node.call.name}` is called", node) if node.call else ()
        for other, in_branch in effect.launches if effect else [(node, False)]:
            # The two conditions may exclude each other.
            if state.left_branch and (in_branch or node.depth > state.depth):
                continue
            if not (repeated and (repeated is other or (effect and is_same_site(repeated, other)))):
                return Loss("launch", through + _steps("another kernel is launched", other), node), False
        if effect and effect.clears:
            note = "the error is cleared, and never looked at"
            return Loss("cleared", through + _steps(note, effect.clears), node), False
        return None, effect.passes if effect else True
