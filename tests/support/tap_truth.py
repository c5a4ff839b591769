"""Holds the tap's rows against what the simulator's kernels really read and write.

A step is one call, or its backward pass. The tap must have logged:

- each byte that a kernel changes or makes, if its block outlives the step;
- each byte of an older block that a kernel's outcome depends on. We find those by running the kernel again
  with other values in the bytes that it is given and the tap has not named.

And each byte of an older block that the tap logs as written must have been given to a kernel.
"""

import contextlib
import ctypes
import os
import random
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.jit._trace import trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from pytest_gpucheck.device import events, simulator
from pytest_gpucheck.device.tap.self_test import the_tap
from pytest_gpucheck.instrument.build import build

Numbers = ctypes.POINTER(ctypes.c_int64)
Tell = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool, Numbers, ctypes.c_size_t)
ONLY_ON_CPU = {"sparse.mm.reduce"}
NO_BYTES = np.zeros(0, np.int64)


def offsets(item_size, sizes, strides):
    found = np.arange(item_size)
    for size, stride in zip(sizes, strides, strict=True):
        found = (np.arange(size)[:, None] * stride + found).ravel() if stride else found
    return found


def logged_offsets(layout):
    if not (part := layout.part):
        return offsets(layout.item_size, layout.sizes, layout.strides)
    runs = np.concatenate([np.arange(*run) for run in np.frombuffer(part.runs, np.int64).reshape(-1, 2)])
    return (
        offsets(1, [count for count, _ in part.steps], [step for _, step in part.steps])[:, None] + runs
    ).ravel()


def tensors_in(numbers):
    """Each one's storage, and the offsets of its bytes in that."""
    while numbers:
        base, address, item, rank, *numbers = numbers
        shape, numbers = numbers[: 2 * rank], numbers[2 * rank :]
        yield base, address - base + offsets(item, shape[::2], [stride * item for stride in shape[1::2]])


def memory(base, size):
    return np.frombuffer((ctypes.c_char * size).from_address(base), np.uint8)


class Bytes(defaultdict):
    """For each block, a set of its bytes."""

    def __init__(self):
        super().__init__(lambda: np.zeros(0, bool))

    def mask(self, block, chosen):
        if (more := chosen.max(initial=-1) + 1 - len(self[block])) > 0:
            self[block] = np.r_[self[block], np.zeros(more, bool)]
        return self[block]

    def add(self, block, chosen):
        self.mask(block, chosen)[chosen] = True

    def missing(self, block, chosen):
        return chosen[~self.mask(block, chosen)[chosen]]


