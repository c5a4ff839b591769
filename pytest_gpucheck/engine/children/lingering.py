"""Finds the children that are still at work when the run ends."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_GRACE_SECONDS = 2  # For a child that has been told to stop, and was not waited for.
_PYTHON = re.compile(r"\b(python[\d.]*|torchrun)[\0 ]")
_SERVANTS = re.compile(r"resource_tracker|multiprocessing\.forkserver|_inductor/compile_worker")


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


def started_with(variable: str) -> Iterator[int]:
    """The Python programs that have this line in their environment, whoever started them."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(variable) in (process / "environ").read_bytes().split(b"\0"):
                command = os.fsdecode((process / "cmdline").read_bytes())
                if _PYTHON.search(command) and not _SERVANTS.search(command):
                    yield int(process.name)


def still_at_work(pids: Iterable[int]) -> set[int]:
    deadline = time.monotonic() + _GRACE_SECONDS
    busy = set(pids)
    while (busy := set(filter(is_running, busy - _at_rest()))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return busy


def _at_rest() -> set[int | None]:
    """Those that have no work of their own left, and that Python ends as it exits."""
    children = multiprocessing.active_children()
    pids = {child.pid for child in children if child.daemon or "Manager-" in child.name}
    if forkserver := sys.modules.get("multiprocessing.forkserver"):
        pids.add(forkserver._forkserver._forkserver_pid)
    for module in ("concurrent.futures.process", "joblib.externals.loky.process_executor"):
        for executor in list(getattr(sys.modules.get(module), "_threads_wakeups", ())):
            if not executor.pending_work_items:
                pids.update(list(executor.processes))
    return pids
