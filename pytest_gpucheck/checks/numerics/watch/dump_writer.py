"""Writes the tensors that one test reads to a dump."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.checks.numerics.watch import layout
from pytest_gpucheck.checks.numerics.watch.targets import Target
from pytest_gpucheck.checks.numerics.watch.watchpoint import Reading

_LOCK = ".gpucheck-dump.lock"  # Parallel workers share the version file and the list of iterations.
_TAIL_BYTES = 32


def prepare(folder: Path) -> None:
    """Raises BadDump or OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        if layout.has_our_version(folder):
            return
        if any(folder.glob("rank_*")):
            raise layout.BadDump(f"{folder} holds a dump that gpucheck did not write. Choose another folder.")
        write_atomically(folder / layout.VERSION_FILE, json.dumps({"version": layout.VERSION}) + "\n")


class DumpWriter:
    def __init__(self, folder: Path, targets: Sequence[Target], nodeid: str) -> None:
        self.targets = targets
        self.written = 0
        self._folder = folder
        self._net = layout.folder_of_test(nodeid)
        self._iterations: dict[int, set[int]] = {}  # By rank.
        self._timestamp = 0

    def write(self, reading: Reading, root: int, call: int, array: NDArray[Any], dtype: str) -> None:
        rank_folder = self._folder / f"rank_{reading.rank}"
        graph_folder = rank_folder / self._net / "0"
        if reading.rank not in self._iterations:
            self._iterations[reading.rank] = set()
            _remove_earlier_run(graph_folder)
        folder = graph_folder / str(reading.iteration)
        if reading.iteration not in self._iterations[reading.rank]:
            folder.mkdir(parents=True, exist_ok=True)
            self._list_iterations(rank_folder, reading.iteration)
            self._iterations[reading.rank].add(reading.iteration)
        self._timestamp = max(self._timestamp + 1, time.time_ns() // 1000)
        side = "input" if reading.kind == "input" else "output"
        name = layout.FileName(
            layout.TYPES[reading.kind], reading.name, root, call, self._timestamp, side, reading.slot
        )
        np.save(folder / name.text(dtype), array, allow_pickle=False)
        self.written += 1

    def _list_iterations(self, rank_folder: Path, last: int) -> None:
        """All tests share the list. Each counts from 0, so the longest run covers the others."""
        path = layout.order_file(rank_folder, 0)
        path.parent.mkdir(exist_ok=True)
        with FileLock(self._folder / _LOCK), path.open("a+b") as file:
            file.seek(max(0, file.tell() - _TAIL_BYTES))  # Reading it all would take quadratic time.
            highest = int([b"-1", *re.findall(rb"\d+", file.read())][-1])
            file.write(b"".join(b"%d\n" % iteration for iteration in range(highest + 1, last + 1)))


def _remove_earlier_run(graph_folder: Path) -> None:
    for path in graph_folder.glob("*/*.npy"):
        if layout.FileName.parse(path.name):
            path.unlink()
    for folder in graph_folder.glob("[0-9]*"):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
