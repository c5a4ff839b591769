"""Asks the observers whether a wait for other ranks can ever end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

import torch

from pytest_gpucheck.device.distributed import threads
from pytest_gpucheck.device.distributed.events import Stalled
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.observer import Observer


class Wait(NamedTuple):
    numbers: tuple[int, ...] = ()  # Of the calls, as the observers know them.
    is_firm: bool = True  # As in `Stalled`.
    timeout: timedelta | None = None  # Or the group's.
    only_polls: bool = False


class _Waiting:
    by_thread: dict[int, Wait] = {}  # noqa: RUF012
    were_idle: dict[int, Wait] = {}  # noqa: RUF012  # The waits at the last look, if the others were idle.


@contextlib.contextmanager
def waiting(wait: Wait) -> Iterator[None]:
    _Waiting.by_thread[threading.get_ident()] = wait
    try:
        yield
    finally:
        del _Waiting.by_thread[threading.get_ident()]


def _all_waits() -> list[Wait]:
    """It takes two looks, since a thread that has just been given work still looks idle."""
    waits = dict(_Waiting.by_thread)
    before, _Waiting.were_idle = _Waiting.were_idle, waits if threads.are_idle_except(waits) else {}
    return list(waits.values()) if before == _Waiting.were_idle == waits else []


def verdict(wait: Wait) -> Exception | None:
    if not (wait.numbers and feed.wants(Observer.distributed)):
        return None
    waits = [] if wait.only_polls else feed.attempt(_all_waits) or []
    event = Stalled(wait.numbers, tuple(one.numbers for one in waits), all(one.is_firm for one in waits))
    feed.tell(Observer.distributed, event)
    if event.blames_simulator:
        return NotSimulated(event.verdict)
    return error(f"this call can never complete: {event.verdict}") if event.verdict else None


def error(text: str) -> Exception:
    """Of the type that ProcessGroupNCCL raises."""
    return torch.distributed.DistBackendError(f"gpucheck's simulated NCCL: {text}.")
