"""Removes each of FSDP2's waits in turn, trains on four simulated ranks, and prints what is reported.

python benchmarks/fsdp2_waits.py [FUNCTION ...]     # only the waits in these functions

In torch 2.13 the removals that are not reported are harmless one at a time, for these reasons:

- The copy-in stream makes the same wait a line earlier, and the all-gather stream waits for that stream
  before each all-gather (four waits).
- `finalize_backward`, or the wait just before, has waited for a later event of the same work (two).
- `reset_iter_state` waits for the last reductions twice, and either wait covers the rest (four).
- The event was recorded on the stream that waits for it (one).
- Nothing reads the result of an unused all-gather, and NCCL keeps its tensors until it is done (two).
- The reduce-scatter's input is held, and gradients are read, only after other waits (one, added for ROCm).
- Its branch needs a group of no ranks, and so cannot be reached (one).
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch._dynamo  # Once, before the ranks are forked.
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from pytest_gpucheck import checking

RANKS = 4
WAITS = ("wait_event", "wait_stream", "wait", "synchronize")
reached: set[tuple[str, int]] = set()


class Wait(NamedTuple):
    path: str
    line: int
    function: str
    source: str


def is_wait(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and getattr(getattr(node.value, "func", None), "attr", "") in WAITS


def all_waits() -> Iterator[Wait]:
    for path in sorted(Path(fsdp.__file__).with_name("_fully_shard").glob("_fsdp_*.py")):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                for node in filter(is_wait, ast.walk(function)):
                    yield Wait(str(path), node.lineno, function.name, ast.unparse(node))  # type: ignore[attr-defined]


@functools.cache
def functions_in(path: str) -> dict[tuple[str, int], FunctionType]:
    codes = ((one.__code__, one) for one in gc.get_objects() if type(one) is FunctionType)
    return {(code.co_name, code.co_firstlineno): one for code, one in codes if code.co_filename == path}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


@contextlib.contextmanager
def rewritten(path: str, removed_line: int = 0) -> Iterator[None]:
    """Each wait of the file notes that it was reached, and the one on `removed_line` does nothing else."""
    tree = ast.parse(Path(path).read_text())
    for node in filter(is_wait, list(ast.walk(tree))):
        statement: Any = node
        rest = "None" if statement.lineno == removed_line else ast.unparse(statement)
        statement.value = ast.parse(
            f"(_reached.add((__file__, {statement.lineno})), {rest})", mode="eval"
        ).body
        ast.increment_lineno(statement.value, statement.lineno - 1)
    with contextlib.ExitStack() as undo:
        for code in codes_in(compile(tree, path, "exec", dont_inherit=True)):
            function = functions_in(path).get((code.co_name, code.co_firstlineno))
            if function and "_reached" in code.co_names:
                function.__globals__["_reached"] = reached
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        yield


@functools.cache
def mesh(hybrid: bool) -> Any:
    if hybrid:
        return init_device_mesh("cuda", (2, RANKS // 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh("cuda", (RANKS,))


def sharded(hybrid: bool = False, parts: int = 1, **options: Any) -> Any:
    model = nn.Sequential(*(nn.Linear(8, 8, device="cuda") for _ in range(3)))
    for module in [list(model)[:2], model[2]] if parts > 1 else model:
        fsdp.fully_shard(module, mesh=mesh(hybrid), **options)
    return fsdp.fully_shard(model, mesh=mesh(hybrid), **options)


def loss_of(model: Any) -> torch.Tensor:
    return model(torch.ones(2, 8, device="cuda")).sum()


def train(model: Any, backward: Callable[[Any], object] = lambda model: loss_of(model).backward()) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        if getattr(model, "sets_event", False):
            model.set_post_optim_event(torch.cuda.current_stream().record_event())


def with_post_optim_event() -> None:
    model = sharded()
    model.sets_event = True
    train(model)


def with_async_unshard() -> None:
    model = sharded()
    model._set_unshard_async_op(True)
    train(model)


def with_all_reduce_hook() -> None:
    model = sharded()
    for layer in model:
        layer.set_all_reduce_hook(lambda gradient: gradient.mul_(2), stream=torch.cuda.Stream())
    train(model)


def with_unused_prefetch(async_op: bool) -> None:
    model = sharded()
    model._set_unshard_async_op(async_op)
    model[0].set_modules_to_backward_prefetch([model[2]])
    train(model)


def with_accumulation() -> None:
    def backward(model: Any) -> None:
        for is_last in (False, True):
            model.set_is_last_backward(is_last)
            loss_of(model).backward()

    train(sharded(hybrid=True, mp_policy=fsdp.MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)), backward)


def with_part_of_a_group() -> None:
    """As a loss that is computed in chunks calls the model's head."""

    def backward(model: Any) -> None:
        whole = loss_of(model)
        for _ in range(2):
            model[1](torch.ones(2, 8, device="cuda", requires_grad=True)).sum().backward()
        whole.backward()

    train(sharded(parts=2), backward)


