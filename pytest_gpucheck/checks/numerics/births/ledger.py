"""Follows the births of one test from call to call, and decides which of them to report."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.checks.numerics.births import operators
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand
from pytest_gpucheck.checks.numerics.births.wording import Place, describe

# A loop may give birth on one line without end. Past these counts, births share a text and then a verdict.
_DESCRIBED_PER_LINE = 16
_OPEN_PER_LINE = 128


@dataclass(eq=False)
class Birth:
    finding: Finding | None  # None for values that are only the consequence of something else.
    step: Hashable = None  # The Python call, or the autograd node, that it happened in.
    backward: bool = False
    counts: bool = True  # False until a gradient is kept, or until a log of zero becomes a loss.
    repaired: bool = False
    on_trial: bool = False  # From a loss that GradScaler scaled, and not used by anything so far.
    inspected_at: set[Location] = field(default_factory=set)
    causes: frozenset[Birth] = frozenset()  # Of a consequence.
    occurrences: int = 1

    @property
    def may_be_mask(self) -> bool:
        return not (self.backward or self.counts or self.finding is None)


Births = frozenset[Birth]


@dataclass(frozen=True)
class Failure:
    """How a test failed by itself."""

    lines: frozenset[tuple[str, int]]
    mentions_non_finite: bool


class Ledger:
    def __init__(self) -> None:
        self.unjudged: set[str] = set()  # Why some non-finite results have no verdict.
        self._open: dict[tuple[Location, str, bool], list[Birth]] = {}
        self._descriptions: dict[tuple[Location, str, bool], list[Finding]] = {}
        self._by_tag: list[Births] = [frozenset()]
        self._tags: dict[Births, int] = {frozenset(): 0}
        self._reported: set[Location] = set()

    def carried(self, operands: Iterable[Operand]) -> Births:
        return frozenset().union(*(self._by_tag[x.tag] for x in operands if x.kinds))

    def forward(self, call: Call, place: Callable[[], Place]) -> None:
        carried = self.carried(call.read)
        for birth in carried:
            birth.on_trial = False
        if carried and operators.is_inspection(call):
            self.inspect(carried, place())
        elif call.operation == operators.GRAD_SCALER_CHECK:
            # The scaler answers for what its scale did, and not for a loss that was already lost.
            for birth in carried:
                birth.repaired = True
            return
        for carrier in call.inputs:
            if carrier.tag and carrier.kinds and operators.is_repair(call, carrier):
                for birth in self.carried([carrier]):
                    birth.repaired |= not birth.backward or call.operation == "nan_to_num"
                carried -= self.carried([carrier])
        is_new = not call.given & Kinds.NAN if call.made & Kinds.NAN else bool(call.made and not call.given)
        if is_new and all(birth.may_be_mask for birth in carried):
            carried = self._forward_birth(call, place)
        elif is_new:
            self._let_nan_win(call, carried, place())
        self._tag(call, carried)

    def backward(self, call: Call, place: Callable[[], Place], step: Hashable) -> None:
        """In a pass from a finite loss. Only gradients hand a birth on, and not what the node saved."""
        gradients = [x for x in call.read if any(birth.backward for birth in self.carried([x]))]
        carried = frozenset(birth for birth in self.carried(gradients) if birth.backward)
        incoming = frozenset(birth for birth in carried if birth.step != step)
        if not call.made or any(operand.uninitialised for operand in call.read):
            carried = frozenset()
        elif not carried:
            carried = frozenset([self._add(call, place(), backward=True, counts=False)])
        elif incoming and call.operation != "add":  # The engine adds up the gradients of different nodes.
            carried = incoming
        elif call.made & Kinds.NAN and not any(x.kinds & Kinds.NAN for x in gradients):
            self._let_nan_win(call, carried, place())
        self._tag(call, carried)

    def follow(self, call: Call, consequence: Birth) -> None:
        """In a pass from a loss that is not finite, where nothing is news."""
        self._tag(call, frozenset([consequence]))

    def start_backward(self, roots: Iterable[Operand], place: Place) -> Birth | None:
        """None if the pass starts from finite values; otherwise what its gradients will carry."""
        if not (lost := [root for root in roots if root.kinds]):
            return None
        carried = self.carried(lost)
        for birth in carried:
            if birth.may_be_mask:
                _confirm(
                    birth,
                    Evidence("It is no mask: it reached the loss that is differentiated at", place.stack),
                )
        return Birth(None, backward=True, causes=carried)

    def keep_gradient(self, gradient: Operand, what: str, place: Place, on_trial: bool) -> None:
        for birth in self.carried([gradient]):
            if birth.backward and not birth.counts:
                birth.on_trial = on_trial
                _confirm(birth, Evidence(f"It reached {what}, {gradient}, in", place.stack))

    def has_open_gradients(self) -> bool:
        return any(birth.backward and not birth.counts for births in self._open.values() for birth in births)

    def end_backward(self) -> None:
        for births in self._open.values():
            births[:] = [birth for birth in births if birth.counts or not birth.backward]

    def inspect(self, births: Births, place: Place) -> None:
        for birth in births:
            birth.inspected_at.update(place.stack)
            self.inspect(birth.causes, place)

    def take_findings(self, failure: Failure | None) -> Iterator[Finding]:
        by_line: dict[Location, list[tuple[Finding, int]]] = {}
        for (location, _, _), births in self._open.items():
            for birth in births:
                if birth.finding and _stands(birth, failure):
                    by_line.setdefault(location, []).append((birth.finding, birth.occurrences))
        self._open = {}
        for location, found in by_line.items():
            if location not in self._reported:
                self._reported.add(location)
                first = min((finding for finding, _ in found), key=lambda finding: finding.rule != "nan")
                yield replace(first, count=sum(occurrences for _, occurrences in found))

    def _forward_birth(self, call: Call, place: Callable[[], Place]) -> Births:
        if uninitialised := [operand for operand in call.read if operand.uninitialised]:
            if all(operand.perhaps_filled for operand in uninitialised) and call.made & ~Kinds.MINUS_INF:
                self.unjudged.add(
                    f"{call.name} returned NaN or Inf at {place().location}, from a tensor that may still be "
                    "partly uninitialised"
                )
            return frozenset()
        if not all(operand.readable for operand in call.read):
            self.unjudged.add(f"{call.name} returned NaN or Inf, and its input cannot be read")
            return frozenset([Birth(None)])
        if operators.makes_mask(call):
            return frozenset()
        return frozenset(
            [self._add(call, place(), backward=False, counts=not operators.is_log_of_zero(call))]
        )

    def _add(self, call: Call, place: Place, *, backward: bool, counts: bool) -> Birth:
        key = (place.location, call.name, backward)
        births = self._open.setdefault(key, [])
        if len(births) >= _OPEN_PER_LINE:
            births[:] = [birth for birth in births if not birth.repaired]
        if len(births) >= _OPEN_PER_LINE:
            births[-1].occurrences += 1
            return births[-1]
        births.append(Birth(self._describe(call, place), place.step, backward, counts))
        return births[-1]

    def _describe(self, call: Call, place: Place) -> Finding:
        earlier = self._descriptions.setdefault((place.location, call.name, bool(call.made & Kinds.NAN)), [])
        if len(earlier) < _DESCRIBED_PER_LINE:
            earlier.append(describe(call, place))
        return earlier[-1]

    def _let_nan_win(self, call: Call, carried: Births, place: Place) -> None:
        """One Python call or node may take several operators, as `0 / x` does: only its result counts."""
        for birth in carried:
            if birth.finding and birth.finding.rule != "nan" and birth.step == place.step:
                birth.finding = self._describe(call, place)

    def _tag(self, call: Call, births: Births) -> None:
        for output in call.outputs:
            kept = self._by_tag[0 if output.covers_storage else output.tag]
            carried = kept | births if output.kinds else kept
            if carried not in self._tags:
                self._tags[carried] = len(self._by_tag)
                self._by_tag.append(carried)
            if output.readable and self._tags[carried] != output.tag:
                output.set_tag(self._tags[carried])


def _confirm(birth: Birth, evidence: Evidence) -> None:
    birth.counts = True
    if birth.finding:
        birth.finding = replace(birth.finding, evidence=(*birth.finding.evidence, evidence))


def _stands(birth: Birth, failure: Failure | None) -> bool:
    if birth.repaired or birth.on_trial or not birth.counts:
        return False
    if not birth.inspected_at:
        return True
    # A test that looked for NaN, and failed since it found some, wants to know where it came from.
    return failure is not None and (
        failure.mentions_non_finite or any((at.path, at.line) in failure.lines for at in birth.inspected_at)
    )
