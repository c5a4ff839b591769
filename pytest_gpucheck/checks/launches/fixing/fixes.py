"""The edits that repair a launch, or the reason why none is safe."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pytest_gpucheck.checks.launches.fixing.layout import Edit, Layout, insertion
from pytest_gpucheck.checks.launches.fixing.surroundings import Surroundings
from pytest_gpucheck.checks.launches.flow import streams
from pytest_gpucheck.checks.launches.flow.streams import DefaultStream
from pytest_gpucheck.checks.launches.reading.directives import Include
from pytest_gpucheck.checks.launches.reading.lexer import (
    CHEVRONS,
    CLOSERS,
    ELSE,
    IF,
    MARKERS,
    OPENERS,
    is_name,
)
from pytest_gpucheck.checks.launches.reading.sites import Site, Written
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile
from pytest_gpucheck.checks.launches.vocabulary import DRIVER_LAUNCHES, TORCH_FOLDERS

CURRENT_STREAM = "c10::cuda::getCurrentCUDAStream()"
_STABLE = ("torch/csrc/stable/", "torch/headeronly/")
_HIP = ("c10/hip/", "ATen/hip/")
_NOT_A_STATEMENT = "the launch is not a whole statement that ends in `;`"


class Unsafe(Exception):
    """Why a launch is left as it is."""


@dataclass(frozen=True)
class Header:
    """An include that an edit needs, and the one to put it after."""

    name: str
    after: Include


@dataclass(frozen=True)
class Fix:
    edits: tuple[Edit, ...]
    header: Header | None
    moves: Collection[Definition] = ()  # The functions during which a launch changes its stream.


def held_back(moves: Mapping[int, Collection[Definition]], staying: Iterable[int]) -> dict[int, int]:
    """Launches that run together leave stream 0 together, or not at all. Maps each to one that stays."""
    sharing = defaultdict(list)
    for index, functions in moves.items():
        for function in functions:
            sharing[function].append(index)
    held = {index: index for index in staying}
    queue = list(held)
    for index in queue:
        for other in (other for function in moves[index] for other in sharing.pop(function, ())):
            if other not in held:
                held[other] = held[index]
                queue.append(other)
    return held


def include_edits(file: SourceFile, headers: list[Header]) -> list[Edit]:
    layout, edits = Layout(file), []
    for header in sorted(set(headers), key=lambda header: (header.name, header.after.end)):
        # The directive's end lies past any comment that starts on its line.
        end = header.after.end - file.text.content.endswith("\r", 0, header.after.end)
        edits.append(insertion(end, f"{layout.newline(end)}#include <{header.name}>"))
    return edits


class Fixer:
    def __init__(self, surroundings: Surroundings, file: SourceFile) -> None:
        self.surroundings = surroundings
        self.program = program = surroundings.program
        self.project = program.project
        self.file = file
        self.view = program.symbols.view(file)

    @cached_property
    def has_torch(self) -> bool:
        """In the form that has the check macro and the current stream."""
        return self.project.includes_any(self.file, TORCH_FOLDERS) and not self.project.includes_any(
            self.file, _STABLE
        )

    @cached_property
    def is_hip(self) -> bool:
        """Already converted. PyTorch's build converts the CUDA spellings by itself."""
        return any(name.startswith(_HIP) for _, names in self._brought for name in names)

    @property
    def check_macro(self) -> str:
        return f"C10_{'HIP' if self.is_hip else 'CUDA'}_KERNEL_LAUNCH_CHECK"

    def add_check(self, site: Site) -> Fix:
        header = self._header(site, "c10/hip/HIPException.h" if self.is_hip else "c10/cuda/CUDAException.h")
        if not all(map(self.program.holds_check, self.view.macros(self.check_macro))):
            raise Unsafe(f"the project defines {self.check_macro} as something that does not check")
        for context in self._unthreaded(site, "an exception that leaves one ends the process"):
            specifiers = context.signature.specifiers if context.signature else ()
            if context.name.startswith("~") or "noexcept" in specifiers:
                raise Unsafe(f"the check throws, and `{context.name}` must not")
        return Fix(tuple(_check_edits(site, f"{self.check_macro}();")), header)

    def use_current_stream(self, site: Site, stream: DefaultStream) -> Fix:
        header = self._header(site, "c10/cuda/CUDAStream.h")
        if self.is_hip:
            raise Unsafe("HIP's name for the current stream differs between PyTorch versions")
        if stream.origin:
            raise Unsafe("the stream is held in a variable or macro, which other code may use")
        around = self._unthreaded(site, "each thread has a current stream of its own")
        for function in around:
            if conflict := self.surroundings.stream_conflict(function, self.file):
                raise Unsafe(conflict)
        return Fix((_stream_edit(site, stream),), header, around.keys())

    def _unthreaded(self, site: Site, harm: str) -> dict[Definition, None]:
        around = self.surroundings.around(site.definition)
        if starter := next(filter(self.surroundings.starts_threads, around), None):
            raise Unsafe(f"`{starter.name}` uses OpenMP or threads, and {harm}")
        return around

    def _header(self, site: Site, name: str) -> Header | None:
        """Raises `Unsafe` for whatever rules out both kinds of fix."""
        if not self.file.text.is_reversible:
            raise Unsafe("the file's encoding, such as big-endian UTF-16, cannot be written back as it is")
        if site.api in DRIVER_LAUNCHES:
            raise Unsafe("it is a call of the driver API")
        if any(self.view.is_device_code(context) for context in self.program.contexts(site.definition)):
            raise Unsafe("it is device code")
        if self.project.includes_any(self.file, _STABLE):
            raise Unsafe("the file uses PyTorch's stable ABI, which rules out the c10 headers")
        if not self.has_torch:
            raise Unsafe("the file includes no PyTorch header, so its build may lack the include path")
        changes = self.file.directives.conditions
        first, last = (site.code.tokens[at].start for at in (site.syntax.first, site.syntax.end - 1))
        if (
            len({bisect.bisect(changes, offset, key=lambda change: change[0]) for offset in (first, last)})
            > 1
        ):
            raise Unsafe("an #if runs through the launch")
        here = self.file.conditions_at(first)
        before = [
            (include, names)
            for include, names in self._brought
            if include.end < first and self.file.without_guard(include.conditions) <= here
        ]
        if any(name in names for _, names in before):
            return None
        anchors = [include for include, names in before if any(n.startswith(TORCH_FOLDERS) for n in names)]
        if not anchors:
            raise Unsafe("PyTorch's headers are included only in some builds, or only after the launch")
        anchor, code = anchors[0], self.file.directives.plain
        for later in anchors[1:]:  # To the end of the first run of includes, where no namespace is open yet.
            if code[anchor.end : later.end].strip():
                break
            anchor = later
        return Header(name, anchor)

    @cached_property
    def _brought(self) -> list[tuple[Include, set[str]]]:
        """Each include of the file, with the names of all that it includes in every build."""
        brought = []
        for include, header in self.project.included(self.file):
            names, queue = {include.name}, [header] if header else []
            for current in queue:
                for inner, found in self.project.included(current):
                    if not current.without_guard(inner.conditions):
                        names.add(inner.name)
                        queue += [found] if found and found not in queue else []
            brought.append((include, names))
        return brought


