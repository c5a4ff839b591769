"""Words the uses of undefined bytes that the simulator has seen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_gpucheck.api.findings import Evidence, Finding, Location, Unchecked
from pytest_gpucheck.checks.memory.places import Places
from pytest_gpucheck.device.events import EXPLAINING
from pytest_gpucheck.device.undefined import MAX_TRIAL_BYTES, Birth, UndefinedUse, Use

_OPERATORS = {"aten::_local_scalar_dense": "item() or a conversion", "aten::equal": "torch.equal()"}
# What the line does, and the title of its stack.
_USES = {
    Use.REACHES_PYTHON: ("reads a value that comes from", "Read on the CPU by {}"),
    Use.INDEX: ("uses an index that comes from", "Used as an index by {}"),
    Use.SHAPE: ("makes a tensor whose shape depends on", "It decides the shape of the result of {}"),
    Use.FAILURE: ("can fail on a value that comes from", "Passed to {}, which refuses some values"),
    Use.ADDRESS: ("makes an address of a value that comes from", "Used as an address by {}"),
    Use.PARAMETER: ("updates a parameter with a value that comes from", "Put into a parameter by {}"),
}
_STALE = "On a GPU these bytes hold whatever an earlier tensor left there, which can be NaN."
# The title of the allocation's stack, the reason and the fix.
_BIRTHS = {
    Birth.EMPTY: (
        "Allocated with no value",
        f"nothing has written that part of the tensor. {_STALE}",
        "write all of the tensor, or allocate it with zeros. To leave a part out, slice it away or use "
        "torch.where: a product with zero keeps a NaN.",
    ),
    Birth.GROWN: (
        "Grown by resize_()",
        f"resize_() does not write the elements that it adds. {_STALE}",
        "fill the new elements after resize_().",
    ),
    Birth.CAPTURED: (
        "Allocated in a CUDA graph's capture",
        f"a capture runs no kernel, and no replay has written that part of the tensor. {_STALE}",
        "replay the graph before you use its results, and make sure that it writes all of the tensor.",
    ),
}


def results(uses: Iterable[UndefinedUse], places: Places) -> Iterator[Finding | Unchecked]:
    findings: dict[tuple[str, str, str], Finding] = {}
    for use in sorted(uses, key=lambda use: use.use):  # Printing makes uses of several kinds on one line.
        if use.site == EXPLAINING:
            continue
        if use.use == Use.FAULT:
            yield Unchecked(f"a fault in gpucheck's memory check, not in the test: {use.operator}")
        elif use.use == Use.TOO_LARGE:
            yield Unchecked(
                f"{use.operator} at {places.blamed(use.site)} computed on more than "
                f"{MAX_TRIAL_BYTES >> 20} MiB of partly uninitialized tensors, which is too much to follow"
            )
        else:
            finding = _finding(use, places)
            first = findings.setdefault(finding.cause, finding)
            if first is not finding and first.details == finding.details:
                findings[finding.cause] = replace(first, count=first.count + finding.count)
    yield from sorted(findings.values(), key=lambda finding: (finding.location.path, finding.location.line))


def _finding(use: UndefinedUse, places: Places) -> Finding:
    doing, title = _USES[use.use]
    born, why, fix = _BIRTHS[use.birth]
    in_kernel: tuple[Location, ...] = (places.sources.locate(use.file, use.line),) if use.file else ()
    stack, allocated = in_kernel + places.stack(use.site), places.line(use.born_at)
    at = stack[0] if stack else places.test
    evidence = [Evidence(title.format(_OPERATORS.get(use.operator, use.operator)), stack)]
    if use.computed_by:
        evidence.append(Evidence(f"First computed on by {use.computed_by}", places.stack(use.computed_at)))
    evidence.append(Evidence(f"{born}, on the simulated GPU", places.stack(use.born_at)))
    return Finding(
        "uninitialized-read",
        f"{at} {doing} uninitialized memory" + (f", allocated at {allocated}" if allocated else ""),
        at,
        tuple(evidence),
        why,
        fix,
        allocated,
        use.count,
        {"use": use.use.name.lower(), "operator": use.operator, "first_computed_by": use.computed_by},
    )
