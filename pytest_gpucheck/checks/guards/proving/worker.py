"""The process that runs Z3: it answers each problem with a verdict."""

from __future__ import annotations

import contextlib
import resource
import signal
from multiprocessing.connection import Connection

from pytest_gpucheck.checks.guards.obligation import Problem, Verdict
from pytest_gpucheck.checks.guards.proving.budget import hard_limit


def serve(most_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is pytest's, which then ends this process.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe = Connection(0)
    while True:  # Until the pipe is closed, which raises.
        seconds, problem = pipe.recv()
        try:
            from pytest_gpucheck.checks.guards.proving.prover import decide

            with contextlib.suppress(ValueError, OSError):  # The limit is lower already.
                resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
            signal.setitimer(signal.ITIMER_PROF, hard_limit(seconds))  # The signal kills, even inside Z3.
            verdict, healthy = decide(Problem.from_json(problem), seconds), True
        except Exception as error:
            verdict, healthy = Verdict("undecided", reason=_describe(error)), False
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send((verdict, healthy))


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return "undecided: the solver ran out of memory"
    if isinstance(error, ImportError):
        return f"Z3 cannot be loaded ({error}); install z3-solver"
    return f"a fault in gpucheck's prover, not in the test: {error!r}"
