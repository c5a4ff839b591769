"""The Z3 translation agrees with Python's own arithmetic."""

import math
import random
from fractions import Fraction

import pytest
import z3

from pytest_gpucheck.checks.guards import python_text
from pytest_gpucheck.checks.guards.proving import encoding
from pytest_gpucheck.checks.guards.terms import LEAVES, Table, cone, evaluate

NAMES = ["a", "b", "x"]
# Forms that Z3 must compute exactly, given the variables.
EXACT = [
    *("({i} + {i})", "({i} - {i})", "({i} * {i})", "({i} // {i})", "({i} % {i})", "(-{i})", "(~{i})"),
    *("abs({i})", "min({i}, {i})", "max({i}, {i}, {k})", "({i} ** 2)", "(2 ** ({i} % 9))"),
    *("({i} << ({i} % 5))", "({i} >> ({i} % 5))", "({i} & {k})", "({k} | {i})", "({i} ^ {k})"),
    *("round({i}, -1)", "round({i}, 1)", "({i} if {c} else {i})", "({i} and {i})", "({i} or {i})"),
    *("({c} + {i})", "int({i} / {i})", "math.floor({i} / {i})", "math.ceil({i} / {i})"),
    *("({k} * a * {i} // (a * {k}))", "(a * b * {i} % ({k} * b * {i}))"),
    *("round({i} / 2)", "round({i} * 0.25)", "int({i} // 0.2)", "int({i} * 1.5 % 4)", "int({i} // 1.5)"),
]
# Forms that Z3 knows by facts, which must admit Python's result.
BOUNDED = [
    *("({i} & {i})", "({i} | {i})", "({i} ^ {i})", "({i} ** ({i} % 12))", "int({f})", "round({f})"),
    *("math.floor({f})", "math.ceil({f})"),
]
FLOATS = [
    *("({f} + {f})", "({f} - {i})", "({f} * {f})", "({i} * {f})", "({i} / {i})", "({f} / {f})"),
    *("({f} // {f})", "({i} % {f})", "({f} % {i})", "(-{f})", "abs({f})", "float({i})", "min({f}, {f})"),
    *("round({f}, 1)", "round({f}, -1)", "math.sqrt({f})", "math.log2({i})", "(abs({f}) ** 0.5)"),
    *("math.sin({f})", "math.tanh({f})", "math.acos({f})", "({f} if {c} else {f})"),
]
CONDITIONS = [
    "({i} < {i})",
    "({i} == {i})",
    "({i} <= {i} != {i})",
    "(not {i})",
    "({c} and {c})",
    "({c} or {c})",
]


def random_text(generator, kind, depth, exact):
    if kind == "k" or (depth == 0 and kind == "i" and generator.random() < 0.3):
        return f"({generator.randint(-20, 20)})"
    if depth == 0:
        return generator.choice(
            {"i": "ab", "f": ["x", "0.1", "(-2.5)", "0.7", "3.0"], "c": ["(a > b)"]}[kind]
        )
    forms = {"i": EXACT if exact else EXACT + 3 * BOUNDED, "f": FLOATS, "c": CONDITIONS}[kind]
    head, *holes = generator.choice(forms).split("{")
    parts = (random_text(generator, hole[0], generator.randrange(depth), exact) + hole[2:] for hole in holes)
    return head + "".join(parts)


def parsed(text):
    table = Table()
    root = python_text.parse(text, table, {name: table.add("var", i) for i, name in enumerate(NAMES)})
    return table.terms, root


def in_python(text, values):
    try:
        return eval(text, {"math": math, **dict(zip(NAMES, values, strict=True))})
    except (ZeroDivisionError, ValueError):
        return None


def in_z3(terms, root, values, reach):
    """The encoding over variables, and a solver in which they have the given values."""
    variables = [encoding.variable(name, "float" if name == "x" else "int", reach) for name in NAMES]
    done = {}
    for position in cone(terms, [root]):
        operation, *operands = terms[position]
        if operation == "var":
            done[position] = variables[operands[0]]
        elif operation in LEAVES:
            done[position] = encoding.constant(float(operands[0]) if operation == "float" else operands[0])
        else:
            done[position] = encoding.apply(operation, [done[operand] for operand in operands])
    solver = z3.Solver()
    solver.add([v.expr == encoding.constant(n).expr for v, n in zip(variables, values, strict=True)])
    solver.add(*done[root].facts)
    return done, solver


def examples(seed, exact, count):
    generator = random.Random(seed)
    for _ in range(count):
        text = random_text(generator, generator.choice("iic" if exact else "iff"), 3, exact)
        scale = generator.choice([4, 40, 40, 1000] if exact else [4, 40, 2**31, 2**55])
        values = [
            generator.randint(-scale, scale),
            generator.randint(-40, 40),
            generator.randint(-99, 99) / 10,
        ]
        yield text, values, generator.choice([None, max(scale, 40)])


@pytest.mark.parametrize("seed", range(4))
def test_integer_arithmetic_is_exact(seed):
    for text, values, reach in examples(seed, exact=True, count=150):
        terms, root = parsed(text)
        expected = in_python(text, values)
        done, solver = in_z3(terms, root, values, reach)
        defined = z3.And(*done[root].defined)
        agrees = z3.Not(defined) if expected is None else z3.And(defined, done[root].expr == expected)
        assert solver.check(agrees) == z3.sat, (text, values)
        assert solver.check(z3.Not(agrees)) == z3.unsat, (text, values)


@pytest.mark.parametrize("seed", range(4))
def test_facts_admit_every_value_that_python_computes(seed):
    for text, values, reach in examples(seed, exact=False, count=150):
        if (expected := in_python(text, values)) is None:
            continue
        terms, root = parsed(text)
        done, solver = in_z3(terms, root, values, reach)
        results = evaluate(terms, list(done), values)
        assert results[root] == expected, (text, values)
        solver.add(*done[root].defined)
        for position, value in done.items():
            if results[position] is not None:
                assert not value.grid or abs(Fraction(results[position])) <= value.grid.reach, (text, values)
                solver.add(value.expr == encoding.constant(results[position]).expr)
        assert solver.check() == z3.sat, (text, values)


def test_rounded_values_are_tightly_bounded():
    terms, root = parsed("a * 0.1 + x")
    done, solver = in_z3(terms, root, [3, 0, 0.7], None)
    assert solver.check(z3.Abs(done[root].expr - 1) > 1e-15) == z3.unsat


def test_text_of_a_term_means_the_same():
    for text, values, _ in examples(0, exact=False, count=500):
        shown = python_text.show(*parsed(text), NAMES)
        if "..." not in shown:
            assert in_python(shown, values) == in_python(text, values), (text, shown)