def _stream_edit(site: Site, stream: DefaultStream) -> Edit:
    tokens, content = site.code.tokens, site.token.file.text.content
    if stream.argument:
        return Edit(tokens[stream.argument.start].start, tokens[stream.argument.stop - 1].end, CURRENT_STREAM)
    last, following = tokens[site.arguments[-1].stop - 1], tokens[site.arguments[-1].stop]
    gap = " " * content[tokens[site.arguments[0].stop].end].isspace()
    padding = ["0"] * (streams.stream_position(site.api) - len(site.arguments))
    # The token of a character literal is shorter than its text.
    offset = following.start if content[last.start] == "'" else last.end
    return insertion(offset, "".join(f",{gap}{argument}" for argument in (*padding, CURRENT_STREAM)))


def _check_edits(site: Site, check: str) -> Iterator[Edit]:
    code, texts = site.code, site.code.texts
    first, semicolon = site.syntax.first, site.syntax.end
    if site.api != CHEVRONS and texts[first - 3 : first] == ["(", "void", ")"]:
        first -= 3
    if texts[semicolon] != ";" or (first == site.index and site.api == CHEVRONS):
        raise Unsafe(_NOT_A_STATEMENT)
    in_macro = bool(site.definition.macro)
    layout = Layout(site.token.file, in_macro)
    start, end = code.tokens[first], code.tokens[semicolon]
    head = _unbraced_head(code, first)
    on_own_lines = layout.starts_line(start) and layout.ends_line(end)
    indent = layout.indent(start.start)
    # A macro of one statement may stand where only one can.
    if head is None and not (in_macro and first == 0 and semicolon + 1 == len(code)):
        yield (
            layout.lines_after(end.start, [indent + check])
            if on_own_lines
            else layout.text_at(end.end, f" {check}")
        )
        return
    file = site.token.file
    before = code.tokens[first - 1] if first else start
    if (
        head is None
        or not on_own_lines
        or before.text in MARKERS
        or file.conditions_at(before.start) != file.conditions_at(start.start)
    ):
        yield insertion(start.start, "{ ")
        yield layout.text_at(end.end, f" {check} }}")
        return
    yield layout.text_at(before.end, " {")
    following = code.tokens[semicolon + 1] if texts[semicolon + 1] == "else" else None
    if (
        following
        and layout.starts_line(following)
        and file.conditions_at(following.start) == file.conditions_at(end.start)
    ):
        yield layout.lines_after(end.start, [indent + check])
        yield insertion(following.start, "} ")
    else:
        yield layout.lines_after(end.start, [indent + check, layout.indent(code.tokens[head].start) + "}"])


def _unbraced_head(code: Written, first: int) -> int | None:
    """The `if`, `else` or loop whose only statement starts at `first`; None if that stands in a block."""
    texts, at = code.texts, first - 1
    while texts[at] in MARKERS:
        while texts[at] == ELSE:
            at -= 1
            while texts[at] not in (IF, ELSE):
                at = code.partner[at] - 1 if texts[at] in CLOSERS else at - 1
        at -= 1
    if texts[at] in ("", ";", "{", "}"):
        return None
    if texts[at] in ("else", "do"):
        return at
    if texts[at] == ")" and is_name(texts[code.partner[at] - 1]) and texts[code.partner[at] - 1] != "return":
        return code.partner[at] - 1
    label = texts[at] == ":"
    if texts[at] in (":", ",", "("):
        while texts[at] not in ("", ";", "?", "case") and texts[at] not in OPENERS:
            at = code.partner[at] - 1 if texts[at] in CLOSERS else at - 1
        if (
            texts[at] != "?" if label else texts[at] == "(" and texts[at - 1].isupper()
        ):  # Or a macro's argument.
            return None
    raise Unsafe(_NOT_A_STATEMENT)
