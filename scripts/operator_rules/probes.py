"""Varies the collected calls, and records what the CPU's and CUDA's kernels say. It runs over nullcuda."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from calls import TYPE_NAMES, Call, tensors_in
from torch import bfloat16, float16, float32, float64
from torch.utils._pytree import tree_map, tree_map_only

MIXED = [(narrow, float32) for narrow in (float16, bfloat16, float64)]
MIXED += [(second, first) for first, second in MIXED]
REAL = {torch.complex32: float16, torch.complex64: float32, torch.complex128: float64}
Outcome = list[str] | None  # The error's class and its first line.


def outcome(call: Call, device: str, on_host: str = "") -> Outcome:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, copy=True)
        return torch.device(device) if isinstance(value, torch.device) else value

    moved = {name: tree_map(move, value) for name, value in call.values.items() if name != on_host}
    fixed = {"device": torch.device(device), "cudnn_enabled": False}
    moved |= {name: value for name, value in fixed.items() if name in moved}
    try:
        call.with_values(moved).run()
    except Exception as error:
        return [type(error).__name__, str(error).strip().partition("\n")[0]]
    return None


def cast(value: Any, types: dict[torch.dtype, torch.dtype]) -> Any:
    value = tree_map_only(torch.dtype, lambda dtype: types.get(dtype, dtype), value)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(types.get(tensor.dtype, tensor.dtype)), value)


def main_type(call: Call) -> torch.dtype | None:
    types = [tensor.dtype for tensor in tensors_in(call.values)]
    types += [value for value in call.values.values() if isinstance(value, torch.dtype)]
    return next((t for t in types if t.is_floating_point or t.is_complex), next(iter(types), None))


def in_each_type(call: Call, main: torch.dtype) -> Iterator[Call]:
    for dtype in TYPE_NAMES:
        types = {main: dtype}
        if main in REAL:
            types[REAL[main]] = REAL.get(dtype, dtype)
        elif main == float32 and dtype in REAL.values():
            types[torch.complex64] = dtype.to_complex()
        yield call.with_values(cast(call.values, types))


def in_mixed_types(call: Call) -> Iterator[Call]:
    def holding(dtype: torch.dtype) -> list[str]:
        return [name for name, value in call.values.items() if getattr(value, "dtype", None) == dtype]

    if len(floats := holding(float32)) > 1:
        for odd in floats[: 1 if len(floats) == 2 else None]:
            for one, rest in MIXED:
                yield call.with_values({n: call.values[n].to(one if n == odd else rest) for n in floats})
    for name in holding(torch.int64) if floats else []:
        yield call.with_values({name: call.values[name].int()})


def with_a_scalar(call: Call) -> Iterator[tuple[str, Call]]:
    names = [a.name for a in call.operator._schema.arguments if not a.is_out]
    scalars = {n: call.values[n].flatten()[0] for n in names if isinstance(call.values[n], torch.Tensor)}
    for name in scalars if len(scalars) > 1 else []:
        yield name, call.with_values({name: scalars[name]})
        yield name, call.with_values(scalars)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def observe(call: Call) -> Iterator[dict[str, Any]]:
    """Yields a row as soon as it is known, since the next call may crash."""

    def row(kind: str, varied: Call) -> dict[str, Any]:
        outcomes = {device: outcome(varied, device) for device in ("cpu", "cuda")}
        return {"kind": kind, "name": call.name, "signature": varied.signature(), **outcomes}

    if (main := main_type(call)) is None:
        return
    typed = list(in_each_type(call, main))
    for varied in typed:
        yield row("type", varied)
    for varied in in_mixed_types(call):
        yield row("type", varied)
    with deterministic():
        alerts = "deterministic" in str(outcome(call, "cuda"))
        yield from [row("deterministic", varied) for varied in (typed if alerts else [call])]
    for name, varied in with_a_scalar(call):
        outcomes = {"cuda": outcome(varied, "cuda"), "mixed": outcome(varied, "cuda", on_host=name)}
        yield {"kind": "scalar", "name": call.name, "argument": name, **outcomes}


def probe(calls_file: Path, output: Path) -> None:
    """Garbage can crash a kernel's host code. A new worker then goes on with the next call."""
    warnings.simplefilter("ignore")
    torch.backends.cudnn.enabled = False
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))  # Sizes that are read back are garbage.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    calls = [Call(*fields) for fields in torch.load(calls_file, weights_only=False)]
    started = memoryview(mmap.mmap(-1, 8)).cast("q")
    output.write_text("")
    while started[0] < len(calls):
        if worker := os.fork():
            if os.waitpid(worker, 0)[1]:
                print(f"{calls[started[0] - 1].name} crashed", file=sys.stderr)
            continue
        with output.open("a", buffering=1) as rows:
            for call in calls[started[0] :]:
                started[0] += 1
                signal.setitimer(signal.ITIMER_PROF, 2)  # A garbage count can make a loop endless.
                for row in observe(call):
                    print(json.dumps(row), file=rows)
        os._exit(0)


if __name__ == "__main__":
    probe(Path(sys.argv[1]), Path(sys.argv[2]))
