"""The plugin's core, driven by a small check of a project's own."""

import pytest
from harness import run_pytest

CONFTEST = """
import pytest
from pytest_gpucheck import Check, Finding, Rule

CALLS = []

class Todo(Check):
    name = "todo"
    rules = (Rule("todo-call", "todo() was called"),)

    def after_phase(self, test, phase):
        if "crash" in test.nodeid:
            raise KeyError("ours")
        while CALLS:
            location = self.run.sources.locate(*CALLS.pop())
            yield Finding("todo-call", f"{location} is unfinished", location, fix="finish it")

@pytest.hookimpl(optionalhook=True)
def pytest_gpucheck_checks():
    return [Todo]

@pytest.fixture
def todo():
    import sys
    return lambda: CALLS.append((sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno))
"""
TESTS = """\
import sys

def test_finding(todo):
    todo()

def test_own_failure(todo):
    todo()
    assert 1 == 2

def test_crash():
    pass

def test_clean():
    assert "torch" not in sys.modules
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/conftest.py").write_text(CONFTEST)
    (tmp_path / "sub/test_it.py").write_text(TESTS)
    return tmp_path


@pytest.mark.parametrize("workers", ["0", "2"])
def test_findings_fail_tests_and_faults_do_not(project, workers):
    run = run_pytest(project, "--gpucheck", "--gpucheck-checks=todo", "-n", workers)
    assert run.outcomes == {
        "test_it.py::test_finding": "failed",
        "test_it.py::test_own_failure": "failed",
        "test_it.py::test_crash": "passed",
        "test_it.py::test_clean": "passed",
    }
    assert [(f["path"], f["line"]) for f in run.findings()] == [("sub/test_it.py", 4), ("sub/test_it.py", 7)]
    assert "assert 1 == 2" in run.output and "Fix: finish it" in run.output
    assert "a fault in gpucheck's todo check" in run.unchecked("test_crash")[0]
    assert "3 tests checked, 1 not checked, 2 errors" in run.output


def test_off_by_default(project):
    run = run_pytest(project, "-k", "finding or clean")
    assert run.exit_code == 0
    assert "= gpucheck =" not in run.output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--gpucheck-checks=tood", "unknown check 'tood'. Did you mean 'todo'?"),
        ("--gpucheck-device=gpu", "--gpucheck-device: unknown device 'gpu'"),
        ("-ogpucheck_sim_memory=lots", "gpucheck_sim_memory: 'lots' is not a size"),
        ("-ogpucheck_sim_devices=0", "gpucheck_sim_devices: 0 is not between 1 and 8"),
    ],
)
def test_bad_value_gets_one_message(project, argument, message):
    run = run_pytest(project, "--gpucheck", "--gpucheck-checks=todo", argument)
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output and "Traceback" not in run.output
