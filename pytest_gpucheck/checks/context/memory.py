"""Finds the device memory that a test allocated, that is still alive, and that no fixture owns."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpucheck.checks.context.holders import Walk, name_holders
from pytest_gpucheck.checks.context.options import HELD_BY_LIBRARIES
from pytest_gpucheck.device.tap import LiveBlock, Tap
from pytest_gpucheck.findings import Count, Evidence, Finding, Location, Result
from pytest_gpucheck.sources import Sources

_QUICK_WALK = 20_000  # Objects. A fixture may hold a whole data set.
Blocks = dict[int, LiveBlock]  # By address.


def size_text(size: int) -> str:
    unit, scale = next(
        (pair for pair in (("GiB", 30), ("MiB", 20), ("KiB", 10)) if size >> pair[1]), ("bytes", 0)
    )
    return f"{round(size / (1 << scale), 1):g} {unit}"


def _total(blocks: Blocks) -> int:
    return sum(block.size for block in blocks.values())


class Memory:
    def __init__(self, tap: Tap, sources: Sources, threshold: int) -> None:
        self._tap, self._sources, self._threshold = tap, sources, threshold
        self._since = 0
        self._of_fixtures: list[range] = []

    def begin(self) -> None:
        self._since, self._of_fixtures = self._tap.now(), []

    def now(self) -> int:
        return self._tap.now()

    def leave_out(self, since: int) -> None:
        """What has been allocated since then belongs to a wider fixture."""
        self._of_fixtures.append(range(since, self._tap.now()))

    def is_suspicious(self) -> bool:
        return _total(self._new_blocks()) >= self._threshold

    def judge(self, owners: Sequence[Any], held_by_pytest: Sequence[Any], test: Location) -> Iterator[Result]:
        """`owners` may keep what they like. pytest drops `held_by_pytest` later, but others may not."""
        blocks = self._new_blocks()
        owned = Walk(into_definitions=False)
        owned.add(owners)
        # From cheap to costly, so that a test that leaks nothing hardly ever pays for a full collection.
        for discount in (
            lambda: owned.find(blocks, _QUICK_WALK),
            lambda: self._only_held_by(held_by_pytest, blocks),
            lambda: self._collected(blocks, generation=1),
            lambda: self._collected(blocks, generation=2),
            lambda: owned.find(blocks),
        ):
            for address in set(discount()):
                del blocks[address]
            if _total(blocks) < self._threshold:
                return
        holders = name_holders(blocks)
        leaked = {address: block for address, block in blocks.items() if address in holders}
        if _total(leaked) >= self._threshold:
            yield from self._findings(leaked, holders, test)
        elif not self._reached_from(held_by_pytest, blocks):
            yield Count(HELD_BY_LIBRARIES)

    def _new_blocks(self) -> Blocks:
        """A library's workspace, which no tensor has shown, has no size."""
        return {
            block.address: block
            for block in self._tap.live_blocks(self._since)
            if block.size and not any(block.tick in ticks for ticks in self._of_fixtures)
        }

    def _collected(self, blocks: Blocks, generation: int) -> set[int]:
        gc.collect(generation)
        return blocks.keys() - self._new_blocks().keys()

    def _reached_from(self, roots: Sequence[Any], blocks: Blocks) -> set[int]:
        walk = Walk(into_definitions=False)
        walk.add(roots)
        return set(walk.find(blocks))

    def _only_held_by(self, containers: Sequence[Any], blocks: Blocks) -> set[int]:
        walk = Walk(into_definitions=False)
        walk.add(containers)
        reached = set(walk.find({*blocks, -1}))  # No block is at -1, so the walk goes to its end.
        if not reached:
            return reached
        shared = [value for value in walk.held_from_outside() if not any(value is own for own in containers)]
        return reached - self._reached_from(shared, blocks)

    def _findings(self, blocks: Blocks, holders: dict[int, str], test: Location) -> Iterator[Finding]:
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
            holder, device = holders[group[0].address], f"cuda:{group[0].device}"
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