class Comparison:
    def __init__(self):
        from pytest_gpucheck.device.simulator.library import native

        origin = native.__spec__.origin
        ctypes.CDLL(origin, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
        header = Path(simulator.__file__).with_name("native") / "kernels.h"
        generated = {"simulator_kernels.h": f'#include "{header}"  // For {origin}\n'}
        self._native = ctypes.CDLL(str(build("truth", [Path(__file__).with_name("truth")], generated)))
        self._native.truth_try.restype = ctypes.c_int64
        self._native.truth_has_sparse.restype = ctypes.c_bool
        self._tell = Tell(self._kernel)
        self.tap, self._blocks = the_tap(), {}
        self.differences, self.counts = set(), Counter()
        self._reset()
        self.tap.acquire()
        self.tap.use_simulator()
        self.tap.start_log(self._rows)

    def _reset(self):
        self._logged_reads, self._logged_writes, self._given = Bytes(), Bytes(), Bytes()
        self._new, self._writers, self._reads, self._writes, self._uses = set(), {}, [], [], []

    @contextlib.contextmanager
    def step(self, label):
        """A step that raises is not compared."""
        self.tap.drain()
        self._reset()
        self._native.truth_watch(self._tell)
        try:
            yield
        finally:
            self._native.truth_watch(None)
        self.tap.drain()
        self.counts["steps"] += 1
        alive = {self._blocks.get(block.address) for block in self.tap.live_blocks()}
        for kernel, block, chosen in self._reads:
            if self._logged_reads.missing(block, chosen).size:
                self.differences.add((label, f"a read by {kernel} is not logged"))
        for kernel, block, chosen in self._uses:
            if self._logged_writes.missing(block, self._logged_reads.missing(block, chosen)).size:
                self.differences.add((label, f"a use by {kernel} is not logged"))
        for kernel, block, chosen in self._writes:
            if (block in alive or block not in self._new) and self._logged_writes.missing(block, chosen).size:
                self.differences.add((label, f"a write by {kernel} is not logged"))
        for block, op in self._writers.items():
            if (
                block not in self._new
                and self._given.missing(block, self._logged_writes[block].nonzero()[0]).size
            ):
                self.differences.add(
                    (label, f"a write by {self.tap.operator(op).name} is logged, and not made")
                )

    def _rows(self, batch):
        for row in map(events.Event._make, events.ROW.iter_unpack(batch)):
            if row.kind == events.ALLOCATE:
                self._blocks[row.start] = row.subject
                self._new.add(row.subject)
            elif row.kind <= events.WRITE_SOME and row.kind not in (events.READ_SOME, events.WRITE_SOME):
                chosen = row.start + logged_offsets(self.tap.layout(row.layout))
                if row.kind != events.WRITE:
                    self._logged_reads.add(row.subject, chosen)
                if row.kind >= events.WRITE:
                    self._logged_writes.add(row.subject, chosen)
                    self._writers[row.subject] = row.op

    def _kernel(self, name, is_done, numbers, count):
        try:
            self.tap.drain()
            (self._after if is_done else self._before)(name.decode(), list(tensors_in(numbers[:count])))
        except Exception as error:  # ctypes would only print it.
            self.differences.add(("the comparison", repr(error)))

    def _before(self, kernel, arguments):
        self.counts["kernels"] += 1
        given = Bytes()
        for base, chosen in arguments:
            given.add(base, chosen)
        self._saved = {base: memory(base, len(mask)).copy() for base, mask in given.items()}
        self._ids = {base: self._blocks.get(base) for base in given}
        for base, mask in given.items():
            block, chosen = self._ids[base], mask.nonzero()[0]
            unnamed = NO_BYTES if block in self._new else self._logged_reads.missing(block, chosen)
            # The step may read back what it has written.
            unnamed = np.union1d(
                self._given.missing(block, unnamed), self._logged_writes.missing(block, unnamed)
            )
            self._given.add(block, chosen)
            if self._native.truth_has_sparse():  # Other indices would crash it, so it counts as using all.
                self._uses.append((kernel, block, unnamed))
            elif unnamed.size and self._depends_on(base, unnamed):
                self._reads.append((kernel, block, unnamed))

    def _after(self, kernel, results):
        for base, before in self._saved.items():
            if self._blocks.get(base) == self._ids[base]:
                changed = (memory(base, len(before)) != before).nonzero()[0]
                self._writes.append((kernel, self._ids[base], changed))
        if kernel not in ("aten::resize_", "aten::set_"):  # Their new bytes are undefined.
            for base, chosen in results:
                if base not in self._saved:
                    self._given.add(self._blocks.get(base), chosen)
                    self._writes.append((kernel, self._blocks.get(base), chosen))

    def _depends_on(self, base, unnamed):
        self.counts["trials"] += 1
        plain, same = self._outcome(base, unnamed, None)
        if plain is None:
            return False
        for filling in (0x3F, 0xC1, 0):
            other, kept = self._outcome(base, unnamed, filling)
            if other is None or other.shape != plain.shape:
                return True
            is_untouched = np.zeros(len(plain), bool)
            is_untouched[: len(same)] = same & kept
            if (differs := (other != plain) & ~is_untouched).any():
                # A kernel may leave garbage in a result, such as a workspace.
                again = [self._outcome(base, unnamed, choice)[0] for choice in (None, filling, None)]
                if (differs & (again[0] == plain) & (again[1] == other) & (again[2] == plain)).any():
                    return True
        return False

    def _outcome(self, base, unnamed, filling):
        """The bytes of that block, the others and the results; and which of the first were left alone."""
        block = memory(base, len(self._saved[base]))
        if filling is not None:
            block[unnamed] = filling
        before, first = block.copy(), Numbers()
        count = self._native.truth_try(ctypes.byref(first))
        parts = [
            block.copy(),
            *(memory(at, len(old)).copy() for at, old in self._saved.items() if at != base),
        ]
        for at, chosen in tensors_in(first[:count] if count > 0 else []):
            if at not in self._saved:
                parts.append(memory(at + int(chosen[0]), int(np.ptp(chosen)) + 1)[chosen - chosen[0]])
        for at, old in self._saved.items():
            memory(at, len(old))[:] = old
        # A byte that is overwritten with its own value cannot be told from one that is left alone.
        return np.concatenate(parts) if count >= 0 else None, parts[0] == before


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def inside(context):
    def route(function, inputs, spare):
        with context():
            return function(*inputs)

    return route


def dual(function, inputs, spare):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, inputs, spare))
        return [tuple(forward_ad.unpack_dual(result)) for result in tensors_of(results)]


