"""What runs together with a launch, and would be harmed if it changed its stream or began to throw."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_gpucheck.checks.launches import limits, vocabulary
from pytest_gpucheck.checks.launches.flow import streams
from pytest_gpucheck.checks.launches.flow.program import Program
from pytest_gpucheck.checks.launches.limits import Unreadable
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS
from pytest_gpucheck.checks.launches.reading.sites import Written, read_site
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile

_THREADS = re.compile(r'pragma\s+omp\b|_Pragma\s*\(\s*"omp\b|\bstd::j?thread\b|pthread_create|parallel_for')
_GPU_CALL = re.compile(
    r"(?:cuda|hip|nccl|miopen|cu)[A-Z]|(?:cu|hip|roc)(?:blas|dnn|sparse|solver|rand|fft|tensor)|nvshmem|npp[is]"
)
# These take no stream, and rely on none. Any other call is taken to work on stream 0, unless it names ours.
_INDIFFERENT = re.compile(
    r"(?:cuda|hip)(?:GetLastError|PeekAtLastError|GetError\w+|[GS]etDevice\w*|Device(?:Get|Sync)\w+|Func\w+"
    r"|Occupancy\w+|Malloc(?:Host|Managed|Pitch)?|HostAlloc|Free(?:Host)?|MemGetInfo|GetSymbol\w+)|\w+_t"
)
_OTHER_STREAM = re.compile(r"\w*StreamGuard\w*|setCurrent\w*Stream|getStreamFrom\w+")
_GETS_CURRENT = re.compile(r"getCurrent(?:CUDA|HIP)Stream\w*")


class Surroundings:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._callers: dict[Definition, list[Definition]] = {}
        self._around: dict[Definition, dict[Definition, None]] = {}
        self._helpers: dict[Definition, list[Definition]] = {}
        self._elsewhere: dict[str, list[Definition]] = {}
        self._work: dict[Definition, tuple[str, bool]] = {}
        self._threads: dict[Definition, bool] = {}
        self._conflicts: dict[tuple[Definition, SourceFile], str] = {}

    def around(self, definition: Definition) -> dict[Definition, None]:
        """It, and every function that may be running while it does, as an ordered set."""
        if definition not in self._around:
            level = list(self.program.contexts(definition))
            found = dict.fromkeys([definition, *level])
            for _ in range(limits.MAX_CALL_DEPTH):
                callers = (caller for function in level for caller in self._callers_of(function))
                level = [caller for caller in dict.fromkeys(callers) if caller not in found]
                found.update(dict.fromkeys(level))
            if level:
                raise Unreadable(limits.TOO_MANY_CALLS)
            self._around[definition] = found
        return self._around[definition]

    def _callers_of(self, function: Definition) -> list[Definition]:
        if function not in self._callers:
            callers = (
                graph.definition for graph, _ in self.program.callers(self.program.body(function).graph)
            )
            self._callers[function] = [
                caller
                for caller in dict.fromkeys(callers)
                if not caller.name.startswith(vocabulary.BINDING_BLOCKS)
            ]
        return self._callers[function]

    def starts_threads(self, function: Definition) -> bool:
        if function not in self._threads:
            view = self.program.symbols.view(function.file)
            parts = [function, *(macro for word in function.words for macro in view.macros(word))]
            self._threads[function] = any(
                _THREADS.search(part.file.text.content, *span) for part in parts for span in part.spans
            )
        return self._threads[function]

    def stream_conflict(self, function: Definition, file: SourceFile) -> str:
        """What it or its helpers do that relies on stream 0. The launches of `file` move together."""
        if (function, file) not in self._conflicts:
            queue, seen, conflict = [function], {function}, ""
            for part in queue:
                call, launches_on_0 = self._own_work(part)
                if call:
                    conflict = f"`{part.name}` also uses {call}, which may rely on stream 0 and then race"
                elif launches_on_0 and part.file is not file:
                    conflict = f"it would begin to race with a launch in {part.file.path.name}, on stream 0"
                if conflict:
                    break
                fresh = [helper for helper in self._helpers_of(part) if helper not in seen]
                seen.update(fresh)
                queue += fresh
            self._conflicts[function, file] = conflict
        return self._conflicts[function, file]

    def _helpers_of(self, function: Definition) -> list[Definition]:
        if function not in self._helpers:
            view = self.program.symbols.view(function.file)
            found: list[Definition] = []
            for word in sorted(function.words):
                found += view.macros(word)
                if word in function.called:
                    found += view.functions(word) or (
                        self._defined_elsewhere(word) if view.declares(word) else ()
                    )
            self._helpers[function] = [helper for helper in found if not self.program.is_device_only(helper)]
        return self._helpers[function]

    def _defined_elsewhere(self, name: str) -> list[Definition]:
        if name not in self._elsewhere:
            files = self.program.project.mentioning(name)
            self._elsewhere[name] = [one for file in files for one in file.functions_named.get(name, ())]
        return self._elsewhere[name]

    def _own_work(self, function: Definition) -> tuple[str, bool]:
        """The first thing that may rely on stream 0, and whether it has a launch that surely does."""
        if function not in self._work:
            work = list(self._read_work(function))
            self._work[function] = next(filter(None, work), ""), "" in work
        return self._work[function]

    def _read_work(self, function: Definition) -> Iterator[str]:
        """Yields "" for a launch on the default stream."""
        words, view = function.words, self.program.symbols.view(function.file)
        yield from sorted(filter(_OTHER_STREAM.fullmatch, words))
        if "thrust" in words and not ("on" in words and any(map(_GETS_CURRENT.fullmatch, words))):
            yield "Thrust"
        if any(word.endswith("cub") for word in words) and any(word.startswith("Device") for word in words):
            yield "CUB"
        if "cutlass" in words:
            yield "CUTLASS"
        launches = sorted(words & vocabulary.LAUNCHES)
        calls = sorted(
            name
            for name in function.called - vocabulary.LAUNCHES
            if _GPU_CALL.match(name) and not _INDIFFERENT.fullmatch(name) and not view.defines(name)
        )
        if not (launches or calls):
            return
        code = Written(function)
        current = _holders_of_current_stream(code)
        for name in launches:
            for site in filter(
                None, (read_site(code, code.tokens[at].start, name) for at in code.places.get(name, ()))
            ):
                position = streams.stream_position(name)
                if streams.default_stream(site, view):
                    yield ""
                elif not _names_current(code, site.arguments[position : position + 1], current):
                    yield "another stream for a launch" if name == CHEVRONS else name
        for name in calls:
            for at in code.places.get(name, ()):
                arguments = code.arguments(at + 2, code.partner[at + 1]) if code.texts[at + 1] == "(" else []
                if not _names_current(code, arguments, current):
                    yield name


def _holders_of_current_stream(code: Written) -> set[str]:
    """The variables that are given the current stream, and never anything else."""
    given: dict[str, bool] = {}
    for at in code.places.get("=", ()):
        value = "".join(code.texts[at + 1 : at + 8])  # Enough for ::at::cuda::getCurrentCUDAStream(
        is_current = bool(re.match(rf"[\w:]*{_GETS_CURRENT.pattern}\(", value))
        given[code.texts[at - 1]] = given.get(code.texts[at - 1], True) and is_current
    return {name for name, is_current in given.items() if is_current}


def _names_current(code: Written, arguments: list[range], holders: set[str]) -> bool:
    texts = (code.texts[argument.start : argument.stop] for argument in arguments)
    return any(
        "?" not in words and any(word in holders or _GETS_CURRENT.fullmatch(word) for word in words)
        for words in texts
    )
