"""Lays a race's timeline out: a lane for each stream, with time running down the page."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

LANE_WIDTH, BOX_WIDTH, BOX_HEIGHT, ROW_HEIGHT, HEAD_HEIGHT = 290, 220, 38, 48, 44
_LONGEST_LABEL = 28  # What fits a box, in the page's monospace type.


@dataclass(frozen=True)
class Box:
    x: int  # Of its middle.
    y: int
    kind: str
    label: str
    where: str
    role: str  # "earlier" or "later" for the two accesses.
    tooltip: str


@dataclass(frozen=True)
class Edge:
    path: str  # In SVG's syntax.
    x: int  # Where its label goes.
    y: int


@dataclass(frozen=True)
class Diagram:
    width: int
    height: int
    lanes: list[tuple[int, str]]
    boxes: list[Box]
    edges: list[Edge]
    missing: Edge


def _shorten(text: str, keep_end: bool = False) -> str:
    if len(text) <= _LONGEST_LABEL:
        return text
    return "…" + text[1 - _LONGEST_LABEL :] if keep_end else text[: _LONGEST_LABEL - 1] + "…"


def _edge(source: Box, target: Box, offset: int) -> Edge:
    """It crosses no box: a row holds only one, and the gap between two lanes none."""
    side = 1 if target.x >= source.x else -1
    start = source.x + side * BOX_WIDTH // 2
    gap = source.x + side * (LANE_WIDTH // 2 + offset)
    end = start if target.x == source.x else target.x - side * BOX_WIDTH // 2
    return Edge(f"M{start},{source.y} H{gap} V{target.y} H{end}", gap, (source.y + target.y) // 2)


def lay_out(timeline: Mapping[str, Any]) -> Diagram:
    steps = timeline["steps"]
    used = sorted({step["lane"] for step in steps})
    middle = {lane: LANE_WIDTH * column + LANE_WIDTH // 2 for column, lane in enumerate(used)}
    roles = {timeline["earlier"]: "earlier", timeline["later"]: "later"}
    boxes = [
        Box(
            middle[step["lane"]],
            HEAD_HEIGHT + ROW_HEIGHT * row + ROW_HEIGHT // 2,
            step["kind"],
            _shorten(step["label"]),
            _shorten(step.get("where") or "", keep_end=True),
            roles.get(row, ""),
            f"{step['label']} {step.get('where') or ''}".strip(),
        )
        for row, step in enumerate(steps)
    ]
    waits = [(step["after"], row) for row, step in enumerate(steps) if step.get("after") is not None]
    # Each keeps a little to one side, so that edges in one gap can be told apart.
    edges = [_edge(boxes[after], boxes[row], -10 - 6 * (n % 3)) for n, (after, row) in enumerate(waits)]
    missing = _edge(boxes[timeline["earlier"]], boxes[timeline["later"]], 0)
    lanes = [(middle[lane], _shorten(timeline["lanes"][lane])) for lane in used]
    height = HEAD_HEIGHT + ROW_HEIGHT * len(steps) + 8
    return Diagram(LANE_WIDTH * len(used) + 20, height, lanes, boxes, edges, missing)
