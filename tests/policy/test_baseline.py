"""The baseline, through pytest."""

import shutil

import pytest
from projects import TOY_ARGUMENTS, XDIST, ToyProject, named

from pytest_gpucheck import Finding, Location, Rule
from pytest_gpucheck.api.check import Run
from pytest_gpucheck.policy.baseline import Baseline
from pytest_gpucheck.policy.policy import Policy
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.policy.upkeep import Extent, review

NAME = "gpucheck-baseline.json"
UPDATE = "--gpucheck-update-baseline"
LIBRARY = """
import toy

def load():
    toy.bug()

def compile():
    toy.late_bug()
"""
TESTS = """
import library
import toy

def test_a():
    library.load()

def test_b():
    library.load()
    toy.smell()

def test_c():
    library.compile()
"""


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    project = ToyProject(tmp_path_factory.mktemp("adopted"), TESTS)
    project.write("library.py", LIBRARY)
    assert project.pytest("--gpucheck-checks=toy", UPDATE).exit_code == 0  # The option implies --gpucheck.
    return project


@pytest.fixture
def project(adopted, tmp_path):
    """Another checkout of it."""
    shutil.copytree(
        adopted.folder, tmp_path, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
    )
    return ToyProject(tmp_path)


def entries(project):
    return {
        entry["function"]: [t.partition("::")[2] for t in entry["tests"]]
        for entry in project.read_json(NAME)["entries"]
    }


def test_file_is_the_same_in_any_order_and_under_xdist(adopted, project):
    assert entries(project) == {"compile": ["test_c"], "load": ["test_a", "test_b"], "test_b": ["test_b"]}
    (project.folder / NAME).unlink()
    assert project.run(UPDATE, *XDIST, "-prandom_order", "--random-order").exit_code == 0
    assert (project.folder / NAME).read_bytes() == (adopted.folder / NAME).read_bytes()


def test_survives_moves_formatting_and_new_tests_of_old_bugs(project):
    project.edit(
        "library.py", "def load():\n    toy.bug()", "\n\ndef load():\n    if True:\n        toy.bug( )  # hm"
    )
    project.edit("test_it.py", "test_a", "test_renamed")
    run = project.run(*XDIST)
    assert (run.exit_code, run.findings(), len(run.report["silenced"])) == (0, [], 4)


def test_new_findings_fail_even_a_copy_of_a_known_line(project):
    project.edit("library.py", "    toy.bug()\n", "    toy.bug()\n    toy.bug()\n")
    project.edit("library.py", "toy.late_bug()", "toy.late_bug(); 0")
    project.write("test_new.py", "import toy\ndef test_new(): toy.bug()\n")
    run = project.run()
    assert named(run, "failed") == {"test_a", "test_b", "test_c", "test_new"}
    assert [finding["line"] for finding in run.findings("test_a")] == [5]
    assert project.run(UPDATE).exit_code == project.run().exit_code == 0


def test_enforced_finding_is_neither_recorded_nor_excused(project):
    project.edit("library.py", "toy.bug()", "toy.bug(enforced=True)")
    assert named(project.run(UPDATE), "failed") == {"test_a", "test_b"}
    assert "enforced" not in (project.folder / NAME).read_text()


@pytest.mark.parametrize(
    ("first_line_of_test_b", "arguments"),
    [
        ("pass", ["-k", "test_a"]),
        ("pass", ["test_it.py::test_a"]),
        ("import pytest; pytest.skip()", []),
        ("assert False", []),
        ("toy.blind()", []),
        ("raise KeyboardInterrupt", []),
        ("import os; os._exit(1)", XDIST),
    ],
)
def test_entry_stays_while_one_of_its_tests_has_not_run_through(project, first_line_of_test_b, arguments):
    project.edit("library.py", "toy.bug()", "pass")
    project.edit("test_it.py", "def test_b():", f"def test_b():\n    {first_line_of_test_b}")
    project.run(UPDATE, *arguments)
    assert entries(project) == {"compile": ["test_c"], "load": ["test_b"], "test_b": ["test_b"]}


@pytest.mark.parametrize(
    ("prefix", "arguments"),
    [
        ("import pytest; pytest.importorskip('absent')", []),
        ("import absent", []),
        ("", ["-ogpucheck_severity=toy=off"]),
        ("", ["--collect-only"]),
        ("", ["--setup-only"]),
    ],
)
def test_run_that_could_not_see_the_findings_changes_nothing(project, prefix, arguments):
    before = (project.folder / NAME).read_bytes()
    project.edit("test_it.py", "import toy", f"import toy\n{prefix}")
    project.run(UPDATE, *arguments)
    assert (project.folder / NAME).read_bytes() == before


