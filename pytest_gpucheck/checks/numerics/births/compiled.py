"""Makes each compiled region one call: its kernels bypass the dispatcher. What is compiled stays the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from pytest_gpucheck.checks.numerics.births import native, operators
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand, union
from pytest_gpucheck.checks.numerics.births.causes import COMPILED_REGION
from pytest_gpucheck.checks.numerics.births.ledger import Ledger
from pytest_gpucheck.checks.numerics.births.wording import Place
from pytest_gpucheck.instrument.dynamo import never_compiled


@dataclass(frozen=True)
class Region:
    literals: Kinds  # The non-finite constants in its graph.
    handles_non_finite: bool
    allocates: bool

    @classmethod
    def of(cls, graph: torch.fx.Graph) -> Region:
        numbers: list[Any] = []
        for node in graph.nodes:
            torch.fx.node.map_aggregate((node.args, node.kwargs), numbers.append)
        names = {getattr(node.target, "__name__", str(node.target)).strip("_") for node in graph.nodes}
        return cls(
            union(Kinds.of_number(number) for number in numbers if isinstance(number, float)),
            bool(names & operators.REPAIRS_OR_INSPECTS),
            any("empty" in name for name in names),
        )

    def judge(
        self, inputs: list[Operand], outputs: list[Operand], ledger: Ledger, place: Callable[[], Place]
    ) -> None:
        # -Inf may be a mask. A mask may become NaN inside, so only a NaN constant explains NaN.
        carried = union(x.kinds for x in inputs if ledger.carried([x]))
        harmless = (Kinds.MINUS_INF | self.literals) & ~carried
        suspects = tuple(x for x in outputs if x.kinds & ~harmless)
        if not suspects and self.handles_non_finite:
            for birth in ledger.carried(inputs):
                birth.repaired = True
        elif suspects and self.allocates:
            if union(x.kinds for x in suspects) & ~union(x.kinds for x in inputs):
                ledger.unjudged.add(
                    "a compiled region returned NaN or Inf, which may be from its torch.empty"
                )
        elif suspects:
            named = tuple(replace(x, name="input", position=index) for index, x in enumerate(inputs))
            ledger.forward(Call(COMPILED_REGION, named, suspects), place)


class CompiledRegions:
    """Wraps each graph last of all, where Dynamo stores it for the bytecode that it has written."""

    def __init__(
        self, guard: Callable[..., Any], judge: Callable[[Region, list[Operand], list[Operand]], None]
    ) -> None:
        self.enabled = False
        self._guard = guard
        self._judge = judge

    def install_global(self, original: Any, graph: Any, name: str, value: Any) -> None:
        if name.startswith("__compiled_fn") and (region := self._guard(Region.of, graph.graph)):
            value = self._watched(value, region)
        original(graph, name, value)

    def _watched(self, compiled: Callable[..., Any], region: Region) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run_region(*arguments: Any, **named: Any) -> Any:
            __tracebackhide__ = True
            if not self.enabled:
                return compiled(*arguments, **named)
            inputs = self._guard(native.operands_in, arguments)
            native.module().pause(1)
            try:
                result = compiled(*arguments, **named)
            finally:
                native.module().pause(-1)
            if inputs is not None:
                self._guard(self._after, region, inputs, arguments, result)
            return result

        return never_compiled(run_region)

    def _after(self, region: Region, before: list[Operand], arguments: Any, result: Any) -> None:
        outputs = native.operands_in(result)
        after = native.operands_in(arguments)
        if len(after) == len(before):
            outputs += [new for old, new in zip(before, after, strict=True) if new.kinds & ~old.kinds]
        self._judge(region, before, outputs)
