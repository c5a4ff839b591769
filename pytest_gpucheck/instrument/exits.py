"""Our own exit handlers. A child puts them off, so that it can watch those of its program."""

from __future__ import annotations

import atexit
from collections.abc import Callable

_handlers: dict[Callable[[], object], None] = {}
_is_put_off = False


def register(handler: Callable[[], object]) -> None:
    _handlers[handler] = None
    if not _is_put_off:
        atexit.register(handler)


def unregister(handler: Callable[[], object]) -> None:
    _handlers.pop(handler, None)
    atexit.unregister(handler)


def put_off() -> None:
    """The caller then answers for `run`."""
    global _is_put_off
    _is_put_off = True


def run() -> None:
    while _is_put_off and _handlers:
        _handlers.popitem()[0]()
