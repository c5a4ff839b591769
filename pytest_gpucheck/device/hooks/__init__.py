"""Wrappers for what bypasses both the dispatcher and the GPU trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_gpucheck.device.hooks import (
    backward,
    collectives,
    custom_operators,
    declared,
    graphs,
    host_reads,
    streams,
    triton,
    triton_interpreter,
)
from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    from pytest_gpucheck.checks.races.watcher import Watcher


@contextlib.contextmanager
def installed(watcher: Watcher, watch_numpy: bool) -> Iterator[None]:
    with Patches(watcher.lasting_problems) as patches:
        for module in (
            streams,
            backward,
            collectives,
            custom_operators,
            declared,
            triton_interpreter,
            graphs,
        ):
            module.install(watcher, patches)
        host_reads.install(watcher, patches, watch_numpy)
        if not watcher.simulated:  # There, every kernel is interpreted.
            triton.install(watcher, patches)
        yield
