"""torch.cuda's own classes: their queries are not traced, and neither is the line that makes a stream."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.events import SYNC_EVENT, SYNC_STREAM
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def query_event(original: Any, event: torch.cuda.Event) -> bool:
        if done := bool(original(event)):
            feed.attempt(lambda: tap.log(SYNC_EVENT, subject=event.cuda_event))
        return done

    def query_stream(original: Any, stream: torch.cuda.Stream) -> bool:
        if done := bool(original(stream)):
            feed.attempt(lambda: tap.log(SYNC_STREAM, tap.stream_id(stream)))
        return done

    def new_stream(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        stream = original(*args, **kwargs)
        if "stream_id" not in kwargs:  # With it, the call only wraps a stream, as current_stream() does.
            tap.native.name_stream(tap.stream_id(stream))
        return stream

    patches.wrap(torch.cuda.Event, "query", query_event)
    patches.wrap(torch.cuda.Stream, "query", query_stream)
    patches.wrap(torch.cuda.Stream, "__new__", new_stream)
