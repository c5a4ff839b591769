"""The claim that a function compiles once for a range of sizes: the range must imply the guards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_gpucheck.checks.guards.graphs import Input
from pytest_gpucheck.checks.guards.obligation import LARGEST_SIZE, Obligation, Problem, as_user_writes
from pytest_gpucheck.checks.guards.terms import Table, Unsupported, variables_in

MARKER = "gpucheck_compiles_once"


class BadClaim(Exception):
    """The message says what is wrong with a marker."""


@dataclass(frozen=True)
class Claim:
    """The named inputs have one size along `dim`, which may be anything in the range."""

    inputs: tuple[str, ...]
    dim: int
    lowest: int
    highest: int

    @classmethod
    def of(cls, names: Sequence[Any], options: Mapping[str, Any]) -> Claim:
        values = {"dim": 0, "min": 2, "max": None, **options}
        if unknown := set(values) - {"dim", "min", "max"}:
            raise BadClaim(f"unknown argument '{min(unknown)}'")
        if not names or not all(isinstance(name, str) for name in names):
            raise BadClaim("first name the compiled function's inputs that vary, such as 'x'")
        if wrong := [key for key, value in values.items() if type(value) is not int]:
            raise BadClaim(f"{wrong[0]} must be an integer, not {values[wrong[0]]!r}")
        if not 0 <= values["min"] < values["max"] <= LARGEST_SIZE:
            raise BadClaim(f"expected 0 <= min < max <= {LARGEST_SIZE}")
        return cls(tuple(names), values["dim"], values["min"], values["max"])


@dataclass(frozen=True)
class Varied:
    """One number that a claim varies."""

    claim: Claim
    input: Input
    dim: int | None

    @property
    def source(self) -> str:
        return self.input.source if self.dim is None else f"{self.input.source}.size()[{self.dim}]"

    @property
    def traced(self) -> Any:
        return self.input.value if self.dim is None else self.input.sizes[self.dim]

    def __str__(self) -> str:
        return f"every {as_user_writes(self.source)} from {self.claim.lowest} to {self.claim.highest}"


def match(claims: Sequence[Claim], inputs: Sequence[Input]) -> list[Varied]:
    """Empty unless the graph takes every input that is named."""
    varied = []
    for claim in claims:
        for name in claim.inputs:
            exact = (i for i in inputs if as_user_writes(i.source) == name)
            keyed = (i for i in inputs if i.source.endswith(f"[{name!r}]"))  # Passed on in **kwargs.
            if not (found := next(exact, None) or next(keyed, None)):
                return []
            rank = len(found.sizes)
            if found.is_tensor and not -rank <= claim.dim < rank:
                raise BadClaim(f"{name} has no dim {claim.dim}: its shape is {tuple(found.sizes)}")
            varied.append(Varied(claim, found, claim.dim % rank if found.is_tensor else None))
    return varied


def obligation_of(varied: Sequence[Varied], compiled: Obligation) -> Obligation:
    """Every number that is not varied keeps its traced value, and tensors keep their layout."""
    if compiled.unread:
        raise Unsupported(compiled.unread)
    table, variables = Table(), list(compiled.problem.variables)
    for term in compiled.problem.terms:
        table.add(*term)
    numbers = {name: number for number, name in enumerate(compiled.names)}
    terms = {name: table.add("var", number) for name, number in numbers.items()}

    premises, leaders, meanings = [], dict[Claim, int](), dict[str, int]()
    for one in varied:
        position, claim = terms[one.source], one.claim
        variables[numbers[one.source]] = variables[numbers[one.source]]._replace(traced=claim.lowest)
        meanings[one.source] = leaders.setdefault(claim, position)
        premises.append(table.add("ge", position, table.constant(claim.lowest)))
        premises.append(table.add("le", position, table.constant(claim.highest)))
    for tensor in {one.input.source: one.input for one in varied if one.input.is_tensor}.values():
        dims = [one.dim for one in varied if one.input is tensor]
        meanings.update(_strides(tensor, dims, table, terms))
    for name, variable in zip(compiled.names, variables, strict=True):
        if name in meanings:
            premises.append(table.add("eq", terms[name], meanings[name]))
        elif variable.traced is not None:
            premises.append(table.add("eq", terms[name], table.constant(variable.traced)))

    # The claim says nothing about the tensor that an input is a view of.
    bases = {number for name, number in numbers.items() if "._base." in name}
    guards = [g for g in compiled.guards if bases.isdisjoint(variables_in(table.terms, [g[0]]))]
    goal = table.chain("and", [table.constant(True), *(position for position, _ in guards)])
    problem = Problem(variables, table.terms, premises, [goal])
    first_of_each = {one.claim: one for one in reversed(varied)}.values()
    return replace(
        compiled,
        kind="once",
        problem=problem,
        guards=guards,
        claim=" and ".join(map(str, reversed(first_of_each))),
        varied=[numbers[one.source] for one in varied],
    )


def _strides(
    tensor: Input, dims: Sequence[int | None], table: Table, terms: Mapping[str, int]
) -> dict[str, int]:
    sizes, strides = tensor.sizes, tensor.strides
    if None in strides or not strides:  # Of sizes that are not known while tracing.
        order = list(reversed(range(len(sizes))))
    else:
        order = sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] != 1, -dim))
        covered, dense = 1, True
        for dim in order:
            dense, covered = dense and strides[dim] == covered, covered * (sizes[dim] or 1)
        if not dense:
            if set(dims) == {order[-1]}:
                return {}
            raise Unsupported(
                f"the strides that {as_user_writes(tensor.source)}, a slice, has at other sizes"
            )
    meanings, product = {}, table.constant(1)
    for dim in order:
        meanings[f"{tensor.source}.stride()[{dim}]"] = product
        size = terms.get(f"{tensor.source}.size()[{dim}]")
        product = table.add("mul", product, table.constant(sizes[dim]) if size is None else size)
    return meanings
