"""Whether this process is leaving its groups because something has gone wrong in it."""

from __future__ import annotations

import os
import sys
from typing import Any

from pytest_gpucheck.instrument.patches import Patches


class Endings:
    """Launchers catch a rank's exception and exit with a status, which no handler at exit is told."""

    def __init__(self, patches: Patches) -> None:
        self.forget()
        patches.wrap(sys, "exit", self._exit)
        patches.wrap(os, "_exit", self._exit)

    def forget(self) -> None:
        """The process has gone on since."""
        self._status: object = None
        self._old_error = id(getattr(sys, "last_value", None))

    def is_failure(self) -> bool:
        error, uncaught = sys.exc_info()[1], getattr(sys, "last_value", None)  # pytest sets the latter too.
        if isinstance(error, SystemExit):
            return bool(error.code)
        is_raising = error is not None and not isinstance(error, GeneratorExit)
        return is_raising or bool(self._status) or (uncaught is not None and id(uncaught) != self._old_error)

    def _exit(self, original: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        self._status = args[0] if args else kwargs.get("status")
        original(*args, **kwargs)
