"""A rank's part: it logs what the device tells it, and reads the log when it has waited for a while."""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpucheck.api.check import Check
from pytest_gpucheck.checks.collectives import log
from pytest_gpucheck.checks.collectives.calls import Stack
from pytest_gpucheck.checks.collectives.endings import Endings
from pytest_gpucheck.device.distributed import events
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    from pytest_gpucheck.checks.collectives.logbook import Logbook

_MOST_DEFINITIONS = 4096  # Sizes that follow the data make each call a new one.
_JOINED_UNSEEN = "the process group was made before the checks started, or by the parent of this process"
_NO_FOLDER = "the ranks have no folder in which to compare their calls"
_OTHER_STORE = "ranks are only followed if they meet at a TCPStore or a FileStore"


class Recorder(Observer):
    def __init__(self, check: Check) -> None:
        self._check = check
        self._subscription = subscribe(check, self)
        self._subscription.callback(self._close_log)  # In a fork too, which is no rank.
        self._lock = threading.RLock()
        self._writer: log.Writer | None = None
        self._why_no_log = _JOINED_UNSEEN
        self._path = Path()
        self._logbook: Logbook | None = None
        self._endings: Endings | None = None
        self._definitions: dict[tuple[events.Request, int], int] = {}
        self._names: dict[int, tuple[str, ...]] = {}  # Of each model's parameters, as last logged.
        self._last_stall: object = None
        self._captured: list[events.Issued | events.Waited] = []
        self._graphs: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def distributed(self, event: events.Event) -> None:
        with self._lock:
            if isinstance(event, events.Joined):
                self._join(event)
            elif self._writer:
                self._record(self._writer, event)
            elif isinstance(event, events.Issued):
                self._check.run.not_checked(self._check, self._why_no_log)

    def capture(self, graph: object, stream: int, begins: bool) -> None:
        captured, self._captured = self._captured, []
        if not begins:
            self._graphs[graph] = captured

    def replay(self, graph: object, stream: int, site: int) -> None:
        for event in self._graphs.get(graph, ()):
            self.distributed(event)

    def end_process(self) -> None:
        if not self._subscription.is_broken:  # Or calls are missing, and the others would seem abandoned.
            self.distributed(events.Left(None, 0))

    def _join(self, event: events.Joined) -> None:
        self.end_process()
        folder = self._check.run.shared_folder
        self._why_no_log = _OTHER_STORE if folder else _NO_FOLDER
        if folder and event.meeting_place and event.size > 1:
            self._endings = self._endings or Endings(self._subscription.enter_context(Patches([])))
            self._endings.begin()
            self._path = log.path_of(folder, event.meeting_place, event.size)
            self._writer = log.Writer(self._path)
            self._writer.write("join", event.rank, event.size)

    def _close_log(self) -> None:
        writer, self._writer, self._logbook = self._writer, None, None
        self._definitions, self._names = {}, {}
        if writer:
            writer.close()

    def _record(self, writer: log.Writer, event: events.Event) -> None:
        assert self._endings
        if isinstance(event, events.Issued | events.Waited) and event.captured:
            self._captured.append(event._replace(captured=False))
        elif isinstance(event, events.Issued):
            self._last_stall = None
            self._endings.status = None  # It has gone on, so that exit was caught.
            writer.write_call(self._define(writer, event), event.number, event.batch)
        elif isinstance(event, events.Waited):
            writer.write("wait", event.numbers, event.stream, event.thread)
        elif isinstance(event, events.Attempted):
            calls = [(self._define(writer, call), call.number, call.batch) for call in event.calls]
            writer.write("attempt", event.thread, calls)
        elif isinstance(event, events.Stalled):
            self._consult(writer, event)
        elif isinstance(event, events.Left):
            self._last_stall = None
            writer.write(
                "leave", event.group, event.gives_up or self._endings.is_failure(), self._stack(event.site)
            )
            if not event.group:
                self._close_log()
        elif isinstance(event, events.Replicated):
            writer.write("model", event.model, event.group, self._stack(event.site))
        elif isinstance(event, events.Stepped):
            if self._names.get(event.model) != event.names:
                self._names[event.model] = event.names
                writer.write("names", event.model, event.names)
            writer.write("step", event.model, event.digests, event.owned, self._stack(event.site))

    def _define(self, writer: log.Writer, call: events.Issued) -> int:
        key = call.request, call.site
        if (number := self._definitions.get(key)) is None:
            if len(self._definitions) == _MOST_DEFINITIONS:
                self._definitions.clear()
            number = self._definitions[key] = len(self._definitions)
            may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0"
            request = call.request._replace(gpu="") if may_share else call.request
            writer.write("define", number, request, self._stack(call.site))
        return number

    def _consult(self, writer: log.Writer, event: events.Stalled) -> None:
        if (stall := (event.all_waits, event.is_firm)) != self._last_stall:
            self._last_stall = stall
            writer.write("stall", *stall)
        from pytest_gpucheck.checks.collectives.logbook import Logbook

        self._logbook = self._logbook or Logbook(self._path)
        if verdict := self._logbook.verdict(os.getpid(), event.numbers):
            event.verdict, event.blames_simulator = verdict

    def _stack(self, site: int) -> Stack:
        return tuple(self._subscription.tap.frames(site))
