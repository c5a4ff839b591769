"""The project as functions that use each other: their graphs, their users, and what a call does."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pytest_gpucheck.checks.launches import vocabulary
from pytest_gpucheck.checks.launches.flow.expressions import read_body
from pytest_gpucheck.checks.launches.flow.graph import Body, Graph, Kind, Node
from pytest_gpucheck.checks.launches.limits import MAX_CALL_DEPTH, TOO_MANY_CALLS, Unreadable
from pytest_gpucheck.checks.launches.reading.outline import Signature
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile
from pytest_gpucheck.checks.launches.reading.symbols import Call, Callees, Symbols

CallSite = tuple[Graph, Node]
_FEW_FILES = 16  # Up to so many, it is quicker to read them only until the matter is settled.


@dataclass
class Effect:
    """What a call does to a launch that is unchecked so far."""

    passes: bool = False  # Some path returns without a check.
    clears: Node | None = None
    # The launches reached before a check, each with whether a branch holds it. Two of each kind tell enough.
    launches: list[tuple[Node, bool]] = field(default_factory=list)

    def add_launch(self, node: Node, in_branch: bool) -> None:
        alike = [other for other, flag in self.launches if flag == in_branch]
        if len(alike) < 2 and not any(is_same_site(node, other) for other in alike):
            self.launches.append((node, in_branch))

    def absorb(self, other: Effect, in_branch: bool) -> None:
        self.clears = self.clears or other.clears
        for node, flag in other.launches:
            self.add_launch(node, flag or in_branch)


_NOTHING, _CHECKS = Effect(passes=True), Effect()


def is_same_site(one: Node, other: Node) -> bool:
    assert one.token and other.token
    return one.token.file is other.token.file and one.token.start == other.token.start


def _may_call(user: Definition) -> bool:
    """Outside functions most text only declares, or instantiates templates, and needs no parsing."""
    if user is user.file.file_scope:
        return not user.words.isdisjoint(vocabulary.LAUNCHES | vocabulary.STATUS_NAMES)
    body = user.code[slice(*user.spans[0])] if user.macro else ""
    return "{" in body or not body.lstrip().startswith("template ")


class Program:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.project = symbols.project
        self._bodies: dict[tuple[Definition, frozenset[str]], Body | str] = {}
        self._effects: dict[Node | Graph | Callees, Effect] = {}
        self._open: list[Graph] = []
        self._contexts: dict[Definition, dict[Definition, frozenset[str]]] = {}
        self._holds_check: dict[Definition, bool] = {}
        self._files_calling: dict[str, defaultdict[SourceFile | None, list[SourceFile]]] = {}

    def body(self, definition: Definition, wanted: frozenset[str] = frozenset()) -> Body:
        if (key := (definition, wanted)) not in self._bodies:
            try:
                self._bodies[key] = read_body(definition, self.symbols.view(definition.file), wanted)
            except Unreadable as error:
                self._bodies[key] = str(error)
        if isinstance(body := self._bodies[key], str):
            raise Unreadable(body)
        return body

    def contexts(self, definition: Definition) -> dict[Definition, frozenset[str]]:
        """The functions that a macro's text ends up in, each with the names of the macros on the way.

        A function is its own context, and so is a macro that nothing uses.
        """
        if definition not in self._contexts:
            found: dict[Definition, frozenset[str]] = {}
            queue, seen = [(definition, frozenset[str]())], {definition}
            for current, names in queue:
                users = self._macro_users(current) if current.macro else []
                if not users:
                    found[current] = names
                queue += [(user, names | {current.name}) for user in users if user not in seen]
                seen.update(users)
            self._contexts[definition] = found or {definition: frozenset()}
        return self._contexts[definition]

    def _macro_users(self, macro: Definition) -> list[Definition]:
        assert macro.macro
        users = []
        for file in dict.fromkeys([macro.file, *self.project.mentioning(macro.name)]):
            if macro.file not in self.project.view(file):
                continue
            span = (macro.macro.start, macro.macro.undefined_at) if file is macro.file else (0, float("inf"))
            users += file.users_between(macro.name, *span)
            if file.problem:
                raise Unreadable(f"it is used in {file.path.name}, and {file.problem}")
        return users

    def callers(self, graph: Graph) -> Iterator[CallSite]:
        """Found only as they are asked for, since the first often settles the matter."""
        function, head = graph.definition, graph.definition.signature
        if graph.lambda_uses is not None:
            yield from graph.lambda_uses
        if graph.lambda_uses is not None or not head or function.name.startswith(vocabulary.BINDING_BLOCKS):
            return
        # A file that does not seem to declare it may do so in a header that could not be found.
        searches = [self._calls(function, head, declared) for declared in (True, False)]
        if head.is_member and head.scopes:
            # A template may call it as `Policy::run()`, or any file through a base class.
            as_policy = self._mentions(function, head.scopes[-1], in_view_only=True)
            searches.append(use for use, call in as_policy if call.is_template_argument)
            by_name = self._mentions(function, function.name, in_view_only=False)
            searches.append(
                use for use, call in by_name if call.on_object and head.takes(call.arguments or 0)
            )
        for search in searches:
            if first := next(search, None):
                yield first
                yield from search
                return

    def _calls(self, function: Definition, head: Signature, declared: bool) -> Iterator[CallSite]:
        for (graph, node), call in self._mentions(function, function.name, head.is_private):
            view = self.symbols.view(graph.definition.file)
            owner = head.scopes[-1:] if head.is_member else ()
            if declared != (function.file in view.files or all(map(view.declares, (call.name, *owner)))):
                continue
            # A bare name may as well be a variable's, so it must plainly be this function's.
            if call.arguments is None and not (
                declared and (not owner or owner[0] in (call.qualifier, call.name))
            ):
                continue
            if function in view.callees(call, graph.definition, also=function).functions:
                yield graph, node

    def _mentions(
        self, function: Definition, name: str, in_view_only: bool
    ) -> Iterator[tuple[CallSite, Call]]:
        on_device = self.symbols.view(function.file).is_device_code(function)
        yield from self._mentions_in(function.file, name, function, on_device)
        for file in self._suspects(function, name):
            if file is not function.file and (not in_view_only or function.file in self.project.view(file)):
                yield from self._mentions_in(file, name, function, on_device)

    def _suspects(self, function: Definition, name: str) -> Sequence[SourceFile]:
        """The files that may use it. Hundreds may each have a `launch` of their own, and call only that."""
        files = self.project.mentioning(name)
        if name != function.name or len(files) <= _FEW_FILES:
            return files
        if name not in self._files_calling:
            index = self._files_calling[name] = defaultdict(list)
            for file in files:
                for owner in self._owners(file, name):
                    index[owner].append(file)
        index = self._files_calling[name]
        return sorted({*index[function.file], *index[None]}, key=lambda file: file.path)

    def _owners(self, file: SourceFile, name: str) -> set[SourceFile | None]:
        """The files whose function this one may mean by the name. None stands for any."""
        owners: set[SourceFile | None] = set()
        try:
            for (graph, _), call in self._mentions_in(file, name, None, on_device=True):
                view = self.symbols.view(graph.definition.file)
                owners.update(function.file for function in view.functions(name))
                if not view.settles(call, graph.definition):
                    owners.add(None)
        except Unreadable:
            owners.add(None)
        return owners

    def _mentions_in(
        self, file: SourceFile, name: str, function: Definition | None, on_device: bool
    ) -> Iterator[tuple[CallSite, Call]]:
        for user in file.users.get(name, ()):
            if user is function or not _may_call(user):
                continue
            for context, macros in self.contexts(user).items():
                if self.is_device_only(context) and not on_device:
                    continue
                try:
                    uses = self._uses(context, name, macros)
                except Unreadable as error:
                    raise Unreadable(
                        f"its caller in {context.file.path.name} cannot be read: {error}"
                    ) from None
                yield from ((use, use[1].call) for use in uses if use[1].call)
        if file.problem:
            raise Unreadable(f"it is used in {file.path.name}, and {file.problem}")

    def is_device_only(self, function: Definition) -> bool:
        specifiers = function.signature.specifiers if function.signature else frozenset()
        return "__host__" not in specifiers and not specifiers.isdisjoint(vocabulary.DEVICE_QUALIFIERS)

    def _uses(self, context: Definition, name: str, macros: frozenset[str]) -> list[CallSite]:
        if context.name.startswith(vocabulary.BINDING_BLOCKS):  # One parse serves its hundreds of names.
            macros = context.words
        elif calls := self.body(context).calls.get(name):
            return calls
        # Either a macro hides the call, or the function is handed on, to be called through a pointer.
        uses = self.body(context, macros if name in macros else macros | {name}).calls.get(name, [])
        is_variable = name in context.variables
        return [
            (graph, node)
            for graph, node in uses
            if node.call
            and (node.call.arguments is not None or (graph.definition.signature and not is_variable))
        ]

    def effect(self, graph: Graph, node: Node) -> Effect:
        if node not in self._effects:
            self._effects[node] = self._effect_of_call(graph, node)
        return self._effects[node]

    def _effect_of_call(self, graph: Graph, node: Node) -> Effect:
        call, view = node.call, self.symbols.view(graph.definition.file)
        assert call
        if node.target:
            return self._effect_of(node.target)
        if call.arguments is None:
            return _NOTHING
        if self._wraps_launch(graph, node):
            definitions = view.macros(call.name) or view.functions(call.name)
            if definitions:
                return _CHECKS if all(map(self.holds_check, definitions)) else _NOTHING
            if "CHECK" in call.name and call.name not in vocabulary.TESTS_ONLY_ITS_ARGUMENT:
                return _CHECKS
        if view.macros(call.name):  # It would have been expanded if it mattered.
            return _NOTHING
        if (
            node.has_plain_arguments
            and not view.functions(call.name)
            and vocabulary.sounds_like_a_check(call.name)
        ):
            return _CHECKS
        if not view.leads(call.name, "anything"):
            return _NOTHING
        if (callees := view.callees(call, graph.definition)).functions:
            return self._effect_of_any(callees)
        macros = [found for found in view.linked(call.name) if found.macro]
        return (
            _CHECKS
            if node.has_plain_arguments and macros and all(map(self.holds_check, macros))
            else _NOTHING
        )

    def _effect_of_any(self, callees: Callees) -> Effect:
        if callees not in self._effects:
            total = Effect()
            for callee in callees.functions:
                effect = self._effect_of(self.body(callee).graph)
                total.passes |= effect.passes
                total.absorb(effect, in_branch=False)
            self._effects[callees] = total
        return self._effects[callees]

    def _wraps_launch(self, graph: Graph, node: Node) -> bool:
        view = self.symbols.view(graph.definition.file)
        return any(
            (inner.kind is Kind.LAUNCH and not inner.status_is_used)
            or (inner.target and self._effect_of(inner.target).launches)
            or (inner.call and view.leads(inner.call.name, "launch"))
            for inner in node.inner or ()
        )

    def holds_check(self, definition: Definition) -> bool:
        if definition not in self._holds_check:
            self._holds_check[definition] = False  # While the answer is sought, for recursion.
            graph = self.body(definition).graph
            with self._entering(graph):
                self._holds_check[definition] = any(
                    node.kind is Kind.CHECK or (node.call and self._call_holds_check(member, node))
                    for member in graph.family()
                    for node in member.events
                )
        return self._holds_check[definition]

    def _call_holds_check(self, graph: Graph, node: Node) -> bool:
        assert node.call
        view, name = self.symbols.view(graph.definition.file), node.call.name
        if view.defines(name):
            return view.leads(name, "anything") and any(
                map(self.holds_check, view.macros(name) or view.functions(name))
            )
        return self.effect(graph, node) is _CHECKS

    @contextlib.contextmanager
    def _entering(self, graph: Graph) -> Iterator[None]:
        if len(self._open) >= MAX_CALL_DEPTH:
            raise Unreadable(TOO_MANY_CALLS)
        self._open.append(graph)
        try:
            yield
        finally:
            self._open.pop()

    def _effect_of(self, graph: Graph) -> Effect:
        if graph in self._effects or graph in self._open:
            return self._effects.get(graph, _NOTHING)
        total, queue, seen = Effect(), [graph.entry], {graph.entry}
        with self._entering(graph):
            for node in queue:
                goes_on = node.kind not in (Kind.CHECK, Kind.CLEAR)
                if node.kind is Kind.EXIT:
                    total.passes = True
                elif node.kind is Kind.CLEAR:
                    total.clears = total.clears or node
                elif node.kind is Kind.LAUNCH:
                    total.add_launch(node, node.depth > 0)
                elif node.kind is Kind.CALL:
                    effect = self.effect(graph, node)
                    total.absorb(effect, node.depth > 0)
                    goes_on = effect.passes
                fresh = [following for following in node.next if goes_on and following not in seen]
                seen.update(fresh)
                queue += fresh
        self._effects[graph] = total
        return total