def with_aborted_step(in_backward: bool, async_op: bool = False) -> None:
    def fail(*arguments: object) -> None:
        raise ArithmeticError

    model = sharded(hybrid=True, mp_policy=fsdp.MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    model._set_unshard_async_op(async_op)
    train(model)
    model[1].set_modules_to_forward_prefetch([model[2]])
    if in_backward:
        hook = model[0].register_forward_hook(lambda *given: given[2].register_hook(fail) and None)
    else:
        hook = model[1].register_forward_pre_hook(fail)
    with contextlib.suppress(ArithmeticError):
        loss_of(model).backward()
    hook.remove()
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        model.zero_grad()
        train(model)


SCENARIOS: dict[str, Callable[[], None]] = {
    "plain": lambda: train(sharded()),
    "HSDP": lambda: train(sharded(hybrid=True)),
    "CPU offload": lambda: train(sharded(offload_policy=fsdp.CPUOffloadPolicy())),
    "reshard to 2": lambda: train(sharded(reshard_after_forward=2)),
    "post-optimizer event": with_post_optim_event,
    "async unshard": with_async_unshard,
    "all-reduce hook": with_all_reduce_hook,
    "unused prefetch": lambda: with_unused_prefetch(False),
    "unused async prefetch": lambda: with_unused_prefetch(True),
    "accumulation": with_accumulation,
    "part of a group": with_part_of_a_group,
    "aborted forward": lambda: with_aborted_step(False),
    "aborted async forward": lambda: with_aborted_step(False, True),
    "aborted backward": lambda: with_aborted_step(True),
}


def rules_found(scenario: str) -> list[str]:
    """On any rank, so that all take the same next step."""
    reached.clear()
    with (
        contextlib.redirect_stderr(io.StringIO()),
        checking(fail=False, checks="races", device="sim") as report,
    ):
        SCENARIOS[scenario]()
        torch.cuda.synchronize()
    assert not report.unchecked, report.unchecked
    found: list[Any] = [None] * RANKS
    dist.all_gather_object(found, [finding.rule for finding in report.findings])
    return sorted({rule for rules in found for rule in rules})


def on_rank(rank: int, store: str) -> None:
    say = functools.partial(print, flush=True) if rank == 0 else lambda *words: None
    with checking(checks="races", device="sim", sim_devices=RANKS):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS)
    waits = [wait for wait in all_waits() if wait.function in sys.argv[1:] or not sys.argv[1:]]
    reached_by = {}
    with contextlib.ExitStack() as files:
        for path in {wait.path for wait in waits}:
            files.enter_context(rewritten(path))
        for scenario in SCENARIOS:
            if rules := rules_found(scenario):
                say(f"With every wait in place, '{scenario}' has: {', '.join(rules)}")
            else:
                reached_by[scenario] = set(reached)
    for wait in sorted(waits):
        scenarios = [name for name, lines in reached_by.items() if wait[:2] in lines]
        verdict = f"not reported in: {', '.join(scenarios)}" if scenarios else "never reached"
        with rewritten(wait.path, wait.line):
            for scenario in scenarios:
                if rules := rules_found(scenario):
                    verdict = f"{', '.join(rules)} ({scenario})"
                    break
        say(f"{Path(wait.path).name}:{wait.line} {wait.function}: {wait.source}\n    {verdict}")
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"torch {torch.__version__}", flush=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (f"{folder}/store",), RANKS, start_method="fork")
