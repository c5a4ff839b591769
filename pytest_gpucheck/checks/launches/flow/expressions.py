"""Reads the launches, statuses, calls and lambdas inside expressions, and so completes a function's graph."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Iterator

from pytest_gpucheck.checks.launches import vocabulary
from pytest_gpucheck.checks.launches.flow.graph import Body, Graph, Kind, Node
from pytest_gpucheck.checks.launches.flow.statements import StatementReader, Targets
from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.expansion import Expansion, expand
from pytest_gpucheck.checks.launches.reading.lexer import CLOSERS, OPENERS, is_name
from pytest_gpucheck.checks.launches.reading.outline import Signature, read_head
from pytest_gpucheck.checks.launches.reading.source import Definition, Token
from pytest_gpucheck.checks.launches.reading.symbols import Call, View
from pytest_gpucheck.checks.launches.reading.syntax import (
    STATEMENT_KEYWORDS,
    Use,
    names_something,
    read_launch,
    use_of,
)

_PLAIN_ARGUMENTS = frozenset((",", "__FILE__", "__LINE__", "__func__", "__FUNCTION__", "__PRETTY_FUNCTION__"))
_STARTS_STATEMENTS = STATEMENT_KEYWORDS | {";"}


def read_body(definition: Definition, view: View, wanted: Collection[str] = ()) -> Body:
    """`wanted` are names that count as calls wherever they stand."""
    graph = Graph(definition, definition.name)
    if definition.signature:
        graph.exit.token = Token("}", definition.spans[0][1], definition.file)
    elif definition.tokens:
        graph.exit.token = definition.tokens[-1]
    for expansion in expand(definition, view, wanted):
        _ExpressionReader(expansion, graph, view, wanted).read()
    return Body(graph)


class _ExpressionReader(StatementReader):
    def __init__(self, expansion: Expansion, graph: Graph, view: View, wanted: Collection[str]) -> None:
        super().__init__(Tokens(expansion.tokens), graph)
        self.view = view
        self.wanted = wanted
        self.macro_uses = expansion.uses
        self.choices = expansion.choices
        self.body_start = 0
        self.lambdas: dict[str, Graph] = {}
        head = graph.definition.signature
        # A variable that is called is an object of its type, not a function of its name.
        self.object_types = dict.fromkeys(head.parameter_names if head else (), "auto")
        self.stored: list[tuple[Node, str]] = []  # Statuses in local variables.
        self.declared: dict[str, int] = {}  # Where each variable that may hold one was last declared.
        self.read_anywhere: set[str] = set()
        self.read_in_lambdas: set[str] = set()
        self.variables = {
            use.name
            for index, text in enumerate(self.texts)
            if text in vocabulary.RETURNS_STATUS and (use := self._use_of_call(index, -1)).kind == "stored"
        }

    def read(self) -> None:
        self.block(0, len(self.code))
        self.go(self.graph.exit)
        for node, variable in self.stored:
            self._settle(
                node,
                variable in self.read_in_lambdas
                or (variable in self.read_anywhere and _is_read(node, variable)),
            )

    def statement(self, index: int, end: int) -> int:
        if index in self.choices:
            self.go(self.node(Kind.CHOICE)).token = self.choices[index]
        return super().statement(index, end)

    def expression(self, start: int, end: int, statement: int = -1) -> None:
        texts, index = self.texts, start
        while index < end:
            text = texts[index]
            if text in vocabulary.LAUNCHES:
                index = self._launch(index, statement)
            elif is_name(text):
                index = self._name(index, end, statement)
            elif text == "[" and (body := self._lambda_body(index, start, end)):
                self._lambda(index, body)
                index = self.code.after(body)
            elif text in OPENERS:
                self._inside(index, statement)
                index = self.code.after(index)
            elif text == "?":
                index = self._choice(index, end)
            else:
                index += 1

    def _inside(self, opening: int, statement: int = -1) -> None:
        """Brackets hold an expression or, as a macro's arguments may, statements."""
        index, close = opening + 1, self.code.partner[opening]
        while index < close and self.texts[index] not in _STARTS_STATEMENTS:
            index = self.code.after(index)
        if index < close:
            self.block(opening + 1, close)
        else:
            self.expression(opening + 1, close, statement)

    def _choice(self, index: int, end: int) -> int:
        colon, open_choices = index + 1, 1
        while colon < end and (
            open_choices := open_choices + (self.texts[colon] == "?") - (self.texts[colon] == ":")
        ):
            colon = self.code.after(colon)
        stop = self.code.find(",", colon, end)
        fork, join = self.at, self.node()
        for first, last in ((index + 1, min(colon, end)), (colon + 1, stop)):
            with self.deeper(), self.arm(fork, join):
                self.expression(first, last)
        return stop

    def _event(self, kind: Kind, index: int) -> Node:
        node = self.go(self.node(kind, index))
        position = bisect.bisect_right(self.macro_uses, index, key=lambda use: use[0])
        if (
            position
            and index < (use := self.macro_uses[position - 1])[1]
            and use[2].start != self.code.tokens[index].start
        ):
            node.macro_use = use[2]
        self.graph.events.append(node)
        return node

    def _launch(self, index: int, statement: int) -> int:
        if not (launch := read_launch(self.code, index)):
            return index + 1
        self.expression(launch.arguments.start, launch.arguments.stop)
        node = self._event(Kind.LAUNCH, index)
        if self.texts[index] in vocabulary.RETURNS_STATUS:
            self._follow_status(node, index, statement)
        return launch.end

    def _use_of_call(self, index: int, statement: int) -> Use:
        opening = self.code.after_template_arguments(index + 1)
        if self.texts[opening] != "(":
            return Use("used")
        return use_of(self.code, self.code.qualified_start(index), self.code.after(opening), statement)

    def _follow_status(self, node: Node, index: int, statement: int) -> None:
        use = self._use_of_call(index, statement)
        if use.kind == "stored" and self._is_local(use.name):
            self.stored.append((node, use.name))
        else:
            self._settle(node, not self._is_dropped(use))

    def _is_dropped(self, use: Use) -> bool:
        if use.kind != "passed":
            return use.kind == "dropped"
        callees = self.view.functions(use.name)
        return bool(callees) and all(map(_ignores_first_argument, callees))

    def _is_local(self, name: str) -> bool:
        if name in self.declared:
            return self.declared[name] >= self.body_start
        head = self.graph.definition.signature
        parameters = head.parameters if head and not self.body_start else ()
        return any(parameter[-1] == name and "&" not in parameter for parameter in parameters)

    def _settle(self, node: Node, is_used: bool) -> None:
        if node.kind is Kind.LAUNCH:
            node.status_is_used = is_used
        elif not is_used:
            node.kind = Kind.CLEAR if node.token and node.token.text in vocabulary.GETS_ERROR else Kind.PASS

    def _name(self, index: int, end: int, statement: int) -> int:
        texts, name = self.texts, self.texts[index]
        following, before = texts[index + 1], texts[index - 1]
        if name == "throw":
            self.expression(index + 1, end)
            self.end_path()
            return end
        if name in self.variables and before not in (".", "->", "::"):
            self._variable(index, end, statement)
        opening = self.code.after_template_arguments(index + 1) if following == "<" else index + 1
        if texts[opening] == "(" or (name in self.lambdas and following != "="):
            return self._call(index, opening, statement)
        if following in (";", "{", "=") and (before == ">" or names_something(before)):
            self.object_types[name] = texts[self.code.before_template_arguments(index - 1)]
        elif (index == statement and index + 1 == end) or name in self.view.symbols.check_names:
            self._call(index, index + 1, statement)  # A macro with no arguments.
        elif name in self.wanted and before not in (".", "->"):
            self._event(Kind.CALL, index).call = Call(name, self._qualifier(index))
        elif texts[opening : opening + 3] == ["{", "}", "("]:
            return self._call(index, opening + 2, statement)
        return index + 1

    def _qualifier(self, index: int) -> str:
        return (
            self.texts[self.code.before_template_arguments(index - 2)]
            if self.texts[index - 1] == "::"
            else ""
        )

    def _variable(self, index: int, end: int, statement: int) -> None:
        texts, name = self.texts, self.texts[index]
        in_list = (
            texts[index - 1] == ","
            and texts[statement].endswith(("Error_t", "result"))
            and texts[index + 1] in "=,;"
        )
        if is_declaration := in_list or names_something(texts[index - 1]):
            self.declared[name] = -1 if "static" in texts[max(0, index - 3) : index] else index
        if is_declaration or (texts[index + 1] == "=" and name not in texts[index + 1 : end]):
            self.go(self.node(Kind.WRITE, index))
        elif not self._is_dropped(use_of(self.code, index, index + 1, statement)):
            self.go(self.node(Kind.READ, index))
            self.read_anywhere.add(name)
            if self.declared.get(name, -1) < self.body_start > 0:
                self.read_in_lambdas.add(name)

    def _call(self, index: int, opening: int, statement: int) -> int:
        texts, name = self.texts, self.texts[index]
        has_arguments = texts[opening] == "("
        past = self.code.after(opening) if has_arguments else index + 1
        for at in range(index + 2, opening if self.wanted else 0):
            if texts[at] in self.wanted:
                self._event(Kind.CALL, at).call = Call(texts[at], is_template_argument=True)
        first_event = len(self.graph.events)
        if has_arguments:
            self._arguments(name, opening, statement)
        inner = [node for node in self.graph.events[first_event:] if node.kind in (Kind.LAUNCH, Kind.CALL)]
        before = texts[self.code.qualified_start(index) - 1]
        at_file_scope = not self.graph.name and not self.depth
        if (names_something(before) and not before.isupper()) or (
            at_file_scope and before in (">", "*", "&")
        ):
            return past  # A declaration.
        if name in vocabulary.TORCH_CHECKS or name in self.view.symbols.check_names:
            self._event(Kind.CHECK, index)
        elif name in vocabulary.GETS_ERROR or name in vocabulary.PEEKS_ERROR:
            self._follow_status(self._event(Kind.CHECK, index), index, statement)
        elif name in vocabulary.CLEARS_ERROR:
            self._event(Kind.CLEAR, index)
        else:
            node = self._event(Kind.CALL, index)
            joint = texts[index - 1]
            node.call = Call(
                name if joint in (".", "->", "::") else self.object_types.get(name, name),
                self._qualifier(index),
                joint in (".", "->"),
                len(self.code.arguments(opening + 1, past - 1)) if has_arguments else 0,
            )
            arguments = (texts[at] for at in range(opening + 1, past - 1))
            node.has_plain_arguments = all(text in _PLAIN_ARGUMENTS or text[0] == '"' for text in arguments)
            node.inner = inner
            if (
                not node.call.on_object
                and (target := self.lambdas.get(name))
                and target.lambda_uses is not None
            ):
                node.target = target
                target.lambda_uses.append((self.graph, node))
            elif self._never_returns(index):
                self.end_path()
        return past

    def _never_returns(self, index: int) -> bool:
        name, first_argument = self.texts[index], self.texts[index + 2 : index + 4]
        if name in vocabulary.ASSERTIONS:
            return first_argument[0] in ("false", "0") and first_argument[1] in (",", ")", "&&")
        if name == "LOG":
            return first_argument[0] == "FATAL"
        is_final = name in vocabulary.NEVER_RETURNS or self.view.never_returns(name)
        return is_final and self.texts[index - 1] not in (".", "->")

    def _arguments(self, callee: str, opening: int, statement: int) -> None:
        close = self.code.partner[opening]
        if "DISPATCH_CASE" in callee or "PRIVATE_CASE" in callee:
            with self.optional():
                self._inside(opening)
        elif len(lambdas := self._lambda_arguments(opening)) > 1:  # The callee may run only one of them.
            for argument in self.code.arguments(opening + 1, close):
                with self.optional() if argument.start in lambdas else contextlib.nullcontext():
                    self.expression(argument.start, argument.stop)
        elif opening + 1 < close:
            self._inside(opening, statement)

    def _lambda_arguments(self, opening: int) -> list[int]:
        found, index = [], opening + 1
        while self.texts[index] not in CLOSERS:
            if self.texts[index] == ";":
                return []
            if self.texts[index] == "[" and self.texts[index - 1] in ("(", ","):
                found.append(index)
            index = self.code.after(index)
        return found

    def _lambda_body(self, index: int, start: int, end: int) -> int | None:
        before = self.texts[index - 1]
        if index > start and (names_something(before) or before in (")", "]", ">") or before[0] == '"'):
            return None
        at = self.code.after(index)
        for _ in range(64):
            if at >= end or self.texts[at] in (";", "=") or self.texts[at] in CLOSERS:
                break
            if self.texts[at] == "{":
                return at
            at = self.code.after(at)
        return None

    def _lambda(self, index: int, brace: int) -> None:
        close, name = self.code.partner[brace], self.texts[index - 2]
        is_named = self.texts[index - 1] == "=" and is_name(name) and self.texts[index - 3] not in (".", "->")
        if is_named and self.texts[close + 1] != "(":
            graph = Graph(self.graph.definition, name, lambda_uses=[])
            with self._within(graph, brace):
                self.block(brace + 1, close)
            self.lambdas[name] = graph
        else:  # It runs once, in place.
            after = self.node()
            with self.jumping_to(Targets(after, after, after)):
                self.block(brace + 1, close)
            self.go(after)

    def nested_function(self, head: int, brace: int) -> bool:
        signature = read_head(self.texts[head:brace])
        if not isinstance(signature, Signature) or signature.name.isupper():
            return False
        if (close := self.code.partner[brace]) > brace + 1:
            outer = self.graph.definition
            definition = Definition(signature.name, outer.file, outer.code, [(0, 0)], signature)
            with self._within(Graph(definition, signature.name), brace):
                self.block(brace + 1, close)
        return True

    @contextlib.contextmanager
    def _within(self, graph: Graph, brace: int) -> Iterator[None]:
        outer = self.graph, self.at, self.depth, self.body_start
        self.graph.nested.append(graph)
        graph.exit.token = self.code.tokens[self.code.partner[brace]]
        self.graph, self.at, self.depth, self.body_start = graph, graph.entry, 0, brace
        with self.jumping_to(Targets(graph.exit, graph.exit, graph.exit)):
            yield
        self.go(graph.exit)
        self.graph, self.at, self.depth, self.body_start = outer


def _ignores_first_argument(function: Definition) -> bool:
    head = function.signature
    if not head or not head.parameters or head.name in head.scopes:  # A constructor may store it in its head.
        return False
    return function.words.isdisjoint(head.parameters[0][1:])


def _is_read(start: Node, variable: str) -> bool:
    """Whether any path reads the variable before it is overwritten."""
    queue, seen = list(start.next), set(start.next)
    for node in queue:
        if node.kind in (Kind.READ, Kind.WRITE) and node.token and node.token.text == variable:
            if node.kind is Kind.READ:
                return True
            continue
        fresh = [following for following in node.next if following not in seen]
        seen.update(fresh)
        queue += fresh
    return False
