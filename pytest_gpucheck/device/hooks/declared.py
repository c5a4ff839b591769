"""Accesses that the user declares for a kernel that we cannot see."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pytest_gpucheck.api import declare
from pytest_gpucheck.device import undefined
from pytest_gpucheck.device.events import READ, WRITE
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def touch(name: str, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> None:
        op = tap.operator_id(" ".join(name.split()), "reads", "writes")
        for tensor in writes:
            undefined.written_unseen(tensor)
        for argument, (kind, tensors) in enumerate([(READ, reads), (WRITE, writes)]):
            for tensor in tensors:
                if tensor.is_cuda:
                    tap.touch(kind, op, argument, tensor)

    declare.listener = never_compiled(lambda *declared: feed.attempt(touch, *declared))
    patches.callback(setattr, declare, "listener", None)
