"""`uninitialized-read` on PyTorch's own tables of operators, modules and optimizers, on the simulator.

python benchmarks/memory_uninitialized.py [--samples N] [clean] [garbage] [mutations]
clean: each entry runs forward and backward, and all results are read. Any finding is a false alarm.
garbage: the operators run again with half of their inputs undefined. Trials must neither crash nor give up.
mutations: each line of torch's Python that makes zeros gets `empty` instead, one at a time. That must be
reported, unless the results are the same with NaN, -1 and 100 in the place of the zeros.
Needs expecttest and hypothesis.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pytest_gpucheck
from pytest_gpucheck.device import undefined

Program = Callable[[], Any]
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_gradients(results: Any, inputs: Any) -> list[Any]:
    roots = [one for one in tensors_in(results) if one.requires_grad and one.layout == torch.strided]
    leaves = [one for one in tensors_in(inputs) if one.requires_grad]
    ones = list(map(torch.ones_like, roots))
    return [results, torch.autograd.grad(roots, leaves, ones, allow_unused=True) if roots and leaves else ()]


def half_undefined(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, so that the real kernel works. They are put in by address, unseen."""
    from pytest_gpucheck.device.simulator.distributed.host import alias

    if not tensor.is_cuda or tensor.layout != torch.strided or not tensor.numel():
        return tensor
    made = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
    alias(made).copy_(tensor.detach().cpu())
    made.view(-1)[: tensor.numel() // 2] = tensor.detach().flatten()[: tensor.numel() // 2]
    return made.requires_grad_(tensor.requires_grad)


def operators(samples: int, change: Callable[[Any], Any] = lambda one: one) -> Iterator[tuple[str, Program]]:
    from torch.testing._internal.common_methods_invocations import op_db

    def run(entry: Any, dtype: torch.dtype, number: int) -> Any:
        backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cuda")
        made = entry.sample_inputs("cuda", dtype, requires_grad=backward and dtype.is_floating_point)
        filled = (one for one in made if all(x.numel() and x.dim() for x in tensors_in(one.input)))
        sample = next(itertools.islice(filled, number, None), None) or next(
            iter(entry.sample_inputs("cuda", dtype))
        )
        first, args, kwargs = tree_map_only(torch.Tensor, change, (sample.input, sample.args, sample.kwargs))
        return with_gradients(entry(first, *args, **kwargs), (first, args, kwargs))

    for entry, number in itertools.product(op_db, range(samples)):
        if entry.name not in UNINITIALISED and (dtypes := entry.supported_dtypes("cuda")):
            dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
            yield f"operator {entry.full_name}", functools.partial(run, entry, dtype, number)


def modules(samples: int) -> Iterator[tuple[str, Program]]:
    from torch.testing._internal.common_modules import module_db

    def run(entry: Any, number: int) -> Any:
        given = entry.module_inputs_func(entry, "cuda", torch.float32, requires_grad=True, training=True)
        made, called = given[number % len(given)].constructor_input, given[number % len(given)].forward_input
        module = entry.module_cls(*made.args, **made.kwargs).cuda()
        results = module(*called.args, **called.kwargs)
        return with_gradients(results, [called.args, list(module.parameters())]), module.state_dict()

    for entry, number in itertools.product(module_db, range(samples)):
        yield f"module {entry.name}", functools.partial(run, entry, number)


def optimizers() -> Iterator[tuple[str, Program]]:
    from torch.testing._internal.common_optimizers import optim_db

    def run(entry: Any, options: dict[str, Any]) -> Any:
        layer, batch = torch.nn.Linear(4, 3, bias=False, device="cuda"), torch.rand(2, 4, device="cuda")
        optimizer = entry.optim_cls(layer.parameters(), **options)

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss: torch.Tensor = layer(batch).square().sum()
            loss.backward()
            if entry.only_supports_sparse_grads:
                layer.weight.grad = layer.weight.grad.to_sparse()  # type: ignore[union-attr]
            return loss

        return [optimizer.step(closure) for _ in range(2)], layer.weight

    for entry in optim_db:
        ways = [{}] + [{way: way == "fused"} for way in entry.supported_impls if way in ("foreach", "fused")]
        for given, way in itertools.product(entry.optim_inputs_func(device="cuda"), ways):
            yield f"optimizer {entry.name}", functools.partial(run, entry, {**given.kwargs, **way})


def outcome(program: Program) -> tuple[str | None, list[undefined.UndefinedUse]]:
    """All of its results as text, or None if it raises."""
    torch.manual_seed(0)
    try:
        values = str([one.detach().to_dense().tolist() for one in tensors_in(program())])
    except Exception:
        values = None
    return values, undefined.take_uses()


@contextlib.contextmanager
def zeros_changed(change: Callable[[str, torch.Tensor], torch.Tensor]) -> Iterator[None]:
    def changed(original: Callable[..., Any]) -> Callable[..., Any]:
        def make(*args: Any, **kwargs: Any) -> Any:
            zeros, caller = original(*args, **kwargs), sys._getframe(1)
            module = caller.f_globals["__name__"]
            if module.startswith("torch.testing") or not zeros.is_cuda or zeros.layout != torch.strided:
                return zeros
            return change(f"{module}:{caller.f_lineno}", zeros)

        return make

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "zeros"), (torch, "zeros_like"), (torch.Tensor, "new_zeros")):
            stack.enter_context(mock.patch.object(owner, name, changed(getattr(owner, name))))
        yield


def mutated(program: Program, line: str, make: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    with zeros_changed(lambda at, zeros: make(zeros) if at == line else zeros):
        return outcome(program)


POISONS = (
    lambda zeros: torch.full_like(zeros, torch.nan if zeros.is_floating_point() else -1),
    lambda zeros: torch.full_like(zeros, 100),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1, help="per operator and module")
    parser.add_argument("parts", nargs="*", default=["clean", "garbage", "mutations"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    wrong: list[str] = []
    lines: dict[str, Program] = {}
    with pytest_gpucheck.checking(checks=["memory"], device="sim", fail=False):
        programs = [*operators(options.samples), *modules(options.samples), *optimizers()]
        for name, program in programs if {"clean", "mutations"} & set(options.parts) else ():
            with zeros_changed(lambda line, zeros, seen=program: (lines.setdefault(line, seen), zeros)[1]):  # type: ignore[misc]
                values, uses = outcome(program)
            counts[f"clean: {name.split()[0]} programs that {'ran' if values else 'raised'}"] += 1
            wrong += [f"false alarm: {name}: {use}" for use in uses[:1]]
        for name, program in operators(options.samples, half_undefined) if "garbage" in options.parts else ():
            values, uses = outcome(program)
            counts[f"garbage: {'reported' if uses else 'no finding' if values else 'raised'}"] += 1
            wrong += [f"gave up: {name}: {use}" for use in uses if use.use == undefined.Use.FAULT]
        for line, program in lines.items() if "mutations" in options.parts else ():
            is_harmless = {mutated(program, line, poison)[0] for poison in POISONS} == {outcome(program)[0]}
            is_reported = bool(mutated(program, line, torch.empty_like)[1])
            counts[
                f"mutations: {'reported' if is_reported else 'harmless' if is_harmless else 'missed'}"
            ] += 1
            if is_reported == is_harmless:
                wrong.append(f"{'reported, but the same with poison' if is_reported else 'missed'}: {line}")
    print(*wrong, *(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
