"""Keeps the garbage collector off our own threads, where it would run the program's finalizers."""

from __future__ import annotations

import gc
import os
import threading

_lock = threading.Lock()
_holders = 0
_threshold = 0  # The program's, while we have changed it.


def hold_off() -> None:
    """No context manager, since making one is an allocation that could start a collection."""
    global _holders, _threshold
    _lock.acquire()
    was_enabled = gc.isenabled()
    gc.disable()  # Only for a moment, since programs look at this switch far more than at thresholds.
    _holders += 1
    _threshold = gc.get_threshold()[0] or _threshold
    gc.set_threshold(0)
    if was_enabled:
        gc.enable()
    _lock.release()


def let_go() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            _resume()


def _resume() -> None:
    global _threshold
    if _threshold and not gc.get_threshold()[0]:
        gc.set_threshold(_threshold)
    _threshold = 0


def _forget_parent() -> None:
    global _lock, _holders
    _lock, _holders = threading.Lock(), 0
    _resume()


os.register_at_fork(after_in_child=_forget_parent)
