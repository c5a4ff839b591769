"""Words the matcher's problems as findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytest_gpucheck.api.findings import Evidence, Finding, Location, Unchecked
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.api.wording import counted, numbered
from pytest_gpucheck.checks.collectives.calls import Made, Stack
from pytest_gpucheck.checks.collectives.problems import (
    Abandoned,
    Circle,
    Drift,
    Link,
    Mismatch,
    Problem,
    SharedDevice,
)
from pytest_gpucheck.device.distributed.events import NOBODY, Group

_SHOWN_NAMES = 4
_SAME_ORDER = "Make every rank of the group take the same branch and make its calls in the same order."
_MISMATCH_FIXES = {
    "kind": f"{_SAME_ORDER} If a branch depends on a rank's data, broadcast the decision first.",
    "root": "Pass the same root on every rank. src and dst are global ranks, whatever the group.",
    "operation": f"Pass the same op on every rank. {_SAME_ORDER}",
    "dtype": "Give the tensor the same dtype on every rank, and do not let the data choose it.",
    "count": "Pad the tensors to one size, or exchange the sizes first. If the sizes are right, a rank has "
    "left out an earlier call.",
}
_ASPECTS = {"operation": "reduce operation", "count": "number of elements"}


def _call(made: Made) -> str:
    """As in "all_reduce(6 x float32, SUM)"."""
    arguments, members = made.request.arguments, made.request.group.members
    parts = [f"{arguments.elements} x {arguments.dtype}"] if arguments.dtype else []
    if arguments.sends:
        parts = [arguments.dtype, f"sends {list(arguments.sends)}", f"receives {list(arguments.receives)}"]
    if arguments.peer != NOBODY:
        direction = "from" if arguments.kind in ("recv", "broadcast", "scatter") else "to"
        parts.append(f"{direction} rank {members[arguments.peer]}")
    return f"{arguments.kind}({', '.join(filter(None, [*parts, arguments.operation]))})"


def _group(group: Group) -> str:
    which = "the default group" if group.name == "0" else f"group {group.name[:8]}"
    return f"{which} ({numbered('rank', group.members)})"


class Reporter:
    def __init__(self, sources: Sources, test: Location, simulated: bool) -> None:
        self._sources, self._stack, self._test = sources, sources.stack, test
        self._on = ", on simulated GPUs" if simulated else ""

    def result(self, problem: Problem) -> Finding | Unchecked:
        if isinstance(problem, Mismatch):
            return self._mismatch(problem)
        if isinstance(problem, Abandoned):
            return self._abandoned(problem)
        if isinstance(problem, Circle):
            return self._circle(problem)
        if isinstance(problem, SharedDevice):
            return self._shared_device(problem)
        return self._drift(problem) if isinstance(problem, Drift) else Unchecked(problem.reason)

    def _line(self, stack: Stack) -> Location:
        return self._sources.locate(*stack[0]) if stack else self._test

    def _side_by_side(self, calls: Iterable[Made]) -> Iterator[Evidence]:
        ranks: dict[tuple[str, Stack], list[int]] = {}
        for made in calls:
            ranks.setdefault((_call(made), made.stack), []).append(made.rank)
        for (text, stack), same in ranks.items():
            yield Evidence(f"{numbered('Rank', same)}: {text}", self._stack(stack))

    def _place(self, made: Made, position: int) -> str:
        which = f"collective number {position + 1}"
        if made.request.arguments.is_to_one_peer:
            which = f"message number {position + 1} in this direction"
        return f"This is {which} in {_group(made.request.group)}{self._on}."

    def _mismatch(self, problem: Mismatch) -> Finding:
        odd, other, line = problem.odd, problem.other, self._line(problem.odd.stack)
        evidence = [*self._side_by_side(problem.calls), Evidence(self._place(odd, problem.position))]
        if agreed := problem.last_agreed:
            title = f"The last call on which they agreed: {_call(agreed)}, on rank {agreed.rank} at"
            evidence.append(Evidence(title, self._stack(agreed.stack)))
        meets = "its own part" if other is odd else f"{_call(other)} on rank {other.rank}"
        return Finding(
            "collective-mismatch",
            f"{line} calls {_call(odd)} on rank {odd.rank}, which disagrees with {meets}",
            line,
            tuple(evidence),
            f"NCCL pairs calls by their order alone, and these differ in their "
            f"{_ASPECTS.get(problem.aspect, problem.aspect)}. It may hang, crash or give wrong numbers.",
            _MISMATCH_FIXES[problem.aspect],
            related=related if (related := self._line(other.stack)) != line else None,
            details={"differs_in": problem.aspect, "ranks": [made.rank for made in problem.calls]},
        )

    def _abandoned(self, problem: Abandoned) -> Finding:
        first, absent = problem.calls[0], problem.absent
        line = self._line(first.stack)
        evidence = [*self._side_by_side(problem.calls), Evidence(self._place(first, problem.position))]
        if last := problem.last_call:
            evidence.append(
                Evidence(f"The last call of rank {absent[0]}: {_call(last)}", self._stack(last.stack))
            )
        if problem.left_at:
            evidence.append(
                Evidence(f"Rank {absent[0]} destroyed the group at", self._stack(problem.left_at))
            )
        else:
            evidence.append(Evidence(f"The process of rank {absent[0]} has ended."))
        return Finding(
            "collective-deadlock",
            f"{line} waits for ever in {first.request.arguments.kind} on rank {first.rank}, "
            f"since {numbered('rank', absent)} left without the matching call",
            line,
            tuple(evidence),
            "NCCL completes a call only when all of its ranks have made it.",
            "Look for an early return, a branch on the rank or on its data, a loop with fewer rounds on one "
            "rank, or a new_group() that not every rank calls.",
            details={"ranks": [made.rank for made in problem.calls], "absent": list(absent)},
        )

    def _link(self, link: Link) -> Iterator[Evidence]:
        call, group = link.call, _group(link.call.request.group)
        title = f"Rank {call.rank} waits for rank {link.awaited} in {_call(call)}, in {group}"
        yield Evidence(title, self._stack(call.stack))
        if partner := link.partner:
            title = (
                f"The matching {_call(partner)} of rank {partner.rank} is queued behind a call that is stuck"
            )
            yield Evidence(title, self._stack(partner.stack))

    def _circle(self, problem: Circle) -> Finding:
        calls = [link.call for link in problem.links]
        first, ranks, line = calls[0], [call.rank for call in calls], self._line(calls[0].stack)
        why = "each rank makes the call that the next one needs only after its own is complete."
        fix = "Make the calls of all groups in one order on every rank."
        if any(call.request.arguments.is_to_one_peer for call in calls):
            why += " A send, like a receive, holds up its stream until its partner runs."
            fix = "Let one rank of each pair receive first, or put the calls in one batch_isend_irecv()."
        elif len({call.request.group.members for call in calls}) < len(
            {call.request.group for call in calls}
        ):
            fix += " Torch names groups by counting, so every rank must also call each new_group()."
        evidence = [part for link in problem.links for part in self._link(link)]
        if self._on:
            evidence.append(Evidence("The GPUs are simulated."))
        return Finding(
            "collective-deadlock",
            f"{line} waits for ever in {first.request.arguments.kind} on rank {first.rank}, "
            f"since {numbered('rank', ranks)} wait for each other",
            line,
            tuple(evidence),
            why,
            fix,
            related=related if (related := self._line(calls[1 % len(calls)].stack)) != line else None,
            details={"ranks": sorted(ranks)},
        )

    def _shared_device(self, problem: SharedDevice) -> Finding:
        first, ranks = problem.calls[0], [made.rank for made in problem.calls]
        line = self._line(first.stack)
        return Finding(
            "shared-device",
            f"{line} uses GPU {first.request.gpu} on {numbered('rank', ranks)} of one NCCL group",
            line,
            (
                *self._side_by_side(problem.calls),
                Evidence(f"This is {_group(first.request.group)}{self._on}."),
            ),
            'NCCL needs a GPU for each rank, and fails with "Duplicate GPU detected".',
            "Call torch.cuda.set_device(local_rank) before the rank makes its first tensor.",
            details={"ranks": ranks, "gpu": first.request.gpu},
        )

    def _drift(self, problem: Drift) -> Finding:
        line, names = self._line(problem.stack), list(problem.names[:_SHOWN_NAMES])
        names += [f"and {more} more"] if (more := len(problem.names) - len(names)) else []
        share = f"{len(problem.names)} of {counted(problem.total, 'parameter')}"
        return Finding(
            "replica-drift",
            f"{line} leaves the parameters of a DistributedDataParallel different on "
            f"{numbered('rank', problem.ranks)}",
            line,
            (
                Evidence(f"Step {problem.step} of rank {problem.ranks[0]}", self._stack(problem.stack)),
                Evidence(f"They differ in {share}: {', '.join(names)}"),
                Evidence(
                    f"The model is in {_group(problem.group)}{self._on}, made at",
                    self._stack(problem.made_at),
                ),
            ),
            "DistributedDataParallel averages gradients, and never compares the parameters. "
            "From here on each rank trains a model of its own.",
            "Run the last backward() before each step outside no_sync() and through the wrapper. Give every "
            "rank the same learning rate, and change gradients only by values that all ranks share. "
            "If you unfreeze a parameter, wrap the model again.",
            details={"ranks": list(problem.ranks), "parameters": list(problem.names)},
        )
