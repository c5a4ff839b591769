"""Sees to it that the processes which this one starts find our `sitecustomize`, and the run's folder."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_gpucheck.device import visibility
from pytest_gpucheck.engine.children import isolated, journal
from pytest_gpucheck.instrument.patches import Patches
from pytest_gpucheck.settings.settings import ENABLED

VARIABLE = "GPUCHECK_CHILDREN"
SUSPECT = "GPUCHECK_SUSPECT"  # Names the note that a child withdraws if we reach it after all.
_STARTUP = str(Path(__file__).with_name("startup"))
_PYTHON_PROGRAMS = ("python", "torchrun", "pytest", "accelerate", "deepspeed")


def _other_entries(env: Mapping[Any, Any]) -> list[str]:
    path = os.fsdecode(env.get("PYTHONPATH", ""))
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []


def _variables(env: Mapping[Any, Any], folder: Path, command: str = "") -> dict[str, str]:
    ours = {"PYTHONPATH": os.pathsep.join([_STARTUP, *_other_entries(env)]), VARIABLE: str(folder)}
    if visibility.IGNORED in env and (visibility.is_chosen(env) or visibility.VISIBLE + "=" in command):
        ours[visibility.IGNORED] = "nothing"
    return ours


def is_left_alone(command: Sequence[str]) -> bool:
    """Inductor's compile workers, and a pytest that has been told whether to check."""
    if any("from multiprocessing.forkserver import main" in argument for argument in command):
        return False  # Recent Pythons add the parent's own arguments to a forkserver's.
    is_helper = any("torch/_inductor/compile_worker" in argument for argument in command[:2])
    is_pytest = any(Path(argument).name in ("pytest", "-mpytest", "py.test") for argument in command)
    return is_helper or (is_pytest and (ENABLED.option in command or "--no-gpucheck" in command))


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != variables[name]:  # The program has set it since.
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _runs_python(command: Any) -> bool:
    words = os.fsdecode(command).split() if isinstance(command, str | bytes | os.PathLike) else command
    if not (isinstance(words, list | tuple) and words and isinstance(words[0], str | os.PathLike)):
        return False
    return os.fspath(words[0]) == sys.executable or Path(words[0]).name.startswith(_PYTHON_PROGRAMS)


@contextlib.contextmanager
def children_report_to(folder: Path) -> Iterator[None]:
    """The environment alone would do, if tests did not set PYTHONPATH or pass an `env` of their own."""

    import multiprocessing.util

    def popen(original: Any, process: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        env = os.environ if kwargs.get("env") is None else kwargs["env"]
        command = args[0] if args else kwargs.get("args")
        seen = isolated.Command(command, kwargs.get("cwd"))
        is_ours = (_runs_python(command) or seen.uses_torch()) and not is_left_alone(seen.text.split())
        ours = _variables(env, folder, seen.text) if isinstance(env, Mapping) else {}
        if why := seen.why_out_of_reach():
            ours[SUSPECT] = uuid.uuid4().hex
            journal.note(folder, "stranger", ours[SUSPECT], why)
        is_plain = isinstance(env, Mapping) and b"PYTHONPATH" not in set(env) and len(args) < 11
        if is_plain and (VARIABLE in env or is_ours) and any(env.get(name) != ours[name] for name in ours):
            kwargs["env"] = {**env, **ours}
        original(process, *args, **kwargs)
        if is_ours:
            journal.note(folder, "launched", process.pid, "a child process")

    def start(original: Any, process: Any) -> None:
        __tracebackhide__ = True
        original(process)
        if not process.daemon:
            journal.note(folder, "launched", process.pid, "a child process")

    def spawn(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _environment(_variables(os.environ, folder)):
            return original(*args, **kwargs)

    def terminate(original: Any, process: Any) -> None:
        if sys._getframe(2).f_globals.get("__name__") == "multiprocessing.pool":  # As `with Pool()` ends.
            with contextlib.suppress(OSError):
                journal.release(folder, [process.pid])
        original(process)

    with _environment(_variables(os.environ, folder)), Patches() as patches:
        patches.wrap(subprocess.Popen, "__init__", popen)
        patches.wrap(multiprocessing.util, "spawnv_passfds", spawn)
        patches.wrap(multiprocessing.process.BaseProcess, "start", start)
        patches.wrap(multiprocessing.process.BaseProcess, "terminate", terminate)
        yield
