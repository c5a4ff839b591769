"""Tells the observers when a CUDA graph is captured and replayed, and the tap which pool is in use."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from typing import Any

import torch

from pytest_gpucheck.device import graph_calls
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.graphs import Graph, Pool
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows, Observer.capture, Observer.replay)
_EXTERNAL = "_gpucheck_external"


def _is_called_by_inductor() -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "torch._inductor.cudagraph_trees" in callers


class _External:
    """Lives as long as its event. torch 2.11 leaves a weak reference to the event itself dangling."""

    handle = 0  # An event has none until it is recorded.


class _Graphs:
    """The keys are torch's graphs."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._tap = feed, feed.tap
        self._known: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()
        # A tick, until it ends.
        self._began: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._pools: weakref.WeakValueDictionary[tuple[int, int], Pool] = weakref.WeakValueDictionary()
        self._pool_numbers = itertools.count(1)
        self.external: weakref.WeakSet[_External] = weakref.WeakSet()

    def began(self, graph: Any, worked: bool) -> None:
        if worked:
            self.reset(graph, worked)
            self._feed.attempt(self._begin, graph)

    def ended(self, graph: Any, worked: bool) -> None:
        """A capture that fails is over too."""
        if graph in self._began:
            self._tap.native.end_capture(self._began.pop(graph))
            self._feed.attempt(self._end, graph, worked)

    def replayed(self, graph: Any, worked: bool) -> None:
        if worked:
            self._feed.attempt(self._replay, self._known.get(graph))
        self._tap.native.forget_replayed()

    def reset(self, graph: Any, worked: bool) -> None:
        self.ended(graph, False)
        self._known.pop(graph, None)

    def _external_events(self) -> set[int]:
        return {event.handle for event in self.external}

    def _begin(self, graph: Any) -> None:
        site, device = self._tap.native.current_site(), torch.cuda.current_device()
        known = Graph(
            site, device, self._tap.native.begin_capture(), _is_called_by_inductor(), self._external_events
        )
        self._known[graph], self._began[graph] = known, self._tap.now()
        self._feed.tell(Observer.capture, known, self._tap.current_stream(), True)

    def _end(self, graph: Any, worked: bool) -> None:
        known = self._known[graph]
        if worked:
            known.pool = self._pools.setdefault(tuple(graph.pool()), Pool(next(self._pool_numbers)))
            known.pool.graphs.add(known)
        self._feed.tell(Observer.capture, known, self._tap.current_stream(), False)

    def _replay(self, known: Graph | None) -> None:
        """It runs on the current stream of the graph's own device."""
        stream = self._tap.stream_id(torch.cuda.current_stream(known.device if known else None))
        self._feed.tell(Observer.replay, known, stream, self._tap.native.current_site())


def install(feed: Feed, patches: Patches) -> None:
    graphs = _Graphs(feed)
    patches.enter_context(
        graph_calls.following(
            began=graphs.began, ended=graphs.ended, replayed=graphs.replayed, reset=graphs.reset
        )
    )

    def new_event(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        event = original(*args, **kwargs)
        if kwargs.get("external", any(args[4:5])):
            graphs.external.add(vars(event).setdefault(_EXTERNAL, _External()))
        return event

    def record(original: Any, event: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(event, *args, **kwargs)
        if external := vars(event).get(_EXTERNAL):
            external.handle = event.cuda_event

    def enter_pool(original: Any, device: int, pool: tuple[int, int]) -> None:
        __tracebackhide__ = True
        original(device, pool)
        feed.tap.native.enter_pool(device, pool[1])

    def leave_pool(original: Any, device: int, pool: tuple[int, int]) -> None:
        __tracebackhide__ = True
        feed.tap.native.leave_pool(device, pool[1])
        original(device, pool)

    patches.wrap(torch.cuda.Event, "__new__", new_event)
    patches.wrap(torch.cuda.Event, "record", record)
    patches.wrap(torch.cuda.memory, "_cuda_beginAllocateCurrentThreadToPool", enter_pool)
    patches.wrap(torch.cuda.memory, "_cuda_endAllocateToPool", leave_pool)
