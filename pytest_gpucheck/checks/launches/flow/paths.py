"""Searches for a path on which a launch's status is lost."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pytest_gpucheck.checks.launches.flow.graph import Graph, Kind, Node
from pytest_gpucheck.checks.launches.flow.program import Effect, Program, is_same_site
from pytest_gpucheck.checks.launches.limits import (
    MAX_CALL_DEPTH,
    MAX_SEARCH_STEPS,
    TOO_MANY_CALLS,
    Unreadable,
)
from pytest_gpucheck.checks.launches.reading.directives import Fact
from pytest_gpucheck.checks.launches.reading.source import Token
from pytest_gpucheck.checks.launches.vocabulary import BINDING_BLOCKS, DRIVER_LAUNCHES, sounds_like_a_check

Cause = Literal["launch", "cleared", "left", "dropped"]
_Exit = tuple[Hashable, bool]  # Who returns, and whether the path has left a branch.
_CLEARED = "the error is cleared, and never looked at"
_NEAR = 30  # In nodes.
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
    near_miss: Token | None = None  # A name that its author may have taken for a check, where it is defined.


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


def _ending(graph: Graph, trail: Trail, way_out: Trail) -> Trail:
    if graph.name.startswith(BINDING_BLOCKS):
        return trail
    subject = f"`{graph.name}`" if graph.name else "the file"
    if way_out and way_out[-1].token.text == "return":
        return (*trail, *way_out[:-1], Step(f"{subject} returns with no check", way_out[-1].token))
    unused = " (nothing in the project uses it)" if graph.definition.macro else ""
    return trail + way_out + _steps(f"{subject} ends with no check{unused}", graph.exit)


class PathFinder:
    """Keeps what one search has learnt for the next, which makes many launches in one function cheap."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outcomes: dict[tuple[_State, tuple[Fact, ...]], _Outcome] = {}
        self.safe_exits: set[_Exit] = set()
        self.effort: Counter[Graph] = Counter()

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
        search = _Search(self, launch)
        loss = search.follow(graph, _State(launch, launch.depth, False), trail)
        if not (loss or search.repeats):
            self.safe_exits |= search.exits
        return loss and replace(loss, near_miss=self._near_miss(graph, launch, loss))

    def _near_miss(self, graph: Graph, node: Node, loss: Loss) -> Token | None:
        view = self.program.symbols.view(graph.definition.file)
        for _ in range(_NEAR):
            if (
                len(node.next) != 1
                or (node := node.next[0]) is loss.node
                or node.kind in (Kind.LAUNCH, Kind.CHECK)
            ):
                break
            name = node.call.name if node.call else ""
            if node.kind is Kind.CHOICE or name.endswith("Synchronize"):
                return node.token
            if node.has_plain_arguments and sounds_like_a_check(name):
                for found in view.macros(name) or view.functions(name):
                    return Token(name, found.spans[0][0], found.file)
        return None


