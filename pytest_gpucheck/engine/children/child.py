"""Runs the checks inside a child, as one test that lasts from `import torch`, or the fork, to the exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import importlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_gpucheck.api.check import CannotStart, Check, Run, Test
from pytest_gpucheck.api.findings import Result, Unchecked
from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.device import gaps, selection, visibility
from pytest_gpucheck.engine.children import journal, launching, names
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.instrument import collector, exits
from pytest_gpucheck.instrument.imports import ImportWatcher
from pytest_gpucheck.instrument.patches import Patches
from pytest_gpucheck.settings.settings import CHECKS, CONFIRM, DEVICE, ENABLED

_POLL_MILLISECONDS = 200  # Findings older than this survive a crash.
_EXIT_SECONDS = 15  # The most that our last analysis may add to `os._exit`.
_STOPPED = "it stopped, since "


class _Process:
    """This process's part. A forked child inherits it."""

    folder: Path | None = None  # Where a child forked now would report.
    child: Child | None = None
    awaiting_torch: ImportWatcher | None = None
    has_resigned = ends_last = False
    checks_before_handler: frozenset[str] = frozenset()


def await_torch(folder: str, ends_last: bool = False) -> ImportWatcher | None:
    """For `sitecustomize`, when something looks for torch. `ends_last`: it will call `end` at exit."""
    if ends_last:
        _Process.ends_last = True
        exits.put_off()
    if _Process.has_resigned or launching.is_left_alone(getattr(sys, "orig_argv", ())):
        return None
    return _watch_import(Path(folder))


def start_late(folder: str) -> None:
    """As `import torch` ends, in case nothing has waited for it."""
    if not (_Process.has_resigned or _Process.awaiting_torch or _Process.child):
        if os.environ.get(visibility.VISIBLE) == os.environ.get(visibility.IGNORED):
            visibility.stand_in_for_hidden_gpus()
        await_torch(folder)
        if suspect := os.environ.get(launching.SUSPECT):
            journal.withdraw_note(Path(folder), "stranger", Path(suspect).name)


def end() -> None:
    if _Process.child:
        _Process.child.end()
    exits.run()


def is_script() -> bool:
    """Whether `gpucheck run` has started this very process."""
    with contextlib.suppress(KeyError, OSError):
        plan = journal.Plan.read(Path(os.environ[launching.VARIABLE]))
        return bool(plan.script) and plan.pid == os.getppid()
    return False


def _watch_import(folder: Path) -> ImportWatcher:
    if _Process.awaiting_torch:
        _Process.awaiting_torch.stop()
    watcher = _Process.awaiting_torch = ImportWatcher({"torch": lambda _: _start(folder, forked=False)})
    watcher.start()
    return watcher


def gap_that_stopped_a_child(results: Iterable[Result]) -> str | None:
    """The test may see only an exit status."""
    return next(
        (one.reason for one in results if isinstance(one, Unchecked) and _STOPPED in one.reason), None
    )


def resign() -> None:
    """For a process that runs checks of its own, and reports them itself."""
    _Process.has_resigned = True
    if _Process.awaiting_torch:
        _Process.awaiting_torch.stop()
    if _Process.child:
        _Process.child.end()
        _Process.child.close()


def is_awaited() -> bool:
    """Whether another process's checks expect to hear from this one."""
    return launching.VARIABLE in os.environ and not _Process.has_resigned


def resume() -> None:
    """After `resign`, once the process's own checks have ended."""
    _Process.has_resigned = False
    if folder := os.environ.get(launching.VARIABLE):
        await_torch(folder)


def watch_forks(started: Iterable[Check]) -> None:
    """Handlers run in the order of registration, and ours must follow those of the checks."""
    if (checks := {check.name for check in started}) - _Process.checks_before_handler:
        known = _Process.checks_before_handler = _Process.checks_before_handler | checks

        def handler() -> None:
            if known is _Process.checks_before_handler:  # An earlier one cannot be unregistered.
                _after_fork(sys._getframe().f_back)

        os.register_at_fork(after_in_child=handler)


@contextlib.contextmanager
def descendants_report_to(folder: Path) -> Iterator[None]:
    outer, _Process.folder = _Process.folder, folder
    try:
        with launching.children_report_to(folder):
            yield
    finally:
        _Process.folder = outer


