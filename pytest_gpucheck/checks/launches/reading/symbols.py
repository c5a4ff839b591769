"""What a name means in a file, and whether it leads to a launch or a status."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pytest_gpucheck.api.cpp import HOST_SUFFIXES
from pytest_gpucheck.checks.launches import vocabulary
from pytest_gpucheck.checks.launches.limits import MAX_NESTING
from pytest_gpucheck.checks.launches.reading.lexer import words_of
from pytest_gpucheck.checks.launches.reading.project import Project
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile

Goal = Literal["launch", "anything"]
_ENDS_PATHS = vocabulary.NEVER_RETURNS | {"throw"}
_MAY_AVOID_THEM = words_of("if switch for while return try break continue goto") | {"?", "&&", "||", "["}


@dataclass(frozen=True)
class Call:
    name: str
    qualifier: str = ""
    on_object: bool = False
    arguments: int | None = None  # None where the name is only mentioned.
    is_template_argument: bool = False


@dataclass(eq=False)
class Callees:
    functions: dict[Definition, None]  # An ordered set.


class Symbols:
    """The definitions of the whole project, indexed as files come into some view."""

    def __init__(self, project: Project, check_names: Collection[str]) -> None:
        self.project = project
        self.check_names = frozenset(check_names)
        self.macros: defaultdict[str, list[Definition]] = defaultdict(list)
        self.functions: defaultdict[str, list[Definition]] = defaultdict(list)
        self._indexed: set[SourceFile] = set()
        self._views: dict[SourceFile, View] = {}
        self._linkable: dict[str, list[Definition]] = {}
        self._counts: dict[str, set[int]] = {}

    def view(self, file: SourceFile) -> View:
        if file not in self._views:
            self._views[file] = View(self, file)
            self._index(self.project.view(file))
        return self._views[file]

    def _index(self, files: Iterable[SourceFile]) -> None:
        for file in files:
            if file not in self._indexed:
                self._indexed.add(file)
                for macro in file.macros:
                    self.macros[macro.name].append(macro)
                for function in file.functions:
                    self.functions[function.name].append(function)

    def anywhere(self, name: str) -> list[Definition]:
        """The macros and public functions of this name, in the files that launch or check."""
        if name not in self._linkable:
            files = {file for file in self.project.mentioning(name) if file.may_launch_or_check}
            self._index(files)
            found = [*self.macros.get(name, ()), *self.functions.get(name, ())]
            public = [d for d in found if d.file in files and not (d.signature and d.signature.is_private)]
            self._linkable[name] = sorted(public, key=_position)
        return self._linkable[name]

    def parameter_counts(self, name: str) -> set[int]:
        if name not in self._counts:
            self._counts[name] = {
                len(one.signature.parameters) for one in self.anywhere(name) if one.signature
            }
        return self._counts[name]


def _position(definition: Definition) -> tuple[str, int]:
    """An order that does not depend on which file was scanned first."""
    return str(definition.file.path), definition.spans[0][0]


def _always_ends_paths(definition: Definition) -> bool:
    if definition.words.isdisjoint(_ENDS_PATHS):
        return False
    parentheses = 0
    for token in definition.tokens:
        if token.text in _ENDS_PATHS or token.text in _MAY_AVOID_THEM:
            return token.text in _ENDS_PATHS and not parentheses
        parentheses += (token.text == "(") - (token.text == ")")
    return False


class View:
    def __init__(self, symbols: Symbols, file: SourceFile) -> None:
        self.symbols = symbols
        self.file = file
        self.files = symbols.project.view(file)
        self._macros: dict[str, list[Definition]] = {}
        self._functions: dict[str, list[Definition]] = {}
        self._linked: dict[str, list[Definition]] = {}
        self._own_and_other_macros: dict[str, tuple[list[Definition], list[Definition]]] = {}
        self._callees: dict[Hashable, Callees] = {}
        self._never_returns: dict[str, bool] = {}
        self._declared: dict[str, bool] = {}
        self._leads: dict[tuple[str, Goal], bool] = {}

    def macros(self, name: str) -> Sequence[Definition]:
        if name not in self.symbols.macros:
            return ()
        if name not in self._macros:
            found = sorted((m for m in self.symbols.macros[name] if m.file in self.files), key=_position)
            # `#ifndef NAME` makes a stand-in for a definition that is normally there.
            real = [m for m in found if m.macro and (f"defined {name}", False) not in m.macro.conditions]
            self._macros[name] = real if real or name in vocabulary.TORCH_CHECKS else found
        return self._macros[name]

    def macros_at(self, name: str, offset: int) -> Sequence[Definition]:
        """The definitions that may be in force at a place in the file."""
        if name not in self._own_and_other_macros:
            found = self.macros(name)
            others = [m for m in found if m.file is not self.file]
            lasting = [m for m in others if m.macro and m.macro.undefined_at == float("inf")]
            self._own_and_other_macros[name] = [m for m in found if m.file is self.file], lasting or others
        own, others = self._own_and_other_macros[name]
        if not own:
            return others
        here = self.file.conditions_at(offset)
        in_force: list[Definition] = []
        count = bisect.bisect(own, offset, key=lambda macro: macro.spans[0][0])
        for macro in reversed(own[max(0, count - MAX_NESTING) : count]):
            conditions = self.file.conditions_at(macro.spans[0][0])
            is_excluded = any((condition, not holds) in here for condition, holds in conditions)
            if macro.macro and offset < macro.macro.undefined_at and not is_excluded:
                in_force.insert(0, macro)
                if conditions <= here:  # It is certain, so it hides all before it.
                    return in_force
        return [*in_force, *others]

    def functions(self, name: str) -> Sequence[Definition]:
        if name not in self.symbols.functions:
            return ()
        if name not in self._functions:
            found = [function for file in self.files for function in file.functions_named.get(name, ())]
            self._functions[name] = sorted(found, key=_position)
        return self._functions[name]

    def declares(self, name: str) -> bool:
        if name not in self._declared:
            files = min(self.symbols.project.mentioning(name), self.files, key=len)
            self._declared[name] = any(file in self.files and name in file.file_scope.words for file in files)
        return self._declared[name]

    def linked(self, name: str) -> Sequence[Definition]:
        """Definitions out of view that the name may mean: the linker's, or those of a header's includers."""
        if name not in self._linked:
            found = self.symbols.anywhere(name) if self.declares(name) or self._includers_view else []
            self._linked[name] = [
                one
                for one in found
                if one.file not in self.files
                and (one.file in self._includers_view or (one.signature and self.declares(name)))
            ]
        return self._linked[name]

    @cached_property
    def _includers_view(self) -> set[SourceFile]:
        project, path = self.symbols.project, self.file.path
        if path.suffix in (".cu", *HOST_SUFFIXES):
            return set()
        suspects = project.mentioning(
            max(words_of(path.stem), key=lambda word: (len(word), word), default="")
        )
        includers = (file for file in suspects if path.name in file.text.content)
        return {seen for file in includers if self.file in (view := project.view(file)) for seen in view}

    def is_device_code(self, definition: Definition) -> bool:
        specifiers = definition.signature.specifiers if definition.signature else frozenset()
        return not specifiers.isdisjoint(vocabulary.DEVICE_QUALIFIERS) or any(
            not macro.words.isdisjoint(vocabulary.DEVICE_QUALIFIERS)
            for name in specifiers
            for macro in self.macros(name)
        )

    def defines(self, name: str) -> bool:
        return bool(self.macros(name) or self.functions(name))

    def callees(self, call: Call, caller: Definition, also: Definition | None = None) -> Callees:
        """The functions that a call may mean. `also` is a candidate that the indexes may not know."""
        key = (
            call,
            caller.signature.scopes if caller.signature else (),
            caller if caller.name == call.name else None,
        )
        if key not in self._callees:
            linked = () if self.settles(call, caller) else self.linked(call.name)
            self._callees[key] = self._choose(call, caller, [*self.functions(call.name), *linked])
        known = self._callees[key]
        return (
            known
            if not also or also in known.functions
            else self._choose(call, caller, [*known.functions, also])
        )

    def settles(self, call: Call, caller: Definition) -> bool:
        """Whether a function in view fits the call so well that none out of view could be chosen."""
        return any(
            function is not caller
            and (not call.qualifier or call.qualifier in head.scopes)
            and (
                len(head.parameters) == call.arguments
                or call.arguments not in self.symbols.parameter_counts(call.name)
            )
            for function in self._choose(call, caller, list(self.functions(call.name))).functions
            if (head := function.signature)
        )

    def _choose(self, call: Call, caller: Definition, candidates: list[Definition]) -> Callees:
        heads = {
            function: head
            for function in candidates
            if (head := function.signature)
            and (function.file in self.files or not head.is_private)
            and (head.is_member or not call.on_object)
            and head.takes(call.arguments or 0)
            and (
                call.qualifier not in ("std", "thrust", "cub", "at", "torch") or call.qualifier in head.scopes
            )
        }
        own_scopes = caller.signature.scopes if caller.signature else ()
        found = list(heads)
        for preferred in (
            lambda f: call.qualifier in heads[f].scopes,
            lambda f: len(heads[f].parameters) == call.arguments,
            lambda f: f is not caller,
            lambda f: f.file in self.files,
            lambda f: not (call.qualifier or call.on_object) and heads[f].scopes == own_scopes,
        ):
            found = list(filter(preferred, found)) or found
        return Callees(dict.fromkeys(found))

    def leads(self, name: str, goal: Goal, is_called: bool = True) -> bool:
        """Whether the name may, through any macros and functions, launch; or matter to a launch at all."""
        if not (is_called or self.macros(name)):
            return self._is_goal(name, goal)
        if (name, goal) not in self._leads:
            self._leads[name, goal] = self._search(name, goal)
        return self._leads[name, goal]

    def never_returns(self, name: str) -> bool:
        if name not in self._never_returns:
            definitions = self.macros(name) or self.functions(name)
            self._never_returns[name] = bool(definitions) and all(map(_always_ends_paths, definitions))
        return self._never_returns[name]

    def _is_goal(self, word: str, goal: Goal) -> bool:
        return word in vocabulary.LAUNCHES or (
            goal == "anything"
            and (
                word in vocabulary.STATUS_NAMES
                or word in self.symbols.check_names
                or (vocabulary.sounds_like_a_check(word) and not self.defines(word))
            )
        )

    def _search(self, name: str, goal: Goal) -> bool:
        queue, seen = [(self, name)], {(self, name)}
        for view, word in queue:
            if view._is_goal(word, goal) or view._leads.get((word, goal)):
                return True
            for definition in view.macros(word) or view.functions(word) or view.linked(word):
                # A macro's body is read where it is used, a function's where it stands.
                inner = view if definition.macro else self.symbols.view(definition.file)
                if any(inner._is_goal(used, goal) for used in definition.words):
                    return True
                is_alias = definition.macro and len(definition.words) == 1
                macros = definition.words & self.symbols.macros.keys()
                for used in definition.words if is_alias else definition.called | macros:
                    if (inner, used) not in seen and inner._leads.get((used, goal), True):
                        seen.add((inner, used))
                        queue.append((inner, used))
        for view, word in queue:
            view._leads[word, goal] = False
        return False
