"""Builds the control flow of statements. What happens inside an expression is left to a subclass."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pytest_gpucheck.checks.launches.flow.graph import Graph, Kind, Node
from pytest_gpucheck.checks.launches.limits import MAX_NESTING, TOO_DEEP, Unreadable
from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.directives import Fact
from pytest_gpucheck.checks.launches.reading.lexer import ELSE, IF, OPENERS, is_name
from pytest_gpucheck.checks.launches.reading.outline import SCOPE_KEYWORDS
from pytest_gpucheck.checks.launches.reading.syntax import STATEMENT_KEYWORDS

_LITERALS = {"true": True, "1": True, "false": False, "0": False}
_ENDS_A_HEAD = frozenset((")", "const", "noexcept", "override"))


@dataclass(frozen=True)
class Targets:
    """Where the jumps of the code being read go."""

    returns: Node
    breaks: Node
    continues: Node
    switch: Node | None = None
    labels: dict[str, Node] = field(default_factory=dict)


class StatementReader(ABC):
    def __init__(self, code: Tokens, graph: Graph) -> None:
        self.code = code
        self.texts = code.texts
        self.graph = graph
        self.at = graph.entry  # The node that the next one follows.
        self.depth = 0
        self.facts: tuple[Fact, ...] = ()
        self.targets = Targets(graph.exit, graph.exit, graph.exit)
        self._nesting = 0
        self._has_default: set[Node] = set()

    @abstractmethod
    def expression(self, start: int, end: int, statement: int = -1) -> None: ...

    @abstractmethod
    def nested_function(self, head: int, brace: int) -> bool:
        """Reads a definition that a macro or a local class holds; False if this is none."""

    def node(self, kind: Kind = Kind.PASS, index: int | None = None, note: str = "") -> Node:
        return Node(kind, None if index is None else self.code.tokens[index], self.depth, self.facts, note)

    def go(self, node: Node) -> Node:
        self.at.next.append(node)
        self.at = node
        return node

    def end_path(self) -> None:
        self.at = self.node()

    def jump(self, target: Node) -> None:
        self.go(target)
        self.end_path()

    @contextlib.contextmanager
    def jumping_to(self, targets: Targets) -> Iterator[None]:
        outer, self.targets = self.targets, targets
        yield
        self.targets = outer

    @contextlib.contextmanager
    def arm(self, fork: Node | None, join: Node, index: int | None = None, note: str = "") -> Iterator[None]:
        self.at = fork or self.node()
        self.depth += 1
        self.go(self.node(index=index, note=note))
        yield
        self.depth -= 1
        self.go(join)

    def optional(self) -> contextlib.AbstractContextManager[None]:
        self.at.next.append(join := self.node())
        return self.arm(self.at, join)

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        # Brackets have their own limit; this one is for `if (a) if (b) ...` and `a ? b : c ? ...`.
        self._nesting += 1
        if self._nesting > 2 * MAX_NESTING + 2:
            raise Unreadable(TOO_DEEP)
        yield
        self._nesting -= 1

    def block(self, start: int, end: int) -> None:
        while start < end:
            start = self.statement(start, end)

    def statement(self, index: int, end: int) -> int:
        """Reads one statement, and returns the index past it."""
        texts = self.texts
        while index < end and texts[index] == "[" == texts[index + 1]:  # An attribute.
            index = self.code.after(index)
        if index >= end:
            return end
        text = texts[index]
        if text == ";":
            return index + 1
        if text in STATEMENT_KEYWORDS or text in ("{", IF):
            with self.deeper():
                return self._compound(index, end)
        if texts[index + 1] == ":" and is_name(text):
            self.go(self._label(text)).depth = self.depth
            return index + 2
        return self._simple(index, end)

    def _compound(self, index: int, end: int) -> int:
        match self.texts[index]:
            case "{":
                self.block(index + 1, self.code.partner[index])
                return self.code.after(index)
            case "if":
                return self._if(index, end)
            case "for" | "while":
                return self._loop(index, end)
            case "do":
                return self._do(index, end)
            case "switch":
                return self._switch(index, end)
            case "case" | "default":
                return self._case(index, end)
            case "try":
                return self._try(index, end)
            case "else":  # Of an `if` that a macro hides.
                with self.optional():
                    return self.statement(index + 1, end)
            case "return" | "break" | "continue" | "goto":
                return self._jump(index, end)
        return self._conditional_group(index)

    def _header(self, index: int, end: int) -> tuple[int, int]:
        """The inside of the parentheses after a keyword, past any `constexpr` or macro name."""
        opening = self.code.find("(", index, min(end, index + 4))
        if opening >= end or self.texts[opening] != "(":
            raise Unreadable(f"an `{self.texts[index]}` has no condition")
        return opening + 1, self.code.partner[opening]

    def _condition(self, start: int, end: int) -> bool | None:
        """Its value, if it is a literal."""
        self.expression(start, end)
        while self.texts[start] == "(" and self.code.partner[start] == end - 1:
            start, end = start + 1, end - 1
        return _LITERALS.get(self.texts[start]) if end - start == 1 else None

    def _if(self, index: int, end: int) -> int:
        join = self.node()
        while True:  # An `else if` is a further arm, not a further level.
            keyword = index
            start, close = self._header(index, end)
            value, fork = self._condition(start, close), self.at
            with self.arm(None if value is False else fork, join, keyword, "this condition holds"):
                index = self.statement(close + 1, end)
            has_else = index < end and self.texts[index] == "else"
            if has_else and index + 1 < end and self.texts[index + 1] == "if":
                self.at = self.node() if value else fork
                self.go(self.node(index=keyword, note="this condition is false"))
                index += 1
                continue
            with self.arm(None if value else fork, join, keyword, "this condition is false"):
                return self.statement(index + 1, end) if has_else else index

    def _loop(self, index: int, end: int) -> int:
        start, close = self._header(index, end)
        step = close
        if (first := self.code.find(";", start, close)) < close:
            self.expression(start, first, start)
            start, step = first + 1, self.code.find(";", first + 1, close)
        top, again, after = self.go(self.node()), self.node(), self.node()
        value = True if start == step else self._condition(start, step)
        if not value:
            self.at.next.append(self.node(index=index, note="this loop ends"))
            self.at.next[-1].next.append(after)
        if value is False:
            self.end_path()
        with self.jumping_to(replace(self.targets, breaks=after, continues=again)):
            past = self.statement(close + 1, end)
        self.go(again)
        self.expression(step + 1, close, step + 1)
        self.go(self.node(index=index, note="this loop repeats"))
        self.go(top)
        self.at = after
        return past

    def _do(self, index: int, end: int) -> int:
        top, again, after = self.go(self.node()), self.node(), self.node()
        with self.jumping_to(replace(self.targets, breaks=after, continues=again)):
            index = self.statement(index + 1, end)
        self.go(again)
        value: bool | None = False
        if index < end and self.texts[index] == "while":
            start, close = self._header(index, end)
            value = self._condition(start, close)
            index = close + 1 + (self.texts[close + 1] == ";")
        self.at.next += [after] * (not value) + [top] * (value is not False)
        self.at = after
        return index

    def _switch(self, index: int, end: int) -> int:
        start, close = self._header(index, end)
        self.expression(start, close)
        fork, after = self.go(self.node()), self.node()
        # The whole body is one branch: falling through to the next case does not leave it.
        with self.arm(None, after), self.jumping_to(replace(self.targets, breaks=after, switch=fork)):
            past = self.statement(close + 1, end)
        if fork not in self._has_default:
            with self.arm(fork, after, index, "no case matches"):
                pass
        return past

    def _case(self, index: int, end: int) -> int:
        is_default = self.texts[index] == "default"
        if is_default and self.texts[index + 1] != ":":
            return index + 1
        label = self.go(self.node(index=index, note="control reaches this case"))
        if fork := self.targets.switch:
            fork.next.append(label)
            if is_default:
                self._has_default.add(fork)
        return self.code.find(":", index, end) + 1

    def _try(self, index: int, end: int) -> int:
        index = self.statement(index + 1, end)
        join = self.go(self.node())
        while index < end and self.texts[index] == "catch":
            with self.arm(None, join):  # A path that throws has ended, so none comes in.
                index = self.statement(self._header(index, end)[1] + 1, end)
        return index

    def _label(self, name: str) -> Node:
        return self.targets.labels.setdefault(name, self.node())

    def _jump(self, index: int, end: int) -> int:
        keyword, stop = self.texts[index], self._simple_end(index + 1, end, blocks=False)
        if keyword == "goto":
            target = self._label(self.texts[index + 1])
        elif keyword == "return":
            self.expression(index + 1, stop)
            target = self.targets.returns
        else:
            target = self.targets.breaks if keyword == "break" else self.targets.continues
        self.go(self.node(index=index, note=f"this `{keyword}` is taken"))
        self.jump(target)
        return stop + (stop < end and self.texts[stop] == ";")

    def _conditional_group(self, index: int) -> int:
        close, outer, fork, join = self.code.partner[index], self.facts, self.at, self.node()
        opening = index
        while index <= close:
            marker = self.code.tokens[index]
            stop = self.code.find(ELSE, index + 1, close) if index < close else close + 1
            if (facts := marker.file.directives.facts.get(marker.start)) is not None:
                self.facts = outer + facts
                note = "the build takes this arm" if index < close else "the build leaves this part out"
                with self.arm(fork, join, index if index < close else opening, note):
                    self.block(index + 1, min(stop, close))
            index = stop
        self.facts, self.at = outer, join
        return close + 1

    def _simple_end(self, index: int, end: int, blocks: bool = True) -> int:
        """The `;`, or where the next statement starts if a macro stands without one, or a body's `{`."""
        texts, start, is_scope = self.texts, index, False
        while index < end:
            text = texts[index]
            if text in (";", IF) or text in STATEMENT_KEYWORDS:
                break
            if text in OPENERS:
                head = texts[index - 1]
                if (
                    text == "{"
                    and blocks
                    and (is_scope or head in _ENDS_A_HEAD or (head.isupper() and index - 1 == start))
                ):
                    break
                blocks = blocks and text != "["
                index = self.code.partner[index]
            elif text in SCOPE_KEYWORDS or text == "extern":
                is_scope = True
            elif text == "=":
                blocks = False
            index += 1
        return min(index, end)

    def _simple(self, index: int, end: int) -> int:
        stop = self._simple_end(index, end)
        if stop < end and self.texts[stop] == "{":
            if not self.nested_function(index, stop):
                self.expression(index, stop)
                with self.deeper(), self.arm(self.at, self.node()):  # The macro before it may be a condition.
                    self.block(stop + 1, self.code.partner[stop])
            return self.code.after(stop)
        if self.texts[index] not in ("template", "using", "typedef", "extern", "friend"):
            self.expression(index, stop, index)
        return max(index + 1, stop + (stop < end and self.texts[stop] == ";"))