def test_mended_and_deleted_code_is_named_and_leaves_only_when_asked(project):
    project.edit("library.py", "toy.bug()", "pass")
    project.edit("test_it.py", "def test_c", "def former_test_c")
    assert (
        "no longer met" not in project.run("-k", "test_a or test_b", "--deselect=test_it.py::test_b").output
    )
    output = project.run().output
    assert "baseline: 2 findings no longer met" in output and "toy-bug at library.py: toy.bug()" in output
    assert len(entries(project)) == 3
    assert "baseline: 0 added, 2 removed, 1 in" in project.run(UPDATE).output
    assert entries(project) == {"test_b": ["test_b"]}


def test_strict_xfail_keeps_its_finding(project):
    project.edit("test_it.py", "def test_a", "import pytest\n@pytest.mark.xfail(strict=True)\ndef test_a")
    run = project.run()
    assert (run.exit_code, named(run, "skipped")) == (0, {"test_a"})


def test_path_in_the_ini_file_starts_at_the_root(project):
    (project.folder / NAME).rename(project.folder / "known.json")
    project.configure("gpucheck_baseline = known.json")
    project.write("sub/empty.txt", "")
    code = "import os, sys, pytest; os.chdir('sub'); sys.exit(pytest.main(sys.argv[1:]))"
    assert project.python("-c", code, "..", "-ppytest_gpucheck.plugin", *TOY_ARGUMENTS).returncode == 0
    missing = project.run("--gpucheck-baseline=other.json")
    assert missing.exit_code == 1 and "other.json does not exist yet" in missing.output


@pytest.mark.parametrize("text", ['{"version": 1, "entries": [', '{"version": 2, "entries": []}'])
def test_bad_file_is_refused_by_name_and_left_alone(project, text):
    path = project.write(NAME, text)
    run = project.run(UPDATE)
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert str(path) in run.output and "Traceback" not in run.output
    assert path.read_text() == text


def test_report_may_not_overwrite_it(project):
    run = project.run(f"--gpucheck-html={NAME}")
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR and len(entries(project)) == 3


MODEL = """
class {0}:
    def forward(self):
        toy.bug()

def test_{0}():
    {0}().forward()
"""


def test_classes_are_told_apart_and_entries_without_a_scope_still_match(tmp_path):
    project = ToyProject(tmp_path, "import toy" + MODEL.format("Old"))
    project.run(UPDATE)
    scoped = project.read_json(NAME)
    project.write("test_it.py", "import toy" + MODEL.format("Old") + MODEL.format("New"))
    assert named(project.run(), "failed") == {"test_New"}
    project.write("test_it.py", "import toy" + MODEL.format("Old"))
    project.edit(NAME, '"scope": "Old.forward",', "")
    run = project.run()
    assert run.exit_code == 0 and "no longer met" not in run.output
    project.run(UPDATE)
    assert project.read_json(NAME) == scoped


def test_a_test_that_stops_early_does_not_lower_the_count(project):
    project.edit("test_it.py", "    toy.smell()", "    toy.smell()\n    assert True\n    toy.smell()")
    project.run(UPDATE)
    before = project.read_json(NAME)
    assert before["entries"][-1]["count"] == 2
    project.edit("test_it.py", "assert True", "assert False")
    project.run(UPDATE)
    assert project.read_json(NAME) == before
    project.edit("test_it.py", "assert False", "return")
    project.run(UPDATE)
    assert project.read_json(NAME)["entries"][-1]["count"] == 1


def test_an_entry_of_a_script_leaves_only_with_the_same_arguments(tmp_path):
    finding = Finding("toy-bug", "", Location("train.py", 2, "step", "bug()"), nodeid="jobs.train")
    rules = {"toy-bug": Rule("toy-bug", "", check="toy")}

    def entries_after(findings, extent):
        policy = Policy(Run(tmp_path), rules, {}, updating=True)
        policy.read_baseline()
        review(policy, Results(findings=findings, rules=rules), extent)
        return len(Baseline.read(policy.baseline_path).entries)

    def script(*arguments):
        return Extent({"jobs.train": ["toy"]}, arguments=arguments)

    assert entries_after([finding], script("--token=secret")) == 1
    assert "secret" not in (tmp_path / NAME).read_text()
    assert entries_after([], script()) == entries_after([], Extent({}, whole_suite=True)) == 1
    assert entries_after([], script("--token=secret")) == 0
