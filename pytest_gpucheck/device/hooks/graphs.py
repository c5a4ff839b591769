"""Tells the analysis when a CUDA graph is captured and replayed.

What torch itself launches in these calls, to keep a graph's random numbers fresh, is hidden.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    from pytest_gpucheck.checks.races.watcher import Watcher


def install(watcher: Watcher, patches: Patches) -> None:
    tap = watcher.tap
    began: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def begun(graph: Any) -> None:
        with tap.drained():
            assert watcher.analysis
            watcher.analysis.begin_capture(id(graph), tap.current_stream())
        began[graph] = tap.now()

    def ended(graph: Any) -> None:
        if graph in began:
            tap.native.disown_blocks(began.pop(graph))
        with tap.drained():
            assert watcher.analysis
            if captured := watcher.analysis.end_capture(id(graph)):
                watcher.graphs[graph] = captured

    def replayed(graph: Any) -> None:
        if graph not in watcher.graphs:
            watcher.note("a CUDA graph was replayed whose capture no checked test had seen")
            return
        with tap.drained():
            assert watcher.analysis
            watcher.analysis.replay(watcher.graphs[graph], tap.current_stream(), tap.native.current_site())

    def capture_begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        with unobserved():
            original(graph, *args, **kwargs)
        watcher.attempt(begun, graph)

    def capture_end(original: Any, graph: Any) -> None:
        try:
            with unobserved():
                original(graph)
        finally:  # A capture that fails is over too.
            watcher.attempt(ended, graph)

    def replay(original: Any, graph: Any) -> None:
        with unobserved():
            original(graph)
        watcher.attempt(replayed, graph)

    for cls in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        for around in (capture_begin, capture_end, replay):
            patches.wrap(cls, around.__name__, around)
