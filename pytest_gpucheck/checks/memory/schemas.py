"""Finds the writes, inside a custom operator, to an argument that its schema calls constant."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_gpucheck.api.findings import Evidence, Finding
from pytest_gpucheck.checks.memory.places import Places
from pytest_gpucheck.device.events import Event, Layout

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

# Torch's own, which its compiler knows better than their schemas say.
_TORCHS = frozenset(
    """
    _c10d_functional _c10d_functional_autograd _dtensor _inductor_debug c10d c10d_functional debugprims fsdp
    inductor mkldnn onednn prims profiler quantized rngprims streams symm_mem
    """.split()  # noqa: SIM905
)


@dataclass
class Write:
    row: Event
    layout: Layout
    last_tick: int = 0
    count: int = 0


class UndeclaredWrites:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._writes: dict[tuple[int, int], Write] = {}

    def feed(self, rows: Iterable[Event]) -> None:
        """Rows of the kind UNDECLARED. A missing mark is one bug, however many lines write the argument."""
        for row in rows:
            if (key := (row.op, row.arguments)) not in self._writes:
                self._writes[key] = Write(row, self._tap.layout(row.layout))
            write = self._writes[key]
            write.count += row.tick != write.last_tick
            write.last_tick = row.tick

    def take(self) -> list[Write]:
        writes, self._writes = self._writes, {}
        return list(writes.values())


def findings(writes: Iterable[Write], places: Places) -> Iterator[Finding]:
    for write in writes:
        if places.operator(write.row.op).partition("::")[0] not in _TORCHS:
            yield _finding(write, places)


def _finding(write: Write, places: Places) -> Finding:
    row, at = write.row, places.blamed(write.row.site)
    operator = places.tap.operator(row.op)
    names = operator.arguments_of(row) or ["?"]
    return Finding(
        "undeclared-write",
        f"{at} writes the argument {names[0]} of {operator.name}, which its schema calls constant",
        at,
        (
            Evidence(f"Write to {places.tensor(write.layout)}", places.stack(row.site)),
            Evidence(f"Inside this call of {operator.name}", places.stack(row.origin)),
        ),
        "torch.compile goes by the schema, so it may drop the call, move it, or reuse the old values.",
        f'mark the argument as written: mutates_args=("{names[0]}",) in Python, or "Tensor(a!) {names[0]}" '
        "in a schema. If the change is not meant, write to a clone().",
        None,
        write.count,
        {"operator": operator.name, "arguments": names},
    )
