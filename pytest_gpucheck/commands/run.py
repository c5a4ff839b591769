"""Check a Python script, such as a training run, without pytest."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import CannotStart, Run
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.reporting import github, outputs
from pytest_gpucheck.settings.settings import CONFIRM, BadSetting

if TYPE_CHECKING:
    from pytest_gpucheck.engine.confirming import Outcome
    from pytest_gpucheck.engine.engine import Engine

_INTERRUPTED = 130
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checks", metavar="LIST", help="Names, or changes to the default such as '+NAME,-NAME'."
    )
    parser.add_argument("--device", metavar="DEVICE", help="auto, cuda, sim or none.")
    parser.add_argument("--baseline", metavar="PATH", help="Findings in this file do not fail.")
    parser.add_argument("--update-baseline", action="store_true", help="Record the findings in the baseline.")
    parser.add_argument("--confirm", action="store_true", help=CONFIRM.help.replace("test", "script"))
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
    from pytest_gpucheck.policy.policy import baseline_path

    reports, verdict = outputs.values_of(arguments), standalone.Verdict()
    with contextlib.ExitStack() as stack:
        try:
            command = _command(arguments)
            run = Run(*standalone.read_settings(Path.cwd(), _given(arguments)))
            outputs.refuse_bad_paths(reports, [baseline_path(run), Path(command[0])])
            outputs.remove_earlier(reports)
            name = command[0] if arguments.module else run.sources.relative(Path(command[0]).resolve())
            engine = stack.enter_context(standalone.running_engine(run, script=name))
            policy = engine.policy(arguments.update_baseline)
            policy.read_baseline()
        except (BadSetting, BadFile, CannotStart) as error:
            raise BadSetting(str(error).replace("--gpucheck-", "--")) from None
        stack.enter_context(contextlib.suppress(SystemExit, KeyboardInterrupt))
        status, seconds = _INTERRUPTED, 0.0
        options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        whole = [sys.executable, *options, *["-m"] * arguments.module, *command]
        again = functools.partial(_run_again, engine, name, whole, lambda: seconds)
        with standalone.judged(engine, policy, name, verdict, command[1:], again):
            began = time.monotonic()
            status = _execute(whole)
            seconds = time.monotonic() - began
            raise KeyboardInterrupt if status == _INTERRUPTED else SystemExit(status)
    verdict.problems += outputs.write_all(verdict.results, reports, run.root)
    print(f"\n{' gpucheck ':=^80}\n{verdict.text('script')}", file=sys.stderr)
    if arguments.gpucheck_annotations:
        github.print_commands(verdict.results, run.root)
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
    options = {name: getattr(arguments, name) for name in ("checks", "device", "baseline", "confirm")}
    return given | {
        name: value for name, value in {**options, "strict": arguments.gpucheck_strict}.items() if value
    }


def _execute(command: list[str]) -> int:
    """The script is a checked child. Returns its exit status as a shell would."""
    heard = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    early: list[int] = []
    before = {number: signal.signal(number, lambda number, _: early.append(number)) for number in heard}
    with subprocess.Popen(command, close_fds=False) as script:

        def pass_on(number: int, _: object = None) -> None:
            if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C reaches the script by itself.
                script.send_signal(number)

        for number in before:
            signal.signal(number, pass_on)
        for missed in early:
            script.send_signal(missed)
        status = script.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _run_again(engine: Engine, name: str, command: list[str], first_run: Callable[[], float]) -> Outcome:
    """Its output is not shown again. `first_run` gives the seconds that it took."""
    from pytest_gpucheck.engine import confirming, standalone

    outcome, limit = confirming.Outcome(), confirming.seconds_allowed(first_run())
    with standalone.watching(engine, name) as outcome.results:
        try:
            quiet = subprocess.DEVNULL
            done = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, timeout=limit)
        except subprocess.TimeoutExpired:
            outcome.problem = "The script's second run took too long, and was stopped."
        else:
            if done.returncode:
                last = confirming.error_after_traceback(done.stderr.decode(errors="replace"))
                outcome.failure = f"with exit status {done.returncode}" + f": {last[:300]}" * bool(last)
    return outcome


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