def _after_fork(caller: FrameType | None) -> None:
    if not (folder := _Process.folder):
        return
    if caller and not caller.f_globals.get("__name__", "").startswith(("multiprocessing", "subprocess")):
        journal.note(folder, "launched", os.getpid(), "a fork")
    _Process.has_resigned = False
    if _Process.child:
        _Process.child.close()
    for engine in list(Engine.running):  # What they hold is the parent's to report.
        engine.stop()
    gaps.take()
    if "torch" in sys.modules:
        _start(folder, forked=True)
    else:
        _watch_import(folder)


def _start(folder: Path, forked: bool) -> None:
    if watcher := _Process.awaiting_torch:
        _Process.awaiting_torch = None
        watcher.stop()
    with contextlib.suppress(OSError):  # The run is over.
        _Process.child = Child(folder)
        _Process.child.start(forked)


def _open_device(run: Run, plan: journal.Plan) -> None:
    # Asking for a real GPU would start its driver, before the child has set CUDA_VISIBLE_DEVICES or forked.
    run.device = selection.open_device(run, needed=True) if plan.device == "sim" else plan.device


def _load_class(name: str) -> Any:
    module, _, cls = name.partition(":")
    return getattr(importlib.import_module(module), cls)


def _interrupts_us(frame: FrameType | None) -> bool:
    """Whether a signal handler or a finalizer has come in the middle of our code, which may hold a lock."""
    while frame and (code := frame.f_code).co_name != "_bootstrap":  # Further out lies a fork's parent.
        only_passes_on = "__tracebackhide__" in code.co_varnames
        if origin_of(code.co_filename) == "plugin" and not only_passes_on:
            return True
        frame = frame.f_back
    return False


