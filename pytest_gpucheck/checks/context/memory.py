"""Finds the device memory that a test allocated, that is still alive, and that no fixture owns."""

from __future__ import annotations

import gc
import linecache
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.context import ownership
from pytest_gpucheck.checks.context.holders import Holders, Walk
from pytest_gpucheck.device.tap.tap import LiveBlock, Tap

Blocks = dict[int, LiveBlock]  # By address.


class Holdings(NamedTuple):
    requested: list[Any]  # The values of the wider fixtures that the test uses: the likeliest owners.
    owners: list[Any]  # All that may keep what it likes.
    held_by_pytest: list[Any]  # Until after the test.


def size_text(size: int) -> str:
    unit, scale = next(
        (pair for pair in (("GiB", 30), ("MiB", 20), ("KiB", 10)) if size >> pair[1]), ("bytes", 0)
    )
    return f"{round(size / (1 << scale), 1):g} {unit}"


def _total(blocks: Blocks) -> int:
    return sum(block.size for block in blocks.values())


def _discount(blocks: Blocks, addresses: Iterable[int]) -> None:
    for address in blocks.keys() & addresses:
        del blocks[address]


class Memory:
    def __init__(self, tap: Tap, sources: Sources, threshold: int) -> None:
        self._tap, self._sources, self._threshold = tap, sources, threshold
        self._since = 0
        self._of_fixtures: list[range] = []

    def begin(self) -> None:
        self._since, self._of_fixtures = self._tap.now(), []

    def leave_out(self, since: int) -> None:
        """What has been allocated since then belongs to a wider fixture."""
        self._of_fixtures.append(range(since, self._tap.now()))

    def judge(self, holdings: Callable[[], Holdings], test: Callable[[], Location]) -> list[Finding]:
        """From cheap to costly, so that a test that leaks nothing hardly ever pays for a full collection."""
        blocks = self._new_blocks()
        if not self._may_be_large(blocks):
            return []
        requested, owners, held_by_pytest = holdings()
        _discount(blocks, ownership.only_held_by(held_by_pytest))
        if not self._may_be_large(blocks):
            return []
        # One by one, so that a data set in one does not use up the others' share.
        for values in (*([value] for value in requested), owners):
            _discount(blocks, ownership.reached_from(values))
            if not self._may_be_large(blocks):
                return []
        if not self._tap.sees_operators:
            blocks = self._with_sizes(blocks)
        for step in (
            lambda: self._garbage(blocks, 1),
            lambda: self._garbage(blocks, 2),
            lambda: Walk(owners).find(blocks),
        ):
            if _total(blocks) < self._threshold:
                return []
            _discount(blocks, step())
        if _total(blocks) < self._threshold:
            return []
        # What no global leads to is a library's workspace, or waits for pytest to let go.
        holders = Holders(blocks)
        leaked = {
            address: blocks[address]._replace(size=holders.size(address)) for address in holders.tensors
        }
        return list(self._findings(leaked, holders, test())) if _total(leaked) >= self._threshold else []

    def _new_blocks(self) -> Blocks:
        blocks = self._tap.live_blocks(self._since)
        for ticks in self._of_fixtures:
            blocks = [block for block in blocks if block.tick not in ticks]
        # Where the tap sees operators, a block that no tensor has shown is a library's workspace.
        has_sizes = self._tap.sees_operators
        return {block.address: block for block in blocks if block.size or not has_sizes}

    def _may_be_large(self, blocks: Blocks) -> bool:
        return _total(blocks) >= self._threshold if self._tap.sees_operators else bool(blocks)

    def _with_sizes(self, blocks: Blocks) -> Blocks:
        try:
            segments = torch.cuda.memory_snapshot()
        except RuntimeError:  # Other allocators than the native one have no snapshot.
            segments = []
        sizes = {
            block["address"]: block["requested_size"] for segment in segments for block in segment["blocks"]
        }
        return {
            address: block._replace(size=sizes.get(address, self._threshold))
            for address, block in blocks.items()
        }

    def _garbage(self, blocks: Blocks, generation: int) -> set[int]:
        gc.collect(generation)
        return blocks.keys() - self._new_blocks().keys()

    def _findings(self, blocks: Blocks, holders: Holders, test: Location) -> Iterator[Finding]:
        stacks = {
            block.site: self._tap.stack(block.site, self._sources) or (test,) for block in blocks.values()
        }
        by_line: dict[Location, list[LiveBlock]] = {}
        for block in sorted(blocks.values(), key=lambda block: (-block.size, block.tick)):
            by_line.setdefault(stacks[block.site][0], []).append(block)
        sizes = Counter({line: sum(block.size for block in group) for line, group in by_line.items()})
        large = [line for line, size in sizes.most_common() if size >= self._threshold]
        for line in large or [sizes.most_common(1)[0][0]]:
            group, size = by_line[line], sizes[line]
            files = {str(self._sources.root / at.path) for at in (*stacks[group[0].site], test)}
            source = "".join(text for file in files for text in linecache.getlines(file))
            holder, device = holders.name(group[0].address, source), f"cuda:{group[0].device}"
            count = f", in {len(group)} blocks," if len(group) > 1 else ""
            evidence = [Evidence(f"{size_text(size)}{count} allocated at", stacks[group[0].site])]
            evidence.append(Evidence(f"Still held by {holder}"))
            if not large:
                evidence.append(
                    Evidence(
                        f"With {len(sizes) - 1} other lines, the test leaves {size_text(_total(blocks))}."
                    )
                )
            yield Finding(
                "memory-leak",
                f"{size_text(size)} allocated on {device} at {line} outlives the test, held by {holder}",
                line,
                tuple(evidence),
                "no fixture owns this memory, so it stays taken, and a later test may run out.",
                _fix(holder),
                details={"bytes": size, "blocks": len(group), "holder": holder},
            )


def _fix(holder: str) -> str:
    if ".grad_fn" in holder:
        advice = "Keep x.item() or x.detach(), not a tensor with its autograd graph."
    elif "(its cache)" in holder:
        advice = (
            "Call cache_clear() after the test. A cache on a method keeps every `self`: make it per instance."
        )
    else:
        advice = "Drop that reference, or give it to a fixture. To keep a slice without the rest, clone() it."
    return f"{advice}\nIf the cache is meant, mark the test with @pytest.mark.gpucheck_ignore('memory-leak')."
