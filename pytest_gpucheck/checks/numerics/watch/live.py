"""Reads the watched tensors of a running test, iteration by iteration, for its watchpoints and its dump."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray

from pytest_gpucheck.api.check import Check
from pytest_gpucheck.checks.numerics.watch import modules
from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
from pytest_gpucheck.checks.numerics.watch.dump_writer import DumpWriter
from pytest_gpucheck.checks.numerics.watch.report import Watch
from pytest_gpucheck.checks.numerics.watch.targets import Target, no_match
from pytest_gpucheck.checks.numerics.watch.watchpoint import Reading, Registry
from pytest_gpucheck.instrument.patches import Patches


@dataclass(eq=False)
class Root:
    """A module that names are relative to."""

    number: int
    module: torch.nn.Module
    names: dict[int, str] = field(default_factory=dict)  # By the id of each module in it.

    def refresh(self) -> None:
        self.names = {id(module): modules.plain_name(name) for name, module in self.module.named_modules()}
        if inner := getattr(self.module, "_modules", {}).get("_orig_mod"):  # Or each call would count twice.
            del self.names[id(inner)]

    def state(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        named = self.module.named_buffers if kind == "buffer" else self.module.named_parameters
        # Tied weights answer to each of their names.
        return ((modules.plain_name(name), tensor) for name, tensor in named(remove_duplicate=False))

    def known(self) -> set[tuple[str, str]]:
        of_state = {(kind, name) for kind in ("param", "grad", "buffer") for name, _ in self.state(kind)}
        return of_state | {(kind, name) for kind in ("input", "output") for name in self.names.values()}


@dataclass(eq=False)
class Consumer:
    """A watchpoint or the dump."""

    targets: Sequence[Target]
    take: Callable[[Reading, int, int, NDArray[Any], torch.Tensor], None]
    root: Root | None = None  # None for every outermost module.
    matched: set[Target] = field(default_factory=set)

    def wants(self, kind: str, name: str) -> bool:
        found = [target for target in self.targets if target.matches(kind, name)]
        self.matched.update(found)
        return bool(found)


class Watcher:
    def __init__(self, check: Check, test: str, dump: DumpWriter | None) -> None:
        self.iteration = 0
        self.watches: list[Watch] = []  # Removed ones too: their hits stand.
        self.problems: set[str] = set()
        self.unscreened: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.overflowed: Callable[[torch.Tensor], bool] = lambda tensor: False
        self._check, self._test = check, test
        self._registry = Registry()
        self._consumers: dict[Watch | DumpWriter, Consumer] = {}
        self._removed: dict[Watch | DumpWriter, Consumer] = {}
        self._outermost: list[Root] = []
        self._known: set[tuple[str, str]] = set()
        self._numbers = itertools.count()
        self._calls: Counter[tuple[int, str, str]] = Counter()
        self._stale_gradients: dict[int, bool] = {}  # By the id of each watched parameter.
        self._lock = threading.RLock()
        self._undo = Patches()
        modules.Hooks(self, self.guard).install(self._undo)
        if dump:
            self._consumers[dump] = Consumer(dump.targets, self._writing_to(dump))

    def add(self, watch: Watch, id: int | None, module: object) -> None:
        if module is not None and not isinstance(module, torch.nn.Module):
            raise BadWatchpoint(f"module= takes a torch.nn.Module, not a {type(module).__name__}.")
        consumer = Consumer(watch.watchpoint.targets, self._judging_by(watch))
        if module is not None:
            consumer.root = Root(next(self._numbers), module)
            consumer.root.refresh()
            known = consumer.root.known()
            for target in consumer.targets:
                if not any(target.matches(*entry) for entry in known):
                    raise BadWatchpoint(no_match(target, known))
                consumer.matched.add(target)
        self._registry.add(watch.watchpoint, id)
        watch.first_iteration = self.iteration
        self.watches.append(watch)
        self._consumers[watch] = consumer
        self.guard(self._read_state, [(root, consumer) for root in self._roots_of(consumer)])

    def remove(self, id: int) -> None:
        watchpoint = self._registry.remove(id)
        watch = next(watch for watch in self.watches if watch.watchpoint is watchpoint)
        self._removed[watch] = self._consumers.pop(watch)

    def step(self) -> None:
        self.guard(self._read_gradients, None)
        self.guard(self.on_step)

    def close(self) -> None:
        """Reads the last gradients, and lets go of every module."""
        self.guard(self._read_gradients, None)
        self._undo.close()
        for watch, consumer in [*self._consumers.items(), *self._removed.items()]:
            if isinstance(watch, Watch):
                watch.unmatched = [
                    no_match(t, self._known) for t in consumer.targets if t not in consumer.matched
                ]
                watch.forget_values()
        self._consumers, self._removed, self._outermost = {}, {}, []

    def guard(self, function: Callable[..., None], *arguments: Any) -> None:
        with self._lock, self.unscreened():
            self._check.run.guarded(self._check, function, *arguments)

    def on_outermost(self, module: torch.nn.Module) -> None:
        for root in self._outermost:
            if id(module) in root.names:  # A part that is called by itself keeps its name.
                if root.module is module:
                    root.refresh()
                return
        root = Root(next(self._numbers), module)
        root.refresh()
        self._known |= root.known()
        # A loss or activation that is made anew for each call must not pile up here.
        self._outermost = [
            other
            for other in self._outermost
            if id(other.module) not in root.names and _has_state(other.module)
        ]
        self._outermost.append(root)
        self._read_state([(root, consumer) for consumer in self._consumers.values() if not consumer.root])

    def on_activation(self, kind: str, module: torch.nn.Module, value: object) -> None:
        readers: dict[Root, list[Consumer]] = {}
        for root, consumer in self._pairs():
            if (name := root.names.get(id(module))) is not None and consumer.wants(kind, name):
                readers.setdefault(root, []).append(consumer)
        for root, consumers in readers.items():
            name = root.names[id(module)]
            call = self._calls[root.number, kind, name]
            self._calls[root.number, kind, name] += 1
            for slot, tensor in enumerate(modules.tensors_in(value)):
                self._read(self._reading(kind, name, slot), root, call, tensor, consumers)

    def on_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        self._read_gradients(optimizer)

    def on_step(self) -> None:
        self.iteration += 1
        self._calls.clear()
        self._read_state(self._pairs())

    def _roots_of(self, consumer: Consumer) -> list[Root]:
        return [consumer.root] if consumer.root else self._outermost

    def _pairs(self) -> list[tuple[Root, Consumer]]:
        return [
            (root, consumer) for consumer in self._consumers.values() for root in self._roots_of(consumer)
        ]

    def _wanted(
        self, kind: str, pairs: list[tuple[Root, Consumer]]
    ) -> Iterator[tuple[Root, str, torch.Tensor, list[Consumer]]]:
        for root in dict.fromkeys(root for root, _ in pairs):
            for name, tensor in root.state(kind):
                consumers = [c for of, c in pairs if of is root and c.wants(kind, name)]
                if consumers and not torch.nn.parameter.is_lazy(tensor):
                    yield root, name, tensor, consumers

    def _read_state(self, pairs: list[tuple[Root, Consumer]]) -> None:
        for kind in ("param", "buffer"):
            for root, name, tensor, consumers in self._wanted(kind, pairs):
                self._read(self._reading(kind, name), root, 0, tensor, consumers)
        for _, _, parameter, _ in self._wanted("grad", pairs):
            if id(parameter) not in self._stale_gradients and parameter.requires_grad and parameter.is_leaf:
                self._stale_gradients[id(parameter)] = False
                self._undo.callback(
                    parameter.register_post_accumulate_grad_hook(self._on_new_gradient).remove
                )

    def _on_new_gradient(self, parameter: torch.Tensor) -> None:
        if not torch.compiler.is_compiling():
            self._stale_gradients[id(parameter)] = False

    def _read_gradients(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Those that the optimizer is about to use or, with none, those that no step has used."""
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]} if optimizer else None
        # GradScaler leaves the unscaling, and the skipping of a step, to a fused optimizer.
        scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        skipped = isinstance(found_inf, torch.Tensor) and modules.to_numpy(found_inf).any()
        divisor = modules.to_numpy(scale).item() if isinstance(scale, torch.Tensor) else 1
        due = [
            found
            for found in self._wanted("grad", self._pairs())
            if (not self._stale_gradients.get(id(found[2])) if stepped is None else id(found[2]) in stepped)
        ]
        for root, name, parameter, consumers in due:
            self._stale_gradients[id(parameter)] = True
            if parameter.grad is not None and not skipped:
                self._read(self._reading("grad", name), root, 0, parameter.grad, consumers, divisor)

    def _reading(self, kind: str, name: str, slot: int = 0) -> Reading:
        return Reading(kind, name, slot, self.iteration, _rank(), self._test)

    def _read(
        self,
        reading: Reading,
        root: Root,
        call: int,
        tensor: torch.Tensor,
        consumers: list[Consumer],
        divisor: float = 1,
    ) -> None:
        try:
            array = modules.to_numpy(tensor)
        except modules.Unreadable as reason:
            self.problems.add(f"a watched {reading.kind} cannot be read: {reason}")
            return
        for consumer in consumers:
            consumer.take(reading, root.number, call, array if divisor == 1 else array / divisor, tensor)

    def _judging_by(self, watch: Watch) -> Callable[[Reading, int, int, NDArray[Any], torch.Tensor], None]:
        def take(reading: Reading, root: int, call: int, array: NDArray[Any], tensor: torch.Tensor) -> None:
            if watch.watchpoint.condition.name == "is_overflow" and not self.overflowed(tensor):
                watch.watchpoint.readings += 1
            else:
                watch.judge(reading, (root, call), array, self._check.run.sources.user_stack)

        return take

    def _writing_to(
        self, dump: DumpWriter
    ) -> Callable[[Reading, int, int, NDArray[Any], torch.Tensor], None]:
        def take(reading: Reading, root: int, call: int, array: NDArray[Any], tensor: torch.Tensor) -> None:
            try:
                dump.write(reading, root, call, array, str(tensor.dtype).removeprefix("torch."))
            except OSError as error:
                self.problems.add(f"the dump is incomplete: {error.strerror or error}")

        return take


def _has_state(module: torch.nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0
