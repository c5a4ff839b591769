"""The files through which a run and its children talk. They need no server, and outlast a crash.

FOLDER/plan.json                what a child is to check
FOLDER/children/PID-ID/         a journal for each child that has something to say
FOLDER/children/stranger-ID     a link whose text says why a child could not load the plugin
FOLDER/children/launched-PID    a link whose text names a child that may outlive the run
FOLDER/released/PID             the child's pool ended it, in the normal course

The run looks for news after each phase of each test, so one folder holds it all. The first writer makes it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_gpucheck.api.check import DeviceKind
from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.api.findings import Result, decode, encode

SHARED = "shared"  # The subfolder that is `Run.shared_folder`.
_ANSWER_SECONDS = 10

NoteKind = Literal["stranger", "launched"]


@dataclass(frozen=True)
class Plan:
    root: str
    values: dict[str, Any]  # As in `Run.values`.
    device: DeviceKind
    checks: list[str]  # "module:class"
    pid: int  # Of the process that made the plan.
    script: str = ""  # If that process is `gpucheck run`: what the report calls its own child.
    confirming: list[str] | None = None  # As in `Run`.

    def write(self, folder: Path) -> None:
        write_atomically(folder / "plan.json", json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Plan:
        return cls(**json.loads((folder / "plan.json").read_text()))


def make_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpucheck-"))
    (folder / "released").mkdir()
    return folder


def _children(folder: Path) -> Path:
    (children := folder / "children").mkdir(exist_ok=True)
    return children


def note(folder: Path, kind: NoteKind, key: object, text: str) -> None:
    with contextlib.suppress(OSError):  # The run is over.
        (_children(folder) / f"{kind}-{key}").symlink_to(text[:500])


def withdraw_note(folder: Path, kind: NoteKind, key: object) -> None:
    (folder / "children" / f"{kind}-{key}").unlink(missing_ok=True)


def news(folder: Path) -> list[Path]:
    """The journals and the notes. Raises OSError."""
    if not os.access(f"{folder}/children", os.F_OK):
        folder.stat()  # If a test has deleted it, no child could report.
        return []
    return list((folder / "children").iterdir())


def journals(entries: Iterable[Path]) -> list[Path]:
    return [entry for entry in entries if entry.name[0].isdigit()]


def take_notes(entries: Iterable[Path], kind: NoteKind) -> Iterator[tuple[str, str]]:
    for link in (entry for entry in entries if entry.name.startswith(kind)):
        with contextlib.suppress(FileNotFoundError):  # Its child has withdrawn it.
            text = os.readlink(link)  # noqa: PTH115  # It is text, not a path.
            link.unlink()
            yield link.name.removeprefix(f"{kind}-"), text


class Writer:
    """The child's end."""

    def __init__(self, folder: Path, name: str) -> None:
        draft = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=folder))
        os.mkfifo(draft / "bell")
        # The kernel closes it however we die. Unlike a pid, that is true of a zombie too.
        self.bell = os.open(draft / "bell", os.O_RDWR | os.O_NONBLOCK)
        self._path = draft
        self.write(name, [])
        self._path = draft.rename(_children(folder) / draft.name)

    def write(self, name: str, results: Iterable[Result]) -> None:
        with (self._path / "results").open("a") as file:
            file.write(json.dumps({"name": name, "results": list(map(encode, results))}) + "\n")

    def mark(self, state: str) -> None:
        (self._path / state).touch()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """A question that arrives inside waits for the next answer."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell, 4096)
        was_asked = (self._path / "asked").exists()
        yield
        if was_asked:
            (self._path / "asked").unlink(missing_ok=True)


class Reader:
    """The end of whoever started the child."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = int(path.name.partition("-")[0])
        self.name = ""
        self._offset = 0
        self._released = path.parents[1] / "released" / str(self.pid)

    def is_alive(self, ring: bool = False) -> bool:
        try:
            bell = os.open(self.path / "bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        if ring:
            with contextlib.suppress(OSError):
                os.write(bell, b"?")
        os.close(bell)
        return True

    def has(self, state: str) -> bool:
        return (self.path / state).exists()

    @property
    def ended_well(self) -> bool:
        return self.has("ended") or self._released.exists()

    def take(self) -> list[Result]:
        with (self.path / "results").open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        results: list[Result] = []
        for line in lines:
            self._offset += len(line) + 1
            entry = json.loads(line)
            self.name = entry["name"]
            results += map(decode, entry["results"])
        return results

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._released.unlink(missing_ok=True)


def ask(readers: Iterable[Reader]) -> list[Reader]:
    """Has the children that listen write what they have found so far. Returns those that did not answer."""
    waiting = []
    for reader in readers:
        # One that left the last question unanswered is stopped or stuck: it is not waited for again.
        if reader.has("listens") and not reader.has("asked"):
            (reader.path / "asked").touch()
            waiting += [reader] * reader.is_alive(ring=True)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.002)
        waiting = [one for one in waiting if one.has("asked") and not one.has("ended") and one.is_alive()]
    return waiting


def release(folder: Path, pids: Iterable[int]) -> None:
    """Before these children are terminated because their work is done."""
    for pid in pids:
        ask(map(Reader, (folder / "children").glob(f"{pid}-*")))
        (folder / "released" / str(pid)).touch()
