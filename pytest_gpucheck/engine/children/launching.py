"""Sees to it that the processes which this one starts find our `sitecustomize`, and the run's folder."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_gpucheck.engine.children import isolated, journal
from pytest_gpucheck.instrument.patches import Patches

VARIABLE = "GPUCHECK_CHILDREN"
_STARTUP = str(Path(__file__).with_name("startup"))
_PYTHON_PROGRAMS = ("python", "torchrun", "pytest", "accelerate", "deepspeed")


def _other_entries(env: Mapping[Any, Any]) -> list[str]:
    path = os.fsdecode(env.get("PYTHONPATH", ""))
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []


def _variables(env: Mapping[Any, Any], folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *_other_entries(env)]), VARIABLE: str(folder)}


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
        is_plain = isinstance(env, Mapping) and b"PYTHONPATH" not in set(env) and len(args) < 11
        if is_plain and (VARIABLE in env or _runs_python(command)):
            ours = _variables(env, folder)
            if any(env.get(name) != value for name, value in ours.items()):
                kwargs["env"] = {**env, **ours}
        original(process, *args, **kwargs)
        if why := isolated.why_out_of_reach(command, kwargs.get("cwd")):
            with contextlib.suppress(OSError):
                journal.note_stranger(folder, process.pid, why)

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
        patches.wrap(multiprocessing.process.BaseProcess, "terminate", terminate)
        yield
