"""Removes each mask and barrier from the Triton kernels that some tests launch, and counts what is reported.

PYTHONPATH=benchmarks pytest --gpucheck --gpucheck-device=sim -p removed_masks [--removals N] TESTS

Before a kernel's first launch, each of its variants runs from the same memory, which is then put back. A
removal is harmless if no hazard is found and every byte comes out as it does from the real kernel.
"""

from __future__ import annotations

import ast
import collections
import ctypes
import random
from collections.abc import Iterator
from typing import Any

import pytest

MASK_POSITIONS = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2}
verdicts: dict[str, str] = {}


def variants(source: str) -> Iterator[tuple[int, str]]:
    """The line and the new source of each removal."""
    for number in range(sum(1 for _ in ast.walk(ast.parse(source)))):
        tree = ast.parse(source)
        node = list(ast.walk(tree))[number]
        if not isinstance(node, ast.Call):
            continue
        name = ast.unparse(node.func)
        guards = [keyword for keyword in node.keywords if keyword.arg in ("mask", "boundary_check")]
        if name == "tl.debug_barrier":
            node.func, node.args = ast.Name("tl.static_assert"), [ast.Constant(True)]
        elif name in MASK_POSITIONS and (guards or node.args[MASK_POSITIONS[name] :]):
            gone = ("mask", "other", "boundary_check", "padding_option")
            node.args = node.args[: MASK_POSITIONS[name]]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in gone]
        else:
            continue
        yield node.lineno, ast.unparse(tree)


def rehearse(run: Any, kernel: Any, args: Any, kwargs: Any) -> tuple[bool, dict[int, bytes]]:
    """Whether it has a hazard, and what the storages that it changes hold afterwards."""
    from pytest_gpucheck.device.simulator.kernel_launch import recording
    from pytest_gpucheck.device.simulator.kernel_memory import Snapshots

    with recording(rehearsal=(before := Snapshots())) as outcomes:
        run(kernel, *args, **kwargs)
    after = {start: ctypes.string_at(start, len(held)) for start, held in before.items()}
    before.restore()
    changed = {start: held for start, held in after.items() if held != before[start]}
    return any(outcome.hazards for outcome in outcomes), changed


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--removals", type=int, default=1000, help="the most to try in one kernel")


@pytest.fixture(scope="session", autouse=True)
def removing(pytestconfig: pytest.Config) -> Iterator[None]:
    from triton import JITFunction

    run, seen = JITFunction.run, set()

    def run_variants_first(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel not in seen and not kwargs.get("warmup"):
            seen.add(kernel)
            has_hazard, expected = rehearse(run, kernel, args, kwargs)
            found = [] if has_hazard else list(variants(kernel.src))
            random.Random(0).shuffle(found)
            for line, source in found[: pytestconfig.getoption("removals")]:
                variant = JITFunction(kernel.fn)
                variant._unsafe_update_src(source)
                is_reported, result = rehearse(run, variant, args, kwargs)
                verdict = "reported" if is_reported else "harmless" if result == expected else "missed"
                verdicts[f"{kernel.fn.__name__}, line {line} of its source"] = verdict
        return run(kernel, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run_variants_first)
        yield


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for place in (place for place, verdict in verdicts.items() if verdict == "missed"):
        terminalreporter.write_line(f"missed: {place}")
    counts = collections.Counter(verdicts.values())
    terminalreporter.write_line(
        ", ".join(f"{counts[kind]} {kind}" for kind in ("reported", "harmless", "missed"))
    )
