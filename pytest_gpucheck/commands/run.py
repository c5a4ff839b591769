"""Check a Python script, such as a training run, without pytest."""

from __future__ import annotations

import argparse
import contextlib
import os
import runpy
import sys
import threading
from pathlib import Path

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.reporting import github, outputs
from pytest_gpucheck.settings.settings import BadSetting

_USAGE_ERROR, _INTERRUPTED = 2, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checks", metavar="LIST", help="Names, or changes to the default such as '+numerics'."
    )
    parser.add_argument("--device", metavar="DEVICE", help="auto, cuda, sim or none.")
    parser.add_argument("--baseline", metavar="PATH", help="Findings in this file do not fail.")
    parser.add_argument("--update-baseline", action="store_true", help="Record the findings in the baseline.")
    outputs.add_arguments(parser)
    parser.add_argument(
        "-o", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help="Override an ini key."
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="SCRIPT is a module, as for python -m."
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.engine import standalone

    reports = outputs.values_of(arguments)
    verdict, status, process = standalone.Verdict(), 0, os.getpid()
    with contextlib.ExitStack() as stack:
        try:
            command = _command(arguments)
            root, values = standalone.read_settings(Path.cwd(), _given(arguments))
            engine = stack.enter_context(standalone.running_engine(root, values))
            policy = engine.policy(arguments.update_baseline)
            policy.read_baseline()
            outputs.refuse_bad_paths(reports, [policy.baseline_path, Path(command[0])])
        except (BadSetting, BadFile, CannotStart) as error:
            print(f"gpucheck: {str(error).replace('--gpucheck-', '--')}", file=sys.stderr)
            return _USAGE_ERROR
        outputs.remove_earlier(reports)
        script = Path(command[0]).resolve()
        name = command[0] if arguments.module else engine.run.sources.relative(script)
        try:
            with standalone.judged(engine, policy, name, verdict, command[1:]):
                status = _execute(command, arguments.module)
                raise KeyboardInterrupt if status == _INTERRUPTED else SystemExit(status)
        except SystemExit:
            pass
        except KeyboardInterrupt:
            status = _INTERRUPTED
    if os.getpid() != process:  # A forked child has reached the script's end.
        return status
    verdict.problems += outputs.write_all(verdict.results, reports, root)
    sys.stdout.flush()
    print(f"\n{' gpucheck ':=^80}\n{verdict.text('script')}", file=sys.stderr)
    if arguments.gpucheck_annotations:
        github.print_commands(verdict.results, root)
    return status or int(verdict.failed)


def _command(arguments: argparse.Namespace) -> list[str]:

    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise BadSetting("name the script to run, as in: gpucheck run train.py --epochs 1")
    if not (arguments.module or Path(command[0]).exists()):
        hint = " Leave out the interpreter." if command[0].startswith("python") else ""
        raise BadSetting(f"there is no script {command[0]}.{hint}")
    return command


def _given(arguments: argparse.Namespace) -> dict[str, object]:

    given: dict[str, object] = {}
    for override in arguments.overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise BadSetting(f"-o takes KEY=VALUE, not '{override}'.")
        given[key] = value
    options = {name: getattr(arguments, name) for name in ("checks", "device", "baseline")}
    return given | {
        name: value for name, value in {**options, "strict": arguments.gpucheck_strict}.items() if value
    }


def _execute(command: list[str], is_module: bool) -> int:
    """As the interpreter would. Returns the exit status."""
    sys.argv, script = list(command), Path(command[0])
    sys.path[0] = str(Path.cwd() if is_module else script.resolve().parent)
    status = 0
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:  # An absolute path, since the script may change the working directory.
            runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        if isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED
        status = 1
    # Waits for the script's threads as the interpreter does, which first tells thread pools to stop.
    getattr(threading, "_shutdown", lambda: None)()
    return status
