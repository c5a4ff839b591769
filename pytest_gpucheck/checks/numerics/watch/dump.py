"""Checks watchpoints on dumped tensors, ours or MindSpore's. Needs NumPy alone."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from pytest_gpucheck.checks.numerics.watch import layout
from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
from pytest_gpucheck.checks.numerics.watch.layout import BadDump, FileName
from pytest_gpucheck.checks.numerics.watch.targets import Target, no_match
from pytest_gpucheck.checks.numerics.watch.watchpoint import Hit, Reading, Registry, Watchpoint

_MINDSPORE_EXTRAS = ("statistic.csv", "mapping.csv")
_MAPPED_FROM = 64 << 20  # Bytes.
_DAMAGE = {
    "greater than file size": "truncated",
    "Python objects": "holds pickled objects",
}  # By NumPy's words.


@dataclass
class _Graph:
    """The iterations of one test or network on one rank."""

    rank: int
    test: str
    order: list[int]  # The iterations that ran; not all need have been dumped.
    files: dict[int, dict[FileName, Path]]

    def before(self, iteration: int) -> int | None:
        position = bisect.bisect_left(self.order, iteration)
        return self.order[position - 1] if position else None

    def previous(self, iteration: int, name: FileName, is_ours: bool) -> Path | None:
        earlier = self.before(iteration)
        found = self._by_identity.get((earlier, replace(name, timestamp=0)))
        # MindSpore may give a node another task or stream in each iteration.
        return found or (None if is_ours else self._by_identity.get((earlier, _node(name))))

    @cached_property
    def _by_identity(self) -> dict[tuple[int | None, FileName], Path]:
        return {
            (iteration, identity): files[name]
            for iteration, files in self.files.items()
            for name in sorted(files, key=lambda name: name.timestamp)
            for identity in (replace(name, timestamp=0), _node(name))
        }


def _mapped(path: Path) -> NDArray[Any]:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise BadDump(f"{path}: not a regular file")
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")  # It never unpickles.
    except OSError as error:
        raise BadDump(f"{path}: cannot be read ({error.strerror})") from None
    except Exception as error:  # NumPy's parser raises errors of several kinds.
        known = (problem for words, problem in _DAMAGE.items() if words in str(error))
        raise BadDump(f"{path}: {next(known, 'not a .npy file, or cut off within its header')}") from None
    if array.dtype.kind not in "biufc":
        raise BadDump(f"{path}: holds {array.dtype}, which is no tensor of numbers")
    return array


def _node(name: FileName) -> FileName:
    return replace(name, task=-1, stream=-1, timestamp=0)


class Dump:
    """A folder of dumped tensors. `test` limits it to the tests or networks whose names contain that text.

    Files that could not be checked are named in `problems`; the others are checked all the same.
    """

    def __init__(self, folder: str | os.PathLike[str], *, test: str = "") -> None:
        self.problems: list[str] = []
        self._noted: set[str] = set()
        self._folder = Path(folder)
        self._watchpoints = Registry()
        if not os.path.isdir(self._folder):  # noqa: PTH112  # Path.is_dir raises for a name that is too long.
            raise BadDump(f"{folder} is not a folder.")
        self._is_ours = layout.has_our_version(self._folder)
        self._graphs = [graph for graph in self._find_graphs(test) if graph.files]
        if not self._graphs:
            of_test = f" of a test named '{test}'" if test else ""
            raise BadDump(
                f"{folder} holds no dump{of_test}: expected folders rank_R/NET/GRAPH/ITERATION in it."
            )

    @property
    def iterations(self) -> list[int]:
        return sorted({iteration for graph in self._graphs for iteration in graph.files})

    def add(
        self,
        target: str | Iterable[str],
        condition: str | int,
        *,
        id: int | None = None,
        **parameters: float | None,
    ) -> Watchpoint:
        return self._add(Watchpoint(target, condition, parameters), id)

    def remove(self, id: int) -> None:
        self._watchpoints.remove(id)

    def check(self, iteration: int | None = None) -> list[Hit]:
        """The hits in one iteration, or in all, in the order in which the tensors were dumped."""
        if iteration is not None and iteration not in self.iterations:
            raise BadDump(
                f"iteration {iteration} is not in {self._folder}, which has {_ranges(self.iterations)}."
            )
        watchpoints = self._watchpoints.by_id
        for watchpoint in watchpoints.values():
            watchpoint.readings = 0
        hits = [
            hit
            for graph, number, name in sorted(self._tensors(iteration), key=lambda found: found[2].timestamp)
            for watchpoint in watchpoints.values()
            if any(name.matches(target, self._is_ours) for target in watchpoint.targets)
            and (hit := self._judge(watchpoint, graph, number, name))
        ]
        for id, watchpoint in watchpoints.items():
            watchpoint.hits = [hit for hit in hits if hit.watchpoint_id == id]
        return hits

    def read(self, target: str, iteration: int, *, slot: int = 0, rank: int = 0) -> NDArray[Any]:
        """One tensor. A large one is mapped into memory, read-only, rather than loaded."""
        wanted = Target.parse(target)
        paths = [
            graph.files[number][name]
            for graph, number, name in self._tensors(iteration)
            if name.matches(wanted, self._is_ours) and (name.slot, graph.rank) == (slot, rank)
        ]
        if len(paths) != 1:
            found = "".join(f"\n  {path}" for path in paths[:10])
            raise BadDump(
                f"{target} names {len(paths)} tensors in iteration {iteration} and slot {slot}.{found}"
            )
        array = _mapped(paths[0])
        return array if array.nbytes >= _MAPPED_FROM else np.array(array)

    def _add(self, watchpoint: Watchpoint, id: int | None = None) -> Watchpoint:
        if watchpoint.condition.name == "is_overflow":
            raise BadWatchpoint("is_overflow needs the running program. On a dump, use general_overflow.")
        names = {_node(name) for _, _, name in self._tensors(None)}
        for target in watchpoint.targets:
            if not any(name.matches(target, self._is_ours) for name in names):
                raise BadWatchpoint(no_match(target, {(name.kind, name.name) for name in names}))
        self._watchpoints.add(watchpoint, id)
        return watchpoint

    def _judge(self, watchpoint: Watchpoint, graph: _Graph, iteration: int, name: FileName) -> Hit | None:
        reading = Reading(name.kind, name.name, name.slot, iteration, graph.rank, graph.test)
        previous = None
        try:
            if watchpoint.condition.compares_iterations and (
                path := graph.previous(iteration, name, self._is_ours)
            ):
                previous = _mapped(path)
        except BadDump as error:
            self._note(str(error))
        try:
            values = _mapped(graph.files[iteration][name])
            return watchpoint.judge(reading, values, previous, is_first=graph.before(iteration) is None)
        except BadDump as error:
            self._note(str(error))
            return None

    def _tensors(self, iteration: int | None) -> Iterator[tuple[_Graph, int, FileName]]:
        for graph in self._graphs:
            for number, files in graph.files.items():
                if iteration in (None, number):
                    yield from ((graph, number, name) for name in files)

    def _find_graphs(self, test: str) -> Iterator[_Graph]:
        for rank, rank_folder in self._numbered(self._folder, "rank_"):
            for net in filter(os.path.isdir, self._entries(rank_folder)):
                if not (test in unquote(net.name) or layout.folder_of_test(test) == net.name):
                    continue
                for number, folder in self._numbered(net):
                    files = {iteration: self._files(path) for iteration, path in self._numbered(folder)}
                    if (folder / layout.CONSTANTS).is_dir():  # They count once, in the first iteration.
                        files.setdefault(min(files, default=0), {}).update(
                            self._files(folder / layout.CONSTANTS)
                        )
                    order = {*self._order(layout.order_file(rank_folder, number)), *files}
                    yield _Graph(rank, unquote(net.name), sorted(order), files)

    def _order(self, path: Path) -> list[int]:
        try:
            return layout.read_order(path) if path.exists() else []
        except (OSError, ValueError) as error:
            problem = error if isinstance(error, BadDump) else f"{path}: not a list of iterations"
            self._note(f"{problem}, so the order of the folders is used")
            return []

    def _files(self, folder: Path) -> dict[FileName, Path]:
        files = {}
        for path in self._entries(folder):
            if name := FileName.parse(path.name):
                files[name] = path
            elif re.fullmatch(r"[^.]+\..+(\.\d+){3}", path.name):
                self._note(f"{path}: MindSpore's raw async format; convert it to .npy with msaccucmp.py")
            elif path.name not in _MINDSPORE_EXTRAS and path.suffix != ".json":  # An operator's arguments.
                self._note(f"{path}: not named like a dumped tensor")
        return files

    def _numbered(self, folder: Path, prefix: str = "") -> list[tuple[int, Path]]:
        found = []
        for path in filter(os.path.isdir, self._entries(folder)):
            if match := re.fullmatch(prefix + "([0-9]+)", path.name):
                found.append((int(match[1]), path))
            elif not prefix and path.name != layout.CONSTANTS:
                self._note(f"{path}: not named like a graph or an iteration")
        return sorted(found)

    def _entries(self, folder: Path) -> list[Path]:
        try:
            return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            self._note(f"{folder}: cannot be read ({error.strerror})")
            return []

    def _note(self, problem: str) -> None:
        if problem not in self._noted:
            self._noted.add(problem)
            self.problems.append(problem)


def _ranges(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
