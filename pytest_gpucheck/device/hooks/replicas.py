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


def install(feed: Feed, patches: Patches) -> None:
    if not (feed.simulated and torch.distributed.is_available()):
        return
    models: weakref.WeakKeyDictionary[Any, tuple[int, list[torch.Tensor]]] = weakref.WeakKeyDictionary()
    numbers = itertools.count()

    def made(model: Any) -> None:
        group = calls.group_of(model.process_group)
        if not (group and len(group.members) > 1 and calls.is_nccl(model.process_group)):
            return
        kept_equal = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if type(parameter) is torch.nn.Parameter
            and parameter.requires_grad
            and parameter.is_cuda
            and name not in model.parameters_to_ignore
        }
        if not (number := next(numbers)):
            patches.callback(register_optimizer_step_post_hook(after_step).remove)
        models[model] = number, list(kept_equal.values())
        site = feed.tap.native.current_site()
        feed.tell(Observer.distributed, Replicated(number, group, tuple(kept_equal), site))

    def stepped(optimizer: Any, step: FrameType) -> None:
        if not _is_outermost(step) or torch.cuda.is_current_stream_capturing():
            return
        own = {id(parameter) for part in optimizer.param_groups for parameter in part["params"]}
        for model, (number, parameters) in list(models.items()):
            owned = tuple(position for position, one in enumerate(parameters) if id(one) in own)
            if owned and not model._comm_hooks:  # A hook may keep gradients local on purpose.
                digests, site = tuple(map(_digest, parameters)), feed.tap.native.current_site()
                feed.tell(Observer.distributed, Stepped(number, digests, owned, site))

    @never_compiled
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and models:
            feed.attempt(stepped, optimizer, sys._getframe(1))

    def construct(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(model, *args, **kwargs)
        feed.attempt(made, model)

    patches.wrap(DistributedDataParallel, "__init__", construct)
