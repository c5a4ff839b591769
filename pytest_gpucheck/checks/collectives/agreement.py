"""Whether the calls of one meeting agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pytest_gpucheck.checks.collectives.calls import Made
from pytest_gpucheck.checks.collectives.problems import Aspect


def _flow(sender: Made, receiver: Made) -> tuple[int, int]:
    """The elements that the one means to send, and those that the other expects."""
    ours, theirs, members = sender.request.arguments, receiver.request.arguments, sender.request.group.members
    source, target = members.index(sender.rank), members.index(receiver.rank)
    if ours.kind in ("gather", "scatter") and ours.peer != (target if ours.kind == "gather" else source):
        return 0, 0
    return (
        ours.sends[target] if ours.sends else ours.elements,
        theirs.receives[source] if theirs.receives else theirs.elements,
    )


def _difference(one: Made, other: Made) -> Aspect | None:
    ours, theirs = one.request.arguments, other.request.arguments
    if ours.is_to_one_peer:
        flows = [(ours.elements, theirs.elements)]
    elif ours.kind != theirs.kind:
        return "kind"
    elif ours.peer != theirs.peer:
        return "root"
    elif ours.operation != theirs.operation:
        return "operation"
    else:
        flows = [_flow(one, other), _flow(other, one)]
    if any(sent != expected for sent, expected in flows):
        return "count"
    # A rank with nothing to bring often makes its empty tensor with the default dtype.
    return "dtype" if ours.dtype != theirs.dtype and any(sent for sent, _ in flows) else None


def disagreement(calls: Sequence[Made]) -> tuple[Aspect, Made, Made] | None:
    """What differs, the call that disagrees with the most others, and one of those."""
    first = calls[0].request.arguments
    if not first.sends and all(call.request.arguments == first for call in calls):
        return None
    quarrels = [
        (aspect, one, other)
        for one in calls
        for other in calls
        if (one is not other or one.request.arguments.sends) and (aspect := _difference(one, other))
    ]
    counts = Counter(one.rank for _, one, _ in quarrels)
    return min(quarrels, key=lambda q: (-counts[q[1].rank], q[1].rank, q[1] is q[2], q[2].rank), default=None)


def sharing_a_gpu(calls: Sequence[Made]) -> tuple[Made, ...]:
    """Those on the first GPU that several use. A rank with no name for its GPU is allowed to share it."""
    gpus = [call.request.gpu for call in calls]
    shared = (
        next((gpu for gpu in gpus if gpu and gpus.count(gpu) > 1), None)
        if len(set(gpus)) < len(gpus)
        else None
    )
    return tuple(call for call in calls if call.request.gpu == shared) if shared else ()
