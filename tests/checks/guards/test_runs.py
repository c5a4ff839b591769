"""What a user sees of the guards check in whole runs of pytest."""

import subprocess
import sys

import pytest
from harness import run_pytest

GUARDS = ("--gpucheck", "--gpucheck-checks=guards")
PROGRAMS = """
import pytest
import torch

def tiles(x):
    return x + 1 if -(x.size(0) // 2 // -4) > 2 else x

def run(fn, **options):
    torch.compiler.reset()
    torch.compile(fn, backend="eager", dynamic=True, **options)(torch.randn(30))

def test_unsound():
    run(tiles)

def test_unsound_again():
    run(tiles)

def test_sound():
    run(lambda x: x[1:] * 2)

def test_guards_filtered_out():
    run(lambda x: x * 2, options={"guard_filter_fn": lambda guards: [False] * len(guards)})

@pytest.mark.xfail
def test_known():
    run(tiles)
    assert False

@pytest.mark.gpucheck_compiles_once("x", max=64)
def test_graph_break():
    def fn(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y[1:] + 1
    run(fn)

def test_backend_loads_from_its_cache():
    def backend(graph, inputs):
        torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] += 1  # As Inductor counts it.
        return graph
    torch.compile(lambda x: x[2:] * 3, backend=backend, dynamic=True)(torch.randn(30))

def test_backend_decides_late():
    def backend(graph, inputs):
        size = next(value for value in inputs if isinstance(value, torch.SymInt))
        return lambda *arguments: (bool(size > 20), graph(*arguments))[1]
    torch.compile(lambda x: x[3:] * 4, backend=backend, dynamic=True)(torch.randn(30))
"""
ON_IMPORT = """
import torch

def fn(x):
    return x + 1 if (x.size(0) / 4) % 1 == 0 else x

torch.compile(fn, backend="eager", dynamic=True)(torch.randn(40))

def test_first():
    pass
"""
MARKED = """
import pytest
import torch

once = pytest.mark.gpucheck_compiles_once

def fn(x):
    return x + 1 if x.size(0) > 100 and (x.size(0) / 4) % 1 == 0 else x

@once("x", min=101, max=200)
def test_holds():
    torch.compile(fn, backend="eager", dynamic=True)(torch.randn(120))

@once("x", max=200)
def test_fails():
    torch.compile(fn, backend="eager", dynamic=True)(torch.randn(8))

@once("x", max=200)
def test_skips():
    pytest.skip()

@once("x", min=9, max=3)
def test_empty_range():
    pass

@once("x", maximum=3)
def test_unknown_argument():
    pass
"""


def test_late_findings_under_xdist_then_last_failed(tmp_path):
    (tmp_path / "test_a.py").write_text(PROGRAMS)
    (tmp_path / "test_b.py").write_text(ON_IMPORT)
    failing = {"test_a.py::test_unsound", "test_a.py::test_unsound_again", "test_b.py::test_first"}

    first = run_pytest(tmp_path, *GUARDS, "-pcacheprovider", "-n1")
    assert first.exit_code == 1
    assert {test for test, outcome in first.outcomes.items() if outcome == "failed"} == failing
    assert first.unchecked("test_guards_filtered_out") == ["guard_filter_fn removed the shape guards"]
    assert "another was compiled at test_a.py:33" in first.unchecked("test_graph_break")[0]
    assert "from its cache" in first.unchecked("test_backend_loads_from_its_cache")[0]
    assert "after it had fixed the guards" in first.unchecked("test_backend_decides_late")[0]
    assert "guards: 10 dynamic graphs: 5 proved, 4 unsound, 1 undecided" in first.output
    assert "from pytest's cache" not in first.output

    second = run_pytest(tmp_path, *GUARDS, "-pcacheprovider", "--lf")
    assert second.outcomes == dict.fromkeys(failing, "failed")
    assert "2 verdicts from pytest's cache" in second.output


def test_marker_works_without_the_flag(tmp_path):
    (tmp_path / "test_a.py").write_text(MARKED)
    outcome = run_pytest(tmp_path)
    assert outcome.outcomes == {
        "test_a.py::test_holds": "passed",
        "test_a.py::test_fails": "failed",
        "test_a.py::test_skips": "skipped",
        "test_a.py::test_empty_range": "failed",
        "test_a.py::test_unknown_argument": "failed",
    }
    assert [finding["message"] for finding in outcome.findings()] == [
        "test_a.py:8 makes x.size(0) = 101 compile again; "
        "expected one graph for every x.size(0) from 2 to 200"
    ]
    assert "expected 0 <= min < max" in outcome.output
    assert "unknown argument 'maximum'" in outcome.output


def test_run_that_compiles_nothing_imports_nothing_heavy(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import sys\n"
        "def pytest_unconfigure():\n"
        "    print('loaded:', {'torch._dynamo', 'sympy', 'z3'} & set(sys.modules))\n"
    )
    (tmp_path / "test_a.py").write_text("import torch\ndef test_a():\n    assert torch.ones(2).sum() == 2\n")
    outcome = run_pytest(tmp_path, *GUARDS)
    assert (outcome.exit_code, "loaded: set()" in outcome.output) == (0, True)


@pytest.mark.parametrize("value", ["0", "nan", "soon"])
def test_bad_budget_is_refused(tmp_path, value):
    command = [sys.executable, "-m", "pytest", *GUARDS, "-o", f"gpucheck_guards_seconds={value}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "gpucheck_guards_seconds" in done.stderr
    assert "Traceback" not in done.stderr
