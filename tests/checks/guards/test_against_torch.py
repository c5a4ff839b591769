"""Verdicts on random branches, held against what the compiled code really does at other sizes."""

import math
import random

import pytest
import torch

from pytest_gpucheck.checks.guards.proving.prover import decide
from pytest_gpucheck.checks.guards.recording.recorder import Recorder

pytestmark = pytest.mark.gpucheck_ignore("unsound-guard")

FORMS = [
    *("({a} + {k})", "({a} - {b})", "({k} - {a})", "({a} * {k})", "(-{a})", "abs({a})", "({a} * n)"),
    *("({a} // {k})", "({a} // {k})", "({a} % {k})", "({a} // n)", "min({a}, {b})", "max({a}, {k})"),
    *("({a} & {k})", "({a} | {k})", "({a} ^ {k})", "({a} << 2)", "({a} >> 1)", "round({a}, -1)"),
    *("int({a} / {k})", "math.ceil({a} / {k})", "math.floor({a} * {f})", "round({a} / {k})"),
    *("int({a} * {f} * {k})", "int({a} // {f})", "int({a} / {k} % 2)", "int(math.sqrt(abs({a})))"),
]


def expression(generator, depth):
    if depth == 0:
        return "n"
    return generator.choice(FORMS).format(
        a=expression(generator, depth - 1),
        b=expression(generator, generator.randrange(depth)),
        k=generator.choice([2, 3, 4, 5, 8, 12, -2, -3, -4]),
        f=generator.choice([0.1, 0.25, 0.7, 1.5]),
    )


def branching_function(seed):
    generator = random.Random(seed)
    value, traced = expression(generator, generator.randint(1, 3)), generator.randint(5, 60)
    bound = eval(value, {"math": math, "n": traced}) + generator.randint(-3, 3)
    condition = f"{value} {generator.choice(['<', '>=', '!=', '=='])} {bound}"
    scope = {"math": math}
    exec(f"def fn(x):\n n = x.size(0)\n return x + 1 if {condition} else x - 1", scope)
    return scope["fn"], condition, traced


def check_seed(seed, graphs):
    """Returns the verdict's outcome, having confirmed it."""
    fn, condition, traced = branching_function(seed)
    torch.compiler.reset()  # In torch 2.11, functions made by exec share one limit of recompiles.
    compiled = torch.compile(fn, backend="eager", dynamic=True, fullgraph=True)
    graphs.clear()
    try:
        compiled(torch.zeros(traced))
    except Exception:
        return "torch cannot compile it"
    (graph,) = graphs
    verdict = decide(graph.obligation.problem, seconds=2)

    def goes_wrong(size):
        x = torch.zeros(size)
        return not torch.equal(compiled(x), fn(x))

    with torch.compiler.set_stance("eager_on_recompile"):
        wrong = [size for size in range(2, 150) if goes_wrong(size)]
        if verdict.outcome == "unsound" and not wrong and verdict.values[0] < 2**24:
            assert goes_wrong(verdict.values[0]), condition
        elif wrong:
            assert (verdict.outcome, verdict.values) == ("unsound", wrong[:1]), condition
    return verdict.outcome


@pytest.fixture
def graphs():
    delivered, complaints = [], []
    recorder = Recorder(delivered.append, complaints.append)
    recorder.start()
    yield delivered
    recorder.stop()
    torch.compiler.reset()
    assert (complaints, recorder.broken) == ([], "")


def test_verdicts_match_the_compiled_code(graphs):
    outcomes = [check_seed(seed, graphs) for seed in range(60)]
    assert outcomes.count("proved") >= 40
    assert "unsound" in outcomes
