"""Whether this process is leaving its groups because something has gone wrong in it."""

from __future__ import annotations

import os
import sys
from typing import Any

from pytest_gpucheck.instrument.patches import Patches


def _errors() -> list[BaseException]:
    """The one on its way, and the last that nothing caught. pytest sets the latter for a failed test."""
    errors = filter(None, [sys.exc_info()[1], getattr(sys, "last_value", None)])
    return [
        error
        for error in errors
        if (error.code if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit))
    ]


class Endings:
    """Launchers catch a rank's exception and exit with a status, which no handler at exit is told."""

    def __init__(self, patches: Patches) -> None:
        self.status: object = None
        self._earlier: set[int] = set()
        patches.wrap(sys, "exit", self._exit)
        patches.wrap(os, "_exit", self._exit)

    def begin(self) -> None:
        """Errors from before the job, such as those of a fork's parent, do not count."""
        self.status, self._earlier = None, set(map(id, _errors()))

    def is_failure(self) -> bool:
        return bool(self.status) or not self._earlier.issuperset(map(id, _errors()))

    def _exit(self, original: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        self.status = args[0] if args else kwargs.get("status")
        original(*args, **kwargs)
