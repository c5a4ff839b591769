"""Tells the observers when a CUDA graph is captured and replayed.

What torch itself launches in these calls, to keep a graph's random numbers fresh, is hidden.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows, Observer.capture, Observer.replay)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap
    began: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def begun(graph: Any) -> None:
        feed.tell(Observer.capture, graph, tap.current_stream(), True)
        began[graph] = tap.now()

    def ended(graph: Any) -> None:
        if graph in began:
            tap.native.disown_blocks(began.pop(graph))
            feed.tell(Observer.capture, graph, tap.current_stream(), False)

    def replayed(graph: Any) -> None:
        feed.tell(Observer.replay, graph, tap.current_stream(), tap.native.current_site())

    def capture_begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        with unobserved():
            original(graph, *args, **kwargs)
        feed.attempt(begun, graph)

    def capture_end(original: Any, graph: Any) -> None:
        try:
            with unobserved():
                original(graph)
        finally:  # A capture that fails is over too.
            feed.attempt(ended, graph)

    def replay(original: Any, graph: Any) -> None:
        tap.native.forget_replayed()
        with unobserved():
            original(graph)
        feed.attempt(replayed, graph)

    for cls in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        for around in (capture_begin, capture_end, replay):
            patches.wrap(cls, around.__name__, around)
