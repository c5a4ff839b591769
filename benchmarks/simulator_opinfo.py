"""How many of PyTorch's OpInfo entries give the CPU's result on the simulated GPU, forward and backward.

python benchmarks/simulator_opinfo.py [--samples N] [--dtype NAME] [ENTRY ...]
Needs expecttest and hypothesis. An entry matches if all its samples do.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import sys
import warnings
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from pytest_gpucheck.device import gaps, simulator

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
HOST_ARGUMENTS = {"tensor_split"}  # A GPU too wants every tensor but the first on the CPU.


class DrawingAsTheDevice(TorchDispatchMode):
    """Seeds the CPU's generator for each operator as the simulator does, so random entries compare too."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        from pytest_gpucheck.device.simulator.library import native

        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            device = torch.cuda.default_generators[0]
            torch.default_generator.manual_seed(native.host_seed(device.initial_seed(), device.get_offset()))
            device.set_offset(device.get_offset() + 4)
        return func(*args, **(kwargs or {}))


def move(value: Any, device: str) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:  # Keeps strides and offset.
        storage = value.untyped_storage().clone().to(device=device)
        moved = torch.empty(0, dtype=value.dtype, device=device)
        moved.set_(storage, value.storage_offset(), value.shape, value.stride())
        return moved.requires_grad_(value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def run(entry: Any, sample: Any, device: str) -> Any:
    def moved(tree: Any) -> Any:
        return tree_map(
            lambda leaf: move(leaf, device), tree, is_leaf=lambda leaf: isinstance(leaf, torch.Size)
        )

    first, kwargs = moved(sample.input), moved(sample.kwargs)
    args = sample.args if entry.name in HOST_ARGUMENTS else moved(sample.args)
    torch.manual_seed(0)
    results = tree_leaves(entry(first, *args, **kwargs))
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if isinstance(first, torch.Tensor) and entry.name not in ("to", "cpu"):
        assert all(tensor.device.type == device for tensor in tensors), "result on the wrong device"
    if entry.name in UNINITIALISED:
        return [tensor.shape for tensor in tensors]
    if roots := [tensor for tensor in tensors if tensor.requires_grad]:
        inputs = [
            leaf for leaf in tree_leaves((first, args, kwargs)) if getattr(leaf, "requires_grad", False)
        ]
        results += torch.autograd.grad(roots, inputs, list(map(torch.ones_like, roots)), allow_unused=True)
    return results


def compare(entry: Any, samples: int, wanted: torch.dtype) -> int:
    """Returns the number of samples that the CPU could run; raises if the simulator differs on one."""
    if not (dtypes := entry.supported_dtypes("cpu")):
        return 0
    dtype = wanted if wanted in dtypes else min(dtypes, key=str)
    backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    backward = backward and (dtype.is_floating_point or dtype.is_complex)
    tolerance = {1: 0, 2: 3e-2}.get(dtype.itemsize, 1e-4)
    assert_close = functools.partial(
        torch.testing.assert_close, check_device=False, equal_nan=True, atol=tolerance, rtol=tolerance
    )
    compared = 0
    for sample in itertools.islice(entry.sample_inputs("cpu", dtype, requires_grad=backward), samples):
        try:
            expected = run(entry, sample, "cpu")
        except Exception:
            continue
        actual = run(entry, sample, "cuda")
        try:
            assert_close(actual, expected)
        except AssertionError:
            with DrawingAsTheDevice():
                expected = run(entry, sample, "cpu")
            assert_close(actual, expected)
        compared += 1
    return compared


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10, help="per entry")
    parser.add_argument("--dtype", default="float32", help="used where the CPU supports it")
    parser.add_argument("entries", nargs="*")
    options = parser.parse_args()
    simulator.install(1, 2 << 30)
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    counts, named, wrong = {}, [], []
    for entry in op_db:
        if options.entries and entry.name not in options.entries:
            continue
        try:
            counts[entry.full_name] = compare(entry, options.samples, getattr(torch, options.dtype))
        except Exception as error:
            (named if gaps.behind(error) else wrong).append(entry.full_name)
            print(f"{entry.full_name}: {' '.join(str(error).split())[:200]}", flush=True)
    matched = sum(map(bool, counts.values()))
    total = matched + len(named) + len(wrong)
    print(f"torch {torch.__version__}: {matched} of {total} entries match, in {sum(counts.values())} samples")
    print(f"{len(named)} are reported as not simulated, {len(wrong)} differ")
    print("No CPU result:", ", ".join(name for name, count in counts.items() if not count))
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