class _Search:
    """For one launch."""

    def __init__(self, finder: PathFinder, launch: Node) -> None:
        self.finder = finder
        self.program = finder.program
        self.launch = launch
        self.exits: set[_Exit] = set()
        self.repeats = 0  # How often a loop has led back to the launch, which excuses it alone.

    def follow(self, graph: Graph, start: _State, trail: Trail, calls: int = 0) -> Loss | None:
        """From the launch, or from a call that leads to it, and on into the callers."""
        if calls > MAX_CALL_DEPTH:
            raise Unreadable(TOO_MANY_CALLS)
        outcome = self._explore(graph, start, start.node)
        if outcome.loss:
            return replace(outcome.loss, trail=trail + outcome.loss.trail)
        for left_branch, way_out in outcome.exits.items():
            if (way := (graph.callers_key, left_branch)) in self.exits or way in self.finder.safe_exits:
                continue
            self.exits.add(way)
            # A `return` that no condition leads to is not worth a step.
            way_up, is_called = way_out if len(way_out) > 1 else (), False
            for caller, call in self.program.callers(graph):
                is_called = True
                place = (
                    "Python, through this binding" if caller.name.startswith(BINDING_BLOCKS) else "this call"
                )
                further = trail + way_up + _steps(f"`{graph.name}` returns to {place}", call)
                if loss := self.follow(caller, _State(call, call.depth, left_branch), further, calls + 1):
                    return loss
            if not is_called:
                return Loss("left", _ending(graph, trail, way_out))
        return None

    def _recall(self, state: _State, origin: Node) -> _Outcome | None:
        known = self.finder.outcomes.get((state, origin.facts))
        return None if known and known.loss and known.loss.node is origin else known

    def _remember(self, graph: Graph, state: _State, origin: Node) -> _Outcome:
        repeats, outcome = self.repeats, self._explore(graph, state, origin)
        if repeats == self.repeats:
            self.finder.outcomes[state, origin.facts] = outcome
        return outcome

    def _explore(self, graph: Graph, start: _State, origin: Node) -> _Outcome:
        """Breadth first, so that the path shown is a shortest one."""
        outcome, queue = _Outcome(), deque([start])
        refuted = {(condition, not holds) for condition, holds in origin.facts}
        parents: dict[_State, _State] = {}

        def trail(state: _State, tail: Trail = ()) -> Trail:
            steps = list(reversed(tail))
            while len(steps) <= _DECISIONS_SHOWN:
                steps += _steps(state.node.note, state.node)
                if (state := parents[state]) == start:
                    break
            return tuple(reversed(steps))

        while queue:
            previous = queue.popleft()
            self.finder.effort[graph] += len(previous.node.next)
            if self.finder.effort[graph] > MAX_SEARCH_STEPS:
                raise Unreadable(f"following its branches takes more than {MAX_SEARCH_STEPS:,} steps")
            for node in previous.node.next:
                state = previous.step(node)
                if state in parents or (refuted and not refuted.isdisjoint(node.facts)):
                    continue
                parents[state] = previous
                known = self._recall(state, origin)
                # Where a launch's branch rejoins the others, their launches will come by too.
                if (
                    not known
                    and start.node is origin
                    and node.depth < previous.depth
                    and node.kind is Kind.PASS
                ):
                    known = self._remember(graph, state, origin)
                if known:
                    loss, goes_on = known.loss, False
                    for left_branch, way_out in known.exits.items():
                        outcome.exits.setdefault(left_branch, trail(state, way_out))
                else:
                    loss, goes_on = self._meet(graph, state, origin)
                if node.kind is Kind.EXIT:
                    outcome.exits.setdefault(state.left_branch, trail(state))
                if loss:
                    return _Outcome(replace(loss, trail=trail(state, loss.trail)))
                if goes_on:
                    queue.append(state)
        return outcome

    def _meet(self, graph: Graph, state: _State, origin: Node) -> tuple[Loss | None, bool]:
        """The loss at this node, and whether the path goes on."""
        node = state.node
        if node.kind is Kind.CLEAR:
            return Loss("cleared", _steps(_CLEARED, node), node), False
        if node.kind not in (Kind.LAUNCH, Kind.CALL):
            return None, node.kind is not Kind.CHECK
        effect = self.program.effect(graph, node) if node.call else Effect(True, launches=[(node, False)])
        through = _steps(f"`{node.call.name}` is called", node) if node.call else ()
        for other, in_branch in effect.launches:
            if state.left_branch and (in_branch or node.depth > state.depth):
                continue  # The two conditions may exclude each other.
            if node is not origin or not is_same_site(self.launch, other):
                return Loss("launch", through + _steps("another kernel is launched", other), node), False
            self.repeats += 1
        if effect.clears:
            return Loss("cleared", through + _steps(_CLEARED, effect.clears), node), False
        return None, effect.passes
