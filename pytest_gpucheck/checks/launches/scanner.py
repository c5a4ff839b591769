"""Scans one file of a project at a time."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pytest_gpucheck.api.findings import Finding, Location
from pytest_gpucheck.api.ignore_comments import IgnoreComment, in_cpp
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.launches import messages
from pytest_gpucheck.checks.launches.fixing.fixes import Fix, Fixer, Unsafe, held_back, include_edits
from pytest_gpucheck.checks.launches.fixing.layout import apply_edits
from pytest_gpucheck.checks.launches.fixing.surroundings import Surroundings
from pytest_gpucheck.checks.launches.flow import streams
from pytest_gpucheck.checks.launches.flow.paths import Loss, PathFinder
from pytest_gpucheck.checks.launches.flow.program import Program
from pytest_gpucheck.checks.launches.limits import Unreadable
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS
from pytest_gpucheck.checks.launches.reading.project import Project
from pytest_gpucheck.checks.launches.reading.sites import Site, Written, find_candidates, read_site
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile, Token
from pytest_gpucheck.checks.launches.reading.symbols import Symbols
from pytest_gpucheck.checks.launches.rules import DEFAULT_STREAM, NAME
from pytest_gpucheck.checks.launches.vocabulary import LAUNCH_CALLS

_LONGEST_SOURCE = 400
_STACK_FRAMES = 4000  # Enough for code that is within the limits.


@dataclass
class FileScan:
    file: SourceFile
    launches: int = 0
    is_refused: bool = False  # The whole file was skipped.
    findings: list[Finding] = field(default_factory=list)  # Silenced ones too.
    skipped: list[str] = field(default_factory=list)  # Each says what was not judged, and why.
    fixes: dict[int, Fix] = field(default_factory=dict)  # By the finding's index.

    def fixes_for(self, wanted: Iterable[Finding]) -> list[Fix]:
        chosen = {(finding.rule, finding.location) for finding in wanted}
        left = {
            index
            for index in self.fixes
            if (self.findings[index].rule, self.findings[index].location) not in chosen
        }
        held = held_back({index: fix.moves for index, fix in self.fixes.items()}, left)
        return [fix for index, fix in self.fixes.items() if index not in held]

    def fixed(self, fixes: list[Fix]) -> str:
        headers = include_edits(self.file, [fix.header for fix in fixes if fix.header])
        return apply_edits(
            self.file.text.original, [*headers, *(edit for fix in fixes for edit in fix.edits)]
        )


class Scanner:
    """Keeps what it has read, so it serves only as long as no file changes."""

    def __init__(self, root: Path, paths: Iterable[Path], check_names: Collection[str] = ()) -> None:
        self.sources = Sources(root)
        self.project = Project(paths)
        self.program = Program(Symbols(self.project, check_names))
        self.paths = PathFinder(self.program)
        self.surroundings = Surroundings(self.program)
        self._names: dict[SourceFile, str] = {}

    def scan(self, path: Path) -> FileScan:
        with _room_to_work():
            return _FileScanner(self, self.project.file(path)).scan()

    def name(self, file: SourceFile) -> str:
        if file not in self._names:
            self._names[file] = self.sources.relative(file.path)
        return self._names[file]

    def locate(self, token: Token) -> Location:
        file = token.file
        start, end = file.text.line_span(token.start)
        if end - start > _LONGEST_SOURCE:
            start = max(start, token.start - _LONGEST_SOURCE // 2)
        source = file.text.content[start : min(end, start + _LONGEST_SOURCE)].strip()
        source = source.removesuffix("\\").rstrip()
        return Location(
            self.name(file), file.text.line_number(token.start), file.definition_at(token.start).name, source
        )


@contextlib.contextmanager
def _room_to_work() -> Iterator[None]:
    """The scan makes many small objects that live on, which the collector would visit again and again."""
    usual, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(usual + _STACK_FRAMES)
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)
        if collects:
            gc.enable()


class _FileScanner:
    def __init__(self, scanner: Scanner, file: SourceFile) -> None:
        self.scanner = scanner
        self.program = scanner.program
        self.file = file
        self.view = self.program.symbols.view(file)
        self.fixer = Fixer(scanner.surroundings, file)
        self.result = FileScan(file)
        self.found: list[tuple[Site, Finding, Fix | None]] = []
        self.skipped: dict[tuple[Definition, str], int] = {}
        self.comments: defaultdict[int, list[IgnoreComment]] = defaultdict(list)  # By the line covered.
        for lines, comment in in_cpp(file.text, scanner.name(file)):
            for line in lines:
                self.comments[line].append(comment)

    def scan(self) -> FileScan:
        file, result, name = self.file, self.result, self.scanner.name(self.file)
        if file.problem and (file.may_launch or not file.text.content):
            result.skipped.append(f"{name} was skipped: {file.problem}")
            result.is_refused = True
            return result
        sites = list(self._sites())
        for site in reversed(sites):
            with self._skipping(site.definition, site.token.start):
                self._judge_status(site)
        if sites and self.scanner.project.is_extension(file):
            self._judge_streams(sites)
        for site, finding, fix in sorted(self.found, key=lambda found: found[0].token.start):
            if head := site.definition.signature:
                finding = replace(finding, scopes=("::".join([*head.scopes, head.name]),))
            comment = self._silencing(site, finding.rule)
            if fix and not comment:
                result.fixes[len(result.findings)] = fix
            result.findings.append(comment.silence(finding) if comment else finding)
        for (definition, reason), offset in sorted(self.skipped.items(), key=lambda entry: entry[1]):
            inside = f" in `{definition.name}`" if definition.name else ""
            result.skipped.append(
                f"the launch at {name}:{file.text.line_number(offset)}{inside} was skipped: {reason}"
            )
        # It may hold the check that seems to be missing.
        for header in self.view.files if self.found else ():
            if header.problem and not header.text.content:
                result.skipped.append(
                    f"{self.scanner.name(header)}, which {name} includes, was skipped: {header.problem}"
                )
        return result

    @contextlib.contextmanager
    def _skipping(self, definition: Definition, offset: int) -> Iterator[None]:
        try:
            yield
        except (Unreadable, RecursionError) as error:
            key = definition, str(error) if isinstance(error, Unreadable) else "it nests too deeply"
            self.skipped[key] = min(offset, self.skipped.get(key, offset))

    def _sites(self) -> Iterator[Site]:
        aliases = {alias: api for file in self.view.files for alias, api in file.launch_aliases.items()}
        written: dict[Definition, Written | str] = {}
        for offset, text in find_candidates(self.file, aliases):
            definition = self.file.definition_at(offset)
            if definition.macro and definition.name in LAUNCH_CALLS:  # Its uses are the launches.
                continue
            self.result.launches += 1
            if definition not in written:
                try:
                    written[definition] = Written(definition)
                except Unreadable as error:
                    written[definition] = str(error)
            with self._skipping(definition, offset):
                if isinstance(code := written[definition], str):
                    raise Unreadable(code)
                if offset not in code.index_at:
                    raise Unreadable("it is in a later arm of an #if whose arms are not whole statements")
                if site := read_site(code, offset, aliases.get(text, text)):
                    yield site
                elif text == CHEVRONS:
                    raise Unreadable("its `<<<` has no `>>>`")
                else:  # A declaration.
                    self.result.launches -= 1

    def _judge_status(self, site: Site) -> None:
        if loss := self._find_loss(site):
            fix, refusal = _attempt(partial(self.fixer.add_check, site))
            macro = self.fixer.check_macro if self.fixer.has_torch and "device code" not in refusal else ""
            self.found.append(
                (site, messages.unchecked_launch(site, loss, macro, refusal, self.scanner.locate), fix)
            )

    def _find_loss(self, site: Site) -> Loss | None:
        """In any function that the launch is part of. One loss settles it, whatever else is unreadable."""
        problem, was_seen = None, False
        for context in self.program.contexts(site.definition):
            try:
                for graph, node in self.program.body(context).launches.get((self.file, site.token.start), ()):
                    was_seen = True
                    if loss := self.scanner.paths.find_loss(graph, node):
                        return loss
            except Unreadable as error:
                problem = error
        if problem or not was_seen:
            raise problem or Unreadable("no use of it could be followed")
        return None

    def _judge_streams(self, sites: list[Site]) -> None:
        judged = []
        for site in sites:
            with self._skipping(site.definition, site.token.start):
                if not (stream := streams.default_stream(site, self.view)):
                    continue
                contexts = self.program.contexts(site.definition)
                if all(self.view.is_device_code(context) for context in contexts):
                    continue
                fix, refusal = _attempt(partial(self.fixer.use_current_stream, site, stream))
                judged.append((site, stream, fix, refusal))
        staying = [
            n
            for n, (site, _, fix, _) in enumerate(judged)
            if not fix or self._silencing(site, DEFAULT_STREAM.name)
        ]
        try:
            around = self.scanner.surroundings.around
            held = held_back({n: around(site.definition) for n, (site, *_) in enumerate(judged)}, staying)
        except Unreadable:  # There is no telling which launches run together.
            held = dict.fromkeys(range(len(judged)), staying[0])
        for n, (site, stream, fix, refusal) in enumerate(judged):
            if held.get(n, n) != n and fix:
                line = self.file.text.line_number(judged[held[n]][0].token.start)
                fix, refusal = (
                    None,
                    f"the launch on line {line} stays on stream 0, and the two would begin to race",
                )
            self.found.append(
                (site, messages.default_stream_launch(site, stream, refusal, self.scanner.locate), fix)
            )

    def _silencing(self, site: Site, rule: str) -> IgnoreComment | None:
        if not self.comments:
            return None
        first, last = (self.file.text.line_number(token.start) for token in site.statement())
        covering = (comment for line in range(first, last + 1) for comment in self.comments.get(line, ()))
        return next((comment for comment in covering if comment.covers(rule, NAME)), None)


def _attempt(make_fix: Callable[[], Fix]) -> tuple[Fix | None, str]:
    try:
        return make_fix(), ""
    except (Unsafe, Unreadable) as refusal:
        return None, str(refusal)
