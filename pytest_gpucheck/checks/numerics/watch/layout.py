"""The names in a dump, which follow MindSpore's:

DIR/gpucheck-dump.json                                                  only in ours
DIR/rank_R/NET/GRAPH/ITERATION/TYPE.NAME.TASK.STREAM.TIMESTAMP.{input|output}.SLOT.FORMAT[.DTYPE].npy
DIR/rank_R/execution_order/ms_global_execution_order_graph_GRAPH.csv    the iterations run
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from pytest_gpucheck.checks.numerics.watch.targets import Target

VERSION = 1
VERSION_FILE = "gpucheck-dump.json"
ORDER_FOLDER = "execution_order"
CONSTANTS = "constants"  # Beside the iterations, in MindSpore's dumps.
TYPES = {"param": "Parameter", "grad": "Gradient", "buffer": "Buffer", "input": "Module", "output": "Module"}
_KINDS = {"Parameter": "param", "Gradient": "grad", "Buffer": "buffer"}
# NAME may hold dots, and takes all that the fields to its right leave.
_FILE_NAME = re.compile(
    r"([^.]+)\.(.*)\.(\d+)\.(\d+)\.(\d+)\w*\.(input|output)\.(\d+)\.[^.]+(?:\.[^.]+)?\.npy"
)
_LONGEST_FOLDER = 200
_MOST_VERSION_BYTES, _MOST_ORDER_BYTES = 1 << 20, 64 << 20


class BadDump(ValueError):
    """The message names the folder or file."""


@dataclass(frozen=True)
class FileName:
    type: str
    name: str
    task: int  # In ours, which of the test's outermost modules it belongs to.
    stream: int  # In ours, which call of the module within the iteration.
    timestamp: int
    side: str  # "input" or "output".
    slot: int

    @classmethod
    def parse(cls, text: str) -> FileName | None:
        if not (match := _FILE_NAME.fullmatch(text)):
            return None
        type, name, task, stream, timestamp, side, slot = match.groups()
        return cls(type, unquote(name), int(task), int(stream), int(timestamp), side, int(slot))

    def text(self, dtype: str) -> str:
        fields = (
            self.type,
            quote(self.name, safe=""),
            self.task,
            self.stream,
            self.timestamp,
            self.side,
            self.slot,
        )
        return ".".join(map(str, (*fields, "DefaultFormat", dtype, "npy")))

    @property
    def kind(self) -> str:
        return _KINDS.get(self.type, self.side)

    def matches(self, target: Target, is_ours: bool) -> bool:
        if is_ours:
            return target.matches(self.kind, self.name)
        # MindSpore names a file after the last part of a node's path, or after all of it without slashes.
        path = target.pattern
        patterns = {path.rpartition("/")[2], path.replace("/", "_"), path.replace("/", "--")}
        return any(
            Target(target.kind, pattern).matches(kind, self.name)
            for pattern in patterns
            for kind in (self.kind, self.side)
        )


def folder_of_test(nodeid: str) -> str:
    escaped = quote(nodeid, safe="") or "run"
    if escaped.startswith(".") or escaped == ORDER_FOLDER:
        escaped = f"%{ord(escaped[0]):02X}{escaped[1:]}"
    if len(escaped) <= _LONGEST_FOLDER:
        return escaped
    return f"{escaped[: _LONGEST_FOLDER - 17]}-{hashlib.sha256(escaped.encode()).hexdigest()[:16]}"


def order_file(rank_folder: Path, graph: int) -> Path:
    return rank_folder / ORDER_FOLDER / f"ms_global_execution_order_graph_{graph}.csv"


def _read(path: Path, most_bytes: int) -> str:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise BadDump(f"{path}: not a regular file")
    if path.stat().st_size > most_bytes:
        raise BadDump(f"{path}: larger than the limit of {most_bytes >> 20} MiB")
    return path.read_text(encoding="utf-8-sig")


def read_order(path: Path) -> list[int]:
    """Raises OSError or ValueError."""
    text = _read(path, _MOST_ORDER_BYTES)
    return sorted({int(cell) for cell in re.split(r'[\s,;"]+', text) if cell})


def has_our_version(folder: Path) -> bool:
    """False for MindSpore's dumps, which have no version file."""
    path = folder / VERSION_FILE
    if not path.exists():
        return False
    try:
        version = int(json.loads(_read(path, _MOST_VERSION_BYTES))["version"])
    except BadDump:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise BadDump(f'{path} is damaged: it should hold {{"version": {VERSION}}}.') from None
    if version > VERSION:
        raise BadDump(f"{path} has version {version}, and this gpucheck reads up to {VERSION}. Upgrade it.")
    return True
