"""A function's control flow, reduced to what matters to a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from pytest_gpucheck.checks.launches.reading.directives import Fact
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile, Token
from pytest_gpucheck.checks.launches.reading.symbols import Call


class Kind(Enum):
    PASS = auto()
    EXIT = auto()
    LAUNCH = auto()
    CHECK = auto()
    CLEAR = auto()
    CALL = auto()
    CHOICE = auto()  # Of one of a macro's definitions.
    READ = auto()  # Of a variable that holds a status.
    WRITE = auto()


@dataclass(slots=True, eq=False)
class Node:
    kind: Kind
    token: Token | None
    depth: int  # How many branches hold it.
    facts: tuple[Fact, ...] = ()  # What the #if groups around it require.
    note: str = ""  # How a path through here is told to the user.
    next: list[Node] = field(default_factory=list, repr=False)
    macro_use: Token | None = None  # The name in the function's own text that it was expanded from.
    status_is_used: bool = False  # A launch that returns its status, and so is its own check.
    call: Call | None = None
    target: Graph | None = None  # The named lambda that is called.
    has_plain_arguments: bool = False  # None but strings, __FILE__ and the like.
    inner: list[Node] | None = None  # The launches and calls in a call's arguments.


@dataclass(eq=False)
class Graph:
    definition: Definition  # For a lambda, the function around it.
    name: str
    entry: Node = field(default_factory=lambda: Node(Kind.PASS, None, 0))
    exit: Node = field(default_factory=lambda: Node(Kind.EXIT, None, 0))
    events: list[Node] = field(default_factory=list)  # Its launches, checks and calls.
    nested: list[Graph] = field(default_factory=list)
    lambda_uses: list[tuple[Graph, Node]] | None = None  # None if it is no named lambda.

    @cached_property
    def callers_key(self) -> Hashable:
        """Equal for the specialisations of a template, since calls are matched by name."""
        head = self.definition.signature
        return (self.definition.file, head) if head and self.lambda_uses is None else self

    def family(self) -> Iterator[Graph]:
        yield self
        for graph in self.nested:
            yield from graph.family()


class Body:
    """The graphs of one definition, with their launches by place and their calls by name."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.launches: defaultdict[tuple[SourceFile, int], list[tuple[Graph, Node]]] = defaultdict(list)
        self.calls: defaultdict[str, list[tuple[Graph, Node]]] = defaultdict(list)
        for member in graph.family():
            for node in member.events:
                if node.kind is Kind.LAUNCH and node.token:
                    self.launches[node.token.file, node.token.start].append((member, node))
                elif node.call and not node.target:
                    self.calls[node.call.name].append((member, node))