class Child:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._patches = Patches()
        self._engine: Engine | None = None
        self._writer: journal.Writer | None = None
        self._rank: int | None = None
        self._name = ""
        self._test = Test("child process")
        self._listens = self._has_ended = self._is_script = False

    def start(self, forked: bool) -> None:
        plan = journal.Plan.read(self._folder)
        if plan.script and plan.pid == os.getppid():
            self._test, self._is_script = Test(plan.script), True
        visibility.inherit()
        if not forked:  # A fork has torch whether it wants it or not, so it counts once it uses the GPU.
            self._open_journal()
        self._patches.enter_context(descendants_report_to(self._folder))
        try:
            classes = list(map(_load_class, plan.checks))
            chosen = {ENABLED.key: True, DEVICE.key: plan.device, CHECKS.key: [cls.name for cls in classes]}
            values, shared = {**plan.values, **chosen}, self._folder / journal.SHARED
            engine = Engine(Run(Path(plan.root), values, shared_folder=shared, in_child=True))
            engine.run.confirming = plan.confirming
            engine.add(classes)
            _open_device(engine.run, plan)
            if self._is_script and engine.run[CONFIRM] and plan.device == "sim":
                from pytest_gpucheck.engine import randomness

                randomness.same_in_each_run(self._folder / "randomness.json")
            engine.begin_test(self._test)
            self._engine = engine
            watch_forks(engine.active)
            self._write(engine.after_phase(self._test, "setup"))
            self._watch_torch()
        except Exception as error:
            reason = str(error) if isinstance(error, CannotStart) else f"a fault in gpucheck: {error!r}"
            self._write([Unchecked(f"the checks could not start: {reason}")])
        self._watch_exits()

    def flush(self, from_listener: bool = False) -> None:
        with self._lock:
            if (engine := self._engine) and not self._has_ended:
                # Checks that watch the device expect its threads; the others may not.
                checks = [check for check in engine.active if check.needs_device or not from_listener]
                self._write(engine.after_phase(self._test, "call", checks))

    def end(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, contextlib.suppress(Exception):  # The parent then misses the mark, and says so.
            self._note_cause(getattr(sys, "last_value", None))
            self.flush()
            if self._engine and not self._has_ended:
                self._write(self._engine.after_phase(self._test, "teardown"))
            self._has_ended = True
            if self._writer:
                self._writer.mark("ended")

    def close(self) -> None:
        """Also in a fork, where the lock may be held by a thread that is gone."""
        _Process.child, self._has_ended = None, True
        self._patches.close()
        if self._engine:
            self._engine.stop()
        if self._writer and os.getpid() != self._pid:
            with contextlib.suppress(OSError):
                os.close(self._writer.bell)

    def _own_name(self) -> str:
        return names.SCRIPT if self._is_script else names.own_name(self._rank)

    def _open_journal(self) -> journal.Writer:
        self._writer = self._writer or journal.Writer(self._folder, self._own_name())
        return self._writer

    def _write(self, results: list[Result]) -> None:
        results = [*results, *map(Unchecked, gaps.take())]
        name = self._own_name()
        if results or (self._writer and name != self._name):
            with contextlib.suppress(OSError):
                self._open_journal().write(name, results)
            self._name = name

    def _note_cause(self, error: BaseException | None) -> None:
        if gap := gaps.behind(error):
            with self._lock:
                self._write([Unchecked(_STOPPED + gap)])

    def _after(self, owner: Any, name: str, action: Callable[..., object]) -> None:
        def around(original: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(*args, **kwargs)
            action(*args)
            return result

        self._patches.wrap(owner, name, around)

    def _watch_torch(self) -> None:
        import torch

        if torch.cuda.is_initialized():  # In a fork, which only the simulator allows.
            self._after(torch.cuda, "_lazy_init", self._listen)
        else:
            torch.cuda._lazy_call(self._listen)
        for name in ("_share_cuda_", "_new_shared_cuda"):
            self._after(torch.UntypedStorage, name, self._note_sharing)
        if torch.distributed.is_available():
            self._after(torch.distributed.distributed_c10d, "_update_default_pg", self._note_rank)

    def _note_sharing(self, *arguments: Any) -> None:
        for check in self._engine.active if self._engine else ():
            if check.needs_device:
                check.run.not_checked(
                    check, "it shares a CUDA tensor with another process, which we do not follow"
                )
        self._listen()

    def _note_rank(self, group: Any) -> None:
        if hasattr(group, "rank"):
            self._rank = group.rank()
            with self._lock:
                self._write([])

    def _watch_exits(self) -> None:
        from multiprocessing import connection, process

        def leave(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not _interrupts_us(sys._getframe(1)):  # If it does, the parent misses the mark, and says so.
                if original.__name__ == "_exit":
                    with contextlib.suppress(RuntimeError):
                        _thread.start_new_thread(exit_anyway, (original, args, kwargs))
                self.end()
            return original(*args, **kwargs)

        def exit_anyway(original: Any, args: Any, kwargs: Any) -> None:
            time.sleep(_EXIT_SECONDS)
            original(*args, **kwargs)

        def run(original: Any, *args: Any) -> Any:
            __tracebackhide__ = True
            try:
                return original(*args)
            except Exception as error:
                self._note_cause(error)
                raise

        def send(original: Any, *args: Any, **kwargs: Any) -> Any:
            is_main = threading.get_ident() == threading.main_thread().ident
            if is_main and not (self._is_script or _interrupts_us(sys._getframe(1))):
                self.flush()
            return original(*args, **kwargs)

        if not _Process.ends_last:
            atexit.register(self.end)
            self._patches.callback(atexit.unregister, self.end)
        for name in ("_exit", "execv", "execve"):
            self._patches.wrap(os, name, leave)
        self._patches.wrap(process.BaseProcess, "run", run)
        # This is how a pool's worker answers, and it may be terminated or left waiting right after.
        for name in ("send", "send_bytes"):
            self._patches.wrap(connection._ConnectionBase, name, send)

    def _listen(self) -> None:
        """A thread only now, since until the GPU is used a process may want to fork, or to stay small."""
        if self._listens or self._has_ended:
            return
        self._listens = True
        with self._lock, contextlib.suppress(OSError, RuntimeError):
            writer = self._open_journal()
            self._write([])
            _thread.start_new_thread(self._answer, (writer,))  # Unknown to `threading.enumerate`.
            writer.mark("listens")

    def _answer(self, writer: journal.Writer) -> None:
        bell = select.poll()
        bell.register(writer.bell, select.POLLIN)
        with contextlib.suppress(OSError):
            while not self._has_ended:
                bell.poll(_POLL_MILLISECONDS)
                collector.hold_off()
                try:
                    with writer.answering():
                        self.flush(from_listener=True)
                finally:
                    collector.let_go()
