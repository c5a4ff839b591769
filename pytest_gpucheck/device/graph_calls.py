"""The one wrapper around the methods of torch's graphs, for all who follow them.

What torch itself launches in these calls, to keep a graph's random numbers fresh, is hidden from the tap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

# Called after the method, with the graph and with whether it worked. It must not raise.
Follower = Callable[[Any, bool], None]

_EVENTS = {
    "capture_begin": "began",
    "capture_end": "ended",
    "capture_end_pre": "ended",  # In newer versions the first half of the above, so one end can come twice.
    "replay": "replayed",
    "reset": "reset",
}
_followers: list[dict[str, Follower]] = []
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def following(**followers: Follower) -> Iterator[None]:
    """The names are `began`, `ended`, `replayed` and `reset`."""
    if not _followers:
        patches = _installed.enter_context(Patches())
        for cls in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
            for method in _EVENTS.keys() & vars(cls).keys():
                patches.wrap(cls, method, _followed(_EVENTS[method]))
    _followers.append(followers)
    try:
        yield
    finally:
        _followers.remove(followers)
        if not _followers:
            _installed.close()


def _followed(event: str) -> Callable[..., Any]:
    def around(original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        worked = False
        try:
            with unobserved():
                result = original(graph, *args, **kwargs)
            worked = True
            return result
        finally:
            _tell(event, graph, worked)

    return around


def _tell(event: str, graph: Any, worked: bool) -> None:
    for followers in _followers:
        if event in followers:
            followers[event](graph, worked)


never_compiled(_tell, callees=True)
