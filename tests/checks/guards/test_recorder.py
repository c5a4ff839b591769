"""The recorder: SymPy's forms keep their meaning, and what torch compiles stays the same."""

import collections
import copy
import itertools
import linecache

import pytest
import sympy
import torch
from torch.export import Dim, export
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import functions as f

from pytest_gpucheck.checks.guards.obligation import as_user_writes
from pytest_gpucheck.checks.guards.recording import hooks
from pytest_gpucheck.checks.guards.recording.recorder import Recorder
from pytest_gpucheck.checks.guards.recording.sympy_forms import SympyForms
from pytest_gpucheck.checks.guards.recording.trace import Trace
from pytest_gpucheck.checks.guards.terms import Table, Unsupported, evaluate, variables_in

pytestmark = pytest.mark.gpucheck_ignore("unsound-guard")

a, b = sympy.symbols("a b", integer=True)
QUOTIENT = f.IntTrueDiv(a, b)
FORMS = [
    (a**3 - 2 * a * b + 1, lambda a, b: a**3 - 2 * a * b + 1),
    (sympy.floor(a / 3 + sympy.Rational(2, 3)), lambda a, b: (a + 2) // 3),
    (sympy.ceiling(a / b**2), lambda a, b: -(-a // b**2)),
    (sympy.Eq(a / 49 * b, 1), lambda a, b: a * b == 49),
    (f.FloorDiv(a, b) + f.PythonMod(a, b) * sympy.Mod(a, b), lambda a, b: a // b + (a % b) ** 2),
    (f.ModularIndexing(a, 2, 5), lambda a, b: a // 2 % 5),
    (f.Max(a, b, 1) - f.Min(a, b) * sympy.Abs(b), lambda a, b: max(a, b, 1) - min(a, b) * abs(b)),
    (f.TruncToInt(QUOTIENT), lambda a, b: int(a / b)),
    (f.TruncToFloat(QUOTIENT), lambda a, b: float(int(a / b))),
    (f.RoundToInt(QUOTIENT), lambda a, b: round(a / b)),
    (f.RoundDecimal(QUOTIENT, 1), lambda a, b: round(a / b, 1)),
    (f.CeilToInt(QUOTIENT) * f.FloorToInt(QUOTIENT), lambda a, b: -(-a // b) * (a // b)),
    (f.FloatTrueDiv(sympy.Float(0.1) * f.ToFloat(a), f.ToFloat(b)), lambda a, b: 0.1 * a / b),
    (f.BitwiseFn_bitwise_and(a, b) - f.BitwiseFn_bitwise_or(a, 6), lambda a, b: (a & b) - (a | 6)),
    (f.PowByNatural(a, sympy.Abs(b)), lambda a, b: a ** abs(b)),
    (sympy.Piecewise((a, a > b), (b, b > 2), (0, True)), lambda a, b: a if a > b else b if b > 2 else 0),
    (sympy.Xor(a > 0, b <= 2, sympy.Ne(a, b)), lambda a, b: (a > 0) ^ (b <= 2) ^ (a != b)),
    (~((a >= 0) & (b < 3)) | sympy.Eq(a, 7), lambda a, b: not (a >= 0 and b < 3) or a == 7),
]


def translated(expression):
    table = Table()
    return table.terms, SympyForms(table, lambda symbol: table.add("var", [a, b].index(symbol))).term(
        expression
    )


@pytest.mark.parametrize(("expression", "meaning"), FORMS, ids=[str(form) for form, _ in FORMS])
def test_sympy_form_keeps_its_meaning(expression, meaning):
    terms, root = translated(expression)
    for values in itertools.product([-49, -7, -1, 0, 1, 5, 7, 49], [-7, -2, 1, 2, 7]):
        assert evaluate(terms, range(len(terms)), values)[root] == meaning(*values), values


def test_unknown_sympy_form_is_named():
    with pytest.raises(Unsupported, match="gamma"):
        translated(sympy.gamma(a))


class Model(torch.nn.Module):
    def forward(self, x):
        n = x.size(0)
        y = x.new_ones(round(n, -1)).sum() + x[n // 2 :].view(-1).sum() * (n // 0.5)
        return y if n % 3 == 1 else -y


def what_is_compiled():
    torch.compiler.reset()
    x, graphs = torch.randn(40, 3), []
    torch.compile(Model(), backend=lambda graph, _: graphs.append(graph.code) or graph, dynamic=True)(x)
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(Model.forward)
    guards = [part for part in entry.guard_manager.code_parts if ".size()" in part]
    program = export(Model(), (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    copy.deepcopy(program)
    places = [str(guard.sloc) for guard in hooks.exported.shape_env_of(program).guards]
    return graphs, guards, program.graph_module.code, program._guards_code, places


@pytest.fixture
def watched():
    """A recorder that has not started, its graphs and its complaints."""
    graphs, complaints = [], []
    recorder = Recorder(graphs.append, complaints.append)
    yield recorder, graphs, complaints
    recorder.stop()
    torch.compiler.reset()


def test_recording_changes_nothing_and_is_undone(watched):
    recorder, graphs, complaints = watched
    plain, add = what_is_compiled(), SymNode.add
    recorder.start()
    assert what_is_compiled() == plain
    assert ([graph.obligation.kind for graph in graphs], complaints) == (["compile", "export"], [])
    recorder.stop()
    assert SymNode.add is add


def test_fault_of_the_recorder_does_not_reach_the_program(watched, monkeypatch):
    recorder, _, complaints = watched
    monkeypatch.setattr(Trace, "operation", lambda *_: 1 / 0)
    recorder.start()
    assert torch.compile(lambda x: x[1:] + 1, backend="eager", dynamic=True)(torch.ones(3)).tolist() == [2, 2]
    assert "a fault in gpucheck's guard recorder" in complaints[0]


def test_torch_that_lacks_a_hook_is_named(watched, monkeypatch):
    recorder, add = watched[0], SymNode.add
    monkeypatch.delattr(SymNode, "expect_true")
    recorder.start()
    assert "does not support this version of torch" in recorder.broken
    assert "expect_true" in recorder.broken
    assert SymNode.add is add


@torch.library.custom_op("gpucheck_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x[: len(x) // 2].clone()


@halved.register_fake
def _(x):
    if x.size(0) % 2 == 0:  # In a custom operator.
        return x.new_empty(x.size(0) // 2)
    raise AssertionError


class Operators(torch.nn.Module):
    def forward(self, x, y):
        x = x.unfold(0, 5, 1)  # In one of torch's operators.
        y = y.unfold(0, 7, 1)  # In the next one.
        return halved(x), y


def test_decisions_inside_operators_get_the_line_of_each_call(watched):
    recorder, graphs, _ = watched
    recorder.start()
    export(Operators(), (torch.ones(40), torch.ones(70)), dynamic_shapes=({0: Dim.DYNAMIC},) * 2)
    obligation = graphs[0].obligation
    inputs_by_comment = collections.defaultdict(set)
    for goal in obligation.goals:
        for file, line, _ in obligation.stacks[goal.stack][:1]:
            names = [obligation.names[i] for i in variables_in(obligation.problem.terms, [goal.condition])]
            comment = linecache.getline(file, line).partition("# ")[2].strip()
            inputs_by_comment[comment].update(map(as_user_writes, names))
    assert inputs_by_comment["In one of torch's operators."] == {"x.size(0)"}
    assert inputs_by_comment["In the next one."] == {"y.size(0)"}
    assert inputs_by_comment["In a custom operator."] == {"x.size(0)"}
