"""Severities, comments, markers and ini patterns."""

import pytest
from projects import XDIST, ToyProject, named, silenced

from pytest_gpucheck.policy.suppressions import parse_ini_line

LIBRARY = """
import toy

def produce():
    return toy.here()  # gpucheck: ignore[toy-bug] the producer is idle

def vendored():
    inner()

def inner():
    toy.bug()

def mended():
    pass  # gpucheck: ignore[toy-bug] long gone
"""
TESTS = """
import pytest
import library
import toy

def test_same_line():
    toy.bug()  # gpucheck: ignore[toy-bug] benign

def test_line_above():
    # gpucheck: ignore
    toy.bug()

def test_end_of_statement():
    toy.bug(
        count=2,
    )  # GPUcheck: ignore[Toy-Smell, Toy-Bug]

def test_other_line_of_the_pair():
    toy.bug(earlier=library.produce())

def test_late():
    toy.late_bug()  # gpucheck: ignore[toy-bug]

def test_ini_function():
    library.vendored()

@pytest.mark.parametrize("size", [1, 2])
def test_ini_test(size):
    toy.bug()

@pytest.mark.gpucheck_ignore("toy-bug", reason="see the tracker")
class TestMarked:
    def test_marker(self):
        toy.bug()

    def test_marker_late(self):
        toy.late_bug()

    def test_shares_the_marker(self):
        pass

    def test_enforced(self):
        toy.bug(enforced=True)  # gpucheck: ignore

@pytest.mark.gpucheck_ignore(reason="idle")
def test_idle_marker():
    pass

def test_wrong_rule():
    toy.bug()  # gpucheck: ignore[toy-smell]

def test_misspelt_rule():
    toy.bug()  # gpucheck: ignore[toy-bgu]

def test_string():
    toy.bug(message="# gpucheck: ignore")

def test_trailing_comment_above():
    size = 1  # gpucheck: ignore[toy-bug]
    toy.bug()

def test_same_helper_by_another_way():
    library.inner()
"""
INI = """
gpucheck_ignore =
    toy-bug library.py::vendored  # not ours
    toy test_it.py::test_ini_test[1]
    all nowhere/  # moved away
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = ToyProject(tmp_path_factory.mktemp("suppressions"), TESTS)
    project.write("library.py", LIBRARY)
    project.configure(INI)
    return project


@pytest.fixture(scope="module", params=[(), XDIST], ids=["serial", "xdist"])
def run(project, request):
    return project.run(*request.param)


def test_each_way_silences_and_keeps_its_reason(run):
    marker = ("the marker gpucheck_ignore(toy-bug) on test_it.py::TestMarked", "see the tracker")
    assert silenced(run) == {
        "test_same_line": ("the comment at test_it.py:6", "benign"),
        "test_line_above": ("the comment at test_it.py:9", ""),
        "test_end_of_statement": ("the comment at test_it.py:15", ""),
        "test_other_line_of_the_pair": ("the comment at library.py:4", "the producer is idle"),
        "test_late": ("the comment at test_it.py:21", ""),
        "test_ini_function": ("gpucheck_ignore 'toy-bug library.py::vendored'", "not ours"),
        "test_ini_test[1]": ("gpucheck_ignore 'toy test_it.py::test_ini_test[1]'", ""),
        "test_marker": marker,
        "test_marker_late": marker,
    }


def test_near_misses_still_fail(run):
    assert named(run, "failed") == {
        "test_ini_test[2]",
        "test_enforced",
        "test_wrong_rule",
        "test_misspelt_rule",
        "test_string",
        "test_trailing_comment_above",
        "test_same_helper_by_another_way",
    }


def test_unused_ones_are_listed(run):
    assert [line for line in run.output.splitlines() if line.startswith(("unused", "the comment"))] == [
        "unused: gpucheck_ignore 'all nowhere/' (moved away)",
        "unused: the comment at library.py:13 (long gone)",
        "unused: the comment at test_it.py:42",
        "unused: the comment at test_it.py:49",
        "the comment at test_it.py:52: unknown rule 'toy-bgu'. Did you mean 'toy-bug'?",
        "unused: the comment at test_it.py:58",
        "unused: the marker gpucheck_ignore() on test_it.py::test_idle_marker (idle)",
    ]


def test_partial_run_calls_nothing_unused_that_other_tests_may_need(project):
    assert "unused" not in project.run("-k", "same_line").output
    one_file = project.run("test_it.py").output
    assert "unused: the comment at test_it.py:49" in one_file
    assert "library.py:13" not in one_file and "nowhere" not in one_file


@pytest.mark.parametrize(
    ("setting", "exit_code", "severities"),
    [
        ("", 1, ["error", "error", "warning"]),
        ("toy-bug = warn, toy-smell: OFF", 0, ["warning", "warning"]),
        ("toy-smell=error\n  toy=off\n  all=warning", 1, ["error"]),
    ],
)
def test_severity(tmp_path, setting, exit_code, severities):
    tests = "import toy\ndef test_a(): toy.bug()\ndef test_b(): toy.late_bug()\ndef test_c(): toy.smell()\n"
    project = ToyProject(tmp_path, tests)
    project.configure(f"filterwarnings = error\ngpucheck_severity = {setting}")
    run = project.run()
    assert (run.exit_code, [f["severity"] for f in run.findings()]) == (exit_code, severities)
    assert run.output.count("warning in test_it.py") == severities.count("warning")


EXPECTING = """
import pytest
import toy

