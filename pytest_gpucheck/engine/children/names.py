"""What a report calls a child."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SCRIPT = "the script"  # Of `gpucheck run`.


def own_name(rank: int | None) -> str:
    """`rank` is torch.distributed's, if any. The name holds no pid, so that reports repeat."""
    import multiprocessing

    process: Any = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    if rank is None and getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
        rank = process._args[1]
    if rank is None and process.name == "MainProcess" and os.environ.get("RANK", "").isdecimal():
        rank = int(os.environ["RANK"])
    if rank is not None:
        return f"rank {rank}"
    if process.name != "MainProcess":
        # multiprocessing numbers its processes through the whole run.
        return "child " + re.sub(r"(Process|PoolWorker)-[\d:]+$", r"\1", process.name)
    program = Path(next(iter(sys.argv), ""))
    program_name = program.parent.name if program.name == "__main__.py" else program.name
    return f"child python {program_name}".rstrip()


def listing(names: Iterable[str]) -> str:
    """As in "ranks 0, 1 and 2"."""
    ordered = sorted(set(names), key=lambda name: (len(name), name))
    prefix = ""
    if len(ordered) > 1 and all(name.startswith("rank ") for name in ordered):
        prefix, ordered = "ranks ", [name.removeprefix("rank ") for name in ordered]
    return prefix + " and ".join(filter(None, [", ".join(ordered[:-1]), ordered[-1]]))
