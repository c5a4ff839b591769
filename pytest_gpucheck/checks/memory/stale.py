"""Words what `graphs.py` finds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytest_gpucheck.api.findings import Evidence, Finding
from pytest_gpucheck.checks.memory.graphs import LostMemory, StaleRead
from pytest_gpucheck.checks.memory.places import Places
from pytest_gpucheck.checks.memory.recordings import Access
from pytest_gpucheck.device.events import WRITE

_RULE = "stale-graph"


def findings(found: Iterable[LostMemory | StaleRead], places: Places) -> Iterable[Finding]:
    """The tensors that one line frees, such as all of a model's gradients, make one finding."""
    by_cause: dict[tuple[str, str, str], Finding] = {}
    for one in found:
        finding = _lost(one, places) if isinstance(one, LostMemory) else _stale(one, places)
        if (first := by_cause.setdefault(finding.cause, finding)) is not finding:
            by_cause[finding.cause] = replace(first, count=max(first.count, finding.count))
    return by_cause.values()


def _lost(lost: LostMemory, places: Places) -> Finding:
    at, freed = places.blamed(lost.replayed_at), places.line(lost.freed_at)
    verb = "writes" if lost.access.row.kind >= WRITE else "reads"
    why = "a graph keeps addresses, not tensors. Another tensor can have this memory by now."
    if lost.was_in_a_pool:
        why += " It was in the pool of another graph, which is gone."
    return Finding(
        _RULE,
        f"{at} replays a CUDA graph that {verb} memory which "
        + (f"was freed at {freed}" if freed else "has been freed"),
        at,
        (
            Evidence("Replayed", places.stack(lost.replayed_at)),
            _captured(lost.access, places),
            Evidence(
                "Freed" if freed else "Freed at a line that we cannot tell", places.stack(lost.freed_at)
            ),
            _tensor(lost.access, places),
        ),
        why,
        "keep the tensor for as long as the graph, and change its values in place, as with copy_(). "
        "If it has to move, capture the graph again.",
        freed or places.line(lost.captured_at),
        lost.count,
        {"cause": "freed", "operator": places.operator(lost.access.row.op)},
    )


def _stale(stale: StaleRead, places: Places) -> Finding:
    at, replayed = places.blamed(stale.read_at), places.line(stale.overwrite.replayed_at)
    operator = places.operator(stale.access.row.op)
    read = [Evidence("Replayed" if stale.is_replayed else f"Read by {operator}", places.stack(stale.read_at))]
    read += [_captured(stale.access, places)] * stale.is_replayed
    return Finding(
        _RULE,
        f"{at} {'replays a CUDA graph that reads' if stale.is_replayed else 'reads'} a tensor which "
        f"{f'the replay at {replayed}' if replayed else 'a replay'} has overwritten",
        at,
        (
            *read,
            Evidence("Overwritten by a replay of another graph", places.stack(stale.overwrite.replayed_at)),
            Evidence("That graph was captured", places.stack(stale.overwrite.captured_at)),
            _tensor(stale.access, places),
        ),
        "the graphs share a memory pool, so one's results can lie where another keeps its temporaries.",
        "use or clone() the result before the other graph is replayed, replay the graphs in the order of "
        "their capture, or give them separate pools.",
        replayed,
        stale.count,
        {"cause": "overwritten", "operator": operator},
    )


def _captured(access: Access, places: Places) -> Evidence:
    kind = "write" if access.row.kind >= WRITE else "read"
    return Evidence(
        f"The captured {kind}, by {places.operator(access.row.op)}", places.stack(access.row.site)
    )


def _tensor(access: Access, places: Places) -> Evidence:
    origin = places.stack(access.row.origin)[:1]
    return Evidence(f"The tensor: {places.tensor(access.layout)}" + ", allocated at" * bool(origin), origin)