expect = pytest.mark.gpucheck_expect("toy-bug", reason="a regression test")

@expect
def test_met(): toy.bug()

@expect
def test_met_late(): toy.late_bug()

@expect
def test_unmet(): pass

@expect
def test_unmet_late(): toy.late_nothing()

@pytest.mark.gpucheck_expect("toy-smell")
def test_other_rule_still_counts(): toy.smell(); toy.bug()

@expect
def test_not_checked(): toy.blind()

@expect
def test_skipped(): pytest.skip()

@pytest.mark.gpucheck_expect("toy-bgu")
def test_misspelt(): pass

@pytest.mark.gpucheck_ignore(rule="toy-bug")
def test_bad_argument(): pass
"""


@pytest.mark.parametrize("workers", [(), XDIST], ids=["serial", "xdist"])
def test_expected_findings(tmp_path, workers):
    run = ToyProject(tmp_path, EXPECTING).run(*workers)
    assert named(run, "passed") == {"test_met", "test_met_late", "test_not_checked"}
    assert named(run, "skipped") == {"test_skipped"}
    assert set(silenced(run)) == {"test_met", "test_met_late", "test_other_rule_still_counts"}
    assert run.output.count("\n@pytest.mark.gpucheck_expect: the test got no finding of toy-bug.") == 2
    assert "unknown rule 'toy-bgu'. Did you mean 'toy-bug'?" in run.output
    assert "takes the names of rules, and reason=" in run.output


def test_markers_change_nothing_while_the_plugin_is_off(tmp_path):
    assert (
        ToyProject(tmp_path, EXPECTING).pytest("--strict-markers", "-k", "test_unmet and not late").exit_code
        == 0
    )


@pytest.mark.parametrize(
    ("line", "parsed"),
    [
        ("nan a.py", [(("nan",), "a.py", "")]),
        ("NaN, Overflow: vendor/ # why, not", [(("nan", "overflow"), "vendor/", "why, not")]),
        ("nan = a.py, b.py", [(("nan",), "a.py", ""), (("nan",), "b.py", "")]),
        ("nan a.py, overflow b.py,", [(("nan",), "a.py", ""), (("overflow",), "b.py", "")]),
        ("nan, a.py::test[1, 2]", [(("nan",), "a.py::test[1, 2]", "")]),
        ("nan my tests/a.py", [(("nan",), "my tests/a.py", "")]),
        ("# only a comment", []),
    ],
)
def test_forms_of_an_ini_line(line, parsed):
    assert [(one.rules, one.pattern, one.reason) for one in parse_ini_line("key", line)] == parsed