def first_result(function):
    return lambda *inputs: tensors_of(function(*inputs))[0]


# Each calls a function of the floating-point tensors, and may use a second set of them.
ROUTES = {
    "plain": inside(contextlib.nullcontext),
    "inference mode": inside(torch.inference_mode),
    "autocast": inside(lambda: torch.autocast("cuda")),
    "dispatch mode": inside(Passing),
    "forward AD": dual,
    "vmap": lambda function, inputs, spare: torch.vmap(first_result(function), randomness="different")(
        *(tensor[None] for tensor in inputs)
    ),
    "grad": lambda function, inputs, spare: torch.func.grad(
        lambda inputs: first_result(function)(*inputs).sum()
    )(inputs),
    "jvp": lambda function, inputs, spare: torch.func.jvp(
        first_result(function), tuple(inputs), tuple(spare)
    ),
    "functionalize": lambda function, inputs, spare: torch.func.functionalize(function)(*inputs),
}
WITH_BACKWARD = ("plain", "autocast", "dispatch mode", "vmap", "in place")


class Sample:
    """The arguments of one call, with fresh copies of the floating-point tensors for each step."""

    def __init__(self, sample):
        self._tree = sample.input, sample.args, sample.kwargs
        self._floats = [t for t in tensors_of(self._tree) if t.is_floating_point() or t.is_complex()]

    def inputs(self, requires_grad=False):
        return [tensor.detach().clone().requires_grad_(requires_grad) for tensor in self._floats]

    def bound(self, operator, **more):
        def function(*inputs):
            given = dict(zip(map(id, self._floats), inputs, strict=True))
            first, args, kwargs = tree_map(
                lambda leaf: given.get(id(leaf), leaf),
                self._tree,
                is_leaf=lambda leaf: isinstance(leaf, torch.Size),
            )
            return operator(first, *args, **kwargs, **more)

        return function


def smallest_sample(entry, rng):
    dtypes = entry.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    samples = [sample for _, sample in zip(range(8), entry.sample_inputs("cuda", dtype), strict=False)]
    sizes = [sum(tensor.numel() for tensor in tensors_of((s.input, s.args, s.kwargs))) for s in samples]
    fitting = [sample for sample, size in zip(samples, sizes, strict=True) if 4 <= size <= 2000]
    return Sample(rng.choice(fitting) if fitting else samples[np.argmin(sizes)])


def compare_entry(comparison, entry, sample):
    def attempt(route, call, function, differentiable):
        with contextlib.suppress(Exception):  # Not every operator supports every route.
            leaves, spare = sample.inputs(differentiable), sample.inputs()
            inputs = [leaf.clone() for leaf in leaves] if route == "in place" else leaves
            with comparison.step((entry.full_name, route)):
                results = call(function, inputs, spare)
            comparison.counts[route] += 1
            if roots := [result for result in tensors_of(results) if result.requires_grad and differentiable]:
                seeds = [torch.ones_like(root) for root in roots]
                with comparison.step((entry.full_name, f"{route}, backward")):
                    results = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
                comparison.counts["backward"] += 1

    function, plain = sample.bound(entry.op), ROUTES["plain"]
    for route, call in ROUTES.items():
        attempt(route, call, function, entry.supports_autograd and route in WITH_BACKWARD)
    if entry.inplace_variant:
        attempt("in place", plain, sample.bound(entry.inplace_variant), entry.supports_inplace_autograd)
    with contextlib.suppress(Exception):
        if entry.supports_out:
            out = tree_map(torch.zeros_like, function(*sample.inputs()))
            attempt("out", plain, sample.bound(entry.op, out=out), False)
    with contextlib.suppress(Exception):
        traced = trace(first_result(function), tuple(sample.inputs()), check_trace=False)
        with torch.jit.optimized_execution(False):
            attempt("TorchScript", plain, traced, False)


def compare(choose, seed=0):
    """`choose` picks from the list of OpInfo entries."""
    simulator.install(1, 2 << 30)
    warnings.simplefilter("ignore")
    comparison = Comparison()
    from torch.testing._internal.common_methods_invocations import op_db

    torch.autograd.set_multithreading_enabled(False)
    for entry in choose([entry for entry in op_db if entry.full_name not in ONLY_ON_CPU]):
        try:
            sample = smallest_sample(entry, random.Random(f"{seed} {entry.full_name}"))
        except Exception:
            comparison.counts["entries with no sample"] += 1
            continue
        comparison.counts["entries"] += 1
        compare_entry(comparison, entry, sample)
    return comparison
