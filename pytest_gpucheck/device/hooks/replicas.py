"""Tells the observers what the parameters of each DistributedDataParallel are after an optimizer's step.

Only on the simulator: on a GPU, reading them would make the host wait.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
import zlib
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_gpucheck.device.distributed import calls
from pytest_gpucheck.device.distributed.events import Replicated, Stepped
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.distributed,)


def _digest(parameter: torch.Tensor) -> int:
    from pytest_gpucheck.device.simulator.distributed import host

    with host.behind_the_scenes():
        if host.is_freed(parameter) or not parameter.numel():
            return 0
        values = host.alias(parameter).contiguous()
        return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def _is_outermost(step: FrameType) -> bool:
    """One optimizer may run another on a shard, and share the result afterwards."""
    frame = step.f_back
    while frame and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is None


def _kept_equal(model: Any) -> dict[str, torch.Tensor]:
    """As they are now: a parameter that is added or unfrozen after the wrapping is never averaged."""
    return {
        name: parameter
        for name, parameter in model.module.named_parameters()
        if type(parameter) is torch.nn.Parameter
        and parameter.is_cuda
        and name not in model.parameters_to_ignore
    }


def install(feed: Feed, patches: Patches) -> None:
    if not (feed.simulated and torch.distributed.is_available()):
        return
    models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    numbers = itertools.count()

    def made(model: Any) -> None:
        group = calls.group_of(model.process_group)
        if group and len(group.members) > 1 and calls.is_nccl(model.process_group):
            if not (number := next(numbers)):
                patches.callback(register_optimizer_step_post_hook(after_step).remove)
            models[model] = number
            feed.tell(Observer.distributed, Replicated(number, group, feed.tap.native.current_site()))

    def stepped(optimizer: Any, step: FrameType) -> None:
        if not _is_outermost(step) or torch.cuda.is_current_stream_capturing():
            return
        own = {id(parameter) for part in optimizer.param_groups for parameter in part["params"]}
        for model, number in list(models.items()):
            if model._comm_hooks:  # A hook may keep gradients local on purpose.
                continue
            with torch._C.DisableTorchFunction():
                parameters = _kept_equal(model)
            if owned := tuple(place for place, one in enumerate(parameters.values()) if id(one) in own):
                digests, site = tuple(map(_digest, parameters.values())), feed.tap.native.current_site()
                feed.tell(Observer.distributed, Stepped(number, tuple(parameters), digests, owned, site))

    @never_compiled
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and models:
            feed.attempt(stepped, optimizer, sys._getframe(1))

    def construct(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(model, *args, **kwargs)
        feed.attempt(made, model)

    patches.wrap(DistributedDataParallel, "__init__", construct)
