"""Runs each of the autotuner's trials once, and sees whether the trials change the call's result.

The engine's timings mean nothing, so the first configuration that fits the GPU wins.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.kernel_events import Argument, Cause, Hazard
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulator.kernel_launch import recording
from pytest_gpucheck.device.simulator.kernel_memory import Snapshots
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.ptx.outcome import Outcome
from pytest_gpucheck.device.simulator.triton.launcher import tensor_in
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.dynamo import never_compiled

MOST_TRIALS = 4  # Each costs a compilation, and a kernel may list hundreds.
_TRIED, _LEFT_OUT = [1.0] * 3, [2.0] * 3  # As the times of a configuration.


@dataclass
class Tuning:
    """One call of an autotuned kernel."""

    chosen: Sequence[Any] = ()  # The configurations to try.
    has_winner: bool = False
    arguments: dict[int, Argument] = field(default_factory=dict)
    before: Snapshots = field(default_factory=Snapshots)


class Running(threading.local):
    tuning: Tuning | None = None


_running = Running()


def _spread(configs: Sequence[Any], count: int) -> list[Any]:
    """The first, the last and some between, since lists tend to go from small tiles to large."""
    return (
        [configs[round(at * (len(configs) - 1) / max(count - 1, 1))] for at in range(count)]
        if configs
        else []
    )


def _arguments(named: Iterable[tuple[str, Any]]) -> Iterator[Argument]:
    for name, value in named:
        if isinstance(value, tuple):
            yield from _arguments((f"{name}.{at}", member) for at, member in enumerate(value))
        elif (tensor := tensor_in(value)) is not None:
            yield Argument.of(name, tensor, tensor.data_ptr())


def _run_once(call: Callable[[], object], **options: object) -> list[float]:
    __tracebackhide__ = True
    if native.is_capturing():
        torch.cuda.synchronize()  # Raises, as Triton's timing would.
    call()
    return _TRIED


def _changed_argument(tuning: Tuning, call_again: Callable[[], object]) -> Argument | None:
    """One that a later call, from the same memory, would fill with other values. Memory stays as it is."""
    after, others = Snapshots(), Snapshots()
    for start in tuning.before:
        after.keep_at(start)
    tuning.before.restore()
    try:
        with unobserved(), recording(rehearsal=others) as outcomes:
            call_again()
        for storage in (
            storage for outcome in outcomes for storage in outcome.storages if storage.start in after
        ):
            bounds = storage.written + storage.updated
            if not storage.is_exact:
                feed.not_checked("an autotuned kernel's writes are too scattered to compare", Observer.hazard)
                continue
            for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                if (
                    ctypes.string_at(start, end - start)
                    != after[storage.start][start - storage.start : end - storage.start]
                ):
                    return tuning.arguments[storage.position_of(tuning.arguments, start) or 0]
        return None
    finally:
        others.restore()
        after.restore()


def _reads_what_trials_wrote(outcomes: list[Outcome]) -> bool:
    written = {one.start for trial in outcomes[:-1] for one in trial.storages if one.written or one.updated}
    return any(
        one.start in written for last in outcomes[-1:] for one in last.storages if one.read or one.updated
    )


def install() -> None:
    prune, bench, run = Autotuner.prune_configs, Autotuner._bench, Autotuner.run

    def prune_and_choose(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        configs = prune(tuner, *args, **kwargs)
        if tuning := _running.tuning:
            tuning.chosen = _spread(list(configs), MOST_TRIALS if feed.wants(Observer.hazard) else 1)
        return configs

    def try_once(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        __tracebackhide__ = True
        tuning = _running.tuning or Tuning()
        if tuning.has_winner and not any(config is one for one in tuning.chosen):
            return _LEFT_OUT
        if not tuning.arguments and feed.wants(Observer.hazard):
            with unobserved():
                named = [*zip(tuner.arg_names, args, strict=False), *kwargs.items()]
                tuning.arguments = dict(enumerate(_arguments(named)))
            for argument in tuning.arguments.values():
                tuning.before.keep_at(argument.address)
        tuner.do_bench = _run_once
        times: list[float] = bench(tuner, *args, config=config, **kwargs)
        tuning.has_winner |= times is _TRIED
        return times

    def run_and_compare(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outer, _running.tuning = _running.tuning, (tuning := Tuning())
        try:
            with recording() as outcomes:
                result = run(tuner, *args, **kwargs)
        finally:
            _running.tuning = outer
        if tuning.before and _reads_what_trials_wrote(outcomes):
            argument = feed.attempt(_changed_argument, tuning, lambda: run(tuner, *args, **kwargs))
            if argument:
                name, device = tuner.base_fn.__name__, native.current_device()
                feed.tell(
                    Observer.hazard, Hazard(Cause.TRIALS_CHANGE_RESULT, name, True, device, argument=argument)
                )
        return result

    Autotuner.prune_configs, Autotuner._bench = prune_and_choose, try_once
    Autotuner.run = never_compiled(run_and_compare, callees=True)
    # These times may not reach a cache that a real GPU would read.
    Autotuner.check_disk_cache = lambda self, key, configs, choose: choose() or False
