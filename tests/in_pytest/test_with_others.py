"""Living with pytest's own features and with other plugins."""

import pytest
from projects import TOY_ARGUMENTS, Project, ToyProject, named

OUTCOMES = """
import unittest
import pytest
import toy

@pytest.fixture
def bug_in_setup():
    toy.bug()

@pytest.fixture
def bug_in_teardown():
    yield
    toy.bug()

def test_setup(bug_in_setup): pass
def test_teardown(bug_in_teardown): pass
def test_then_skips(): toy.bug(); pytest.skip()

@pytest.mark.xfail(strict=True)
def test_xfail(): toy.bug()

@pytest.mark.xfail
def test_xfail_late(): toy.late_bug(); assert False

@pytest.mark.xfail(raises=ValueError)
def test_xfail_for_another_error(): toy.bug()

@pytest.mark.asyncio
async def test_async(): toy.bug()

@pytest.mark.asyncio
async def test_async_clean(): pass

class TestCase(unittest.TestCase):
    def test_method(self): toy.bug()
    def test_method_clean(self): pass
    def test_method_fails(self): toy.bug(); self.fail("its own failure")

    def test_subtests(self):
        for number in range(3):
            with self.subTest(number):
                toy.bug()
"""


def test_unittest_xfail_asyncio_and_coverage(tmp_path):
    project = ToyProject(tmp_path, OUTCOMES)
    project.configure("asyncio_default_fixture_loop_scope = function")
    run = project.run("-ppytest_asyncio.plugin", "-ppytest_cov.plugin", "--cov=.", "--cov-report=json")
    assert named(run, "passed") == {"test_async_clean", "test_method_clean"}
    assert named(run, "skipped") == {"test_xfail", "test_xfail_late"}
    assert len(run.findings()) == 10 and run.findings("test_subtests")[0]["count"] == 3
    assert "its own failure" in run.output and "test_xfail (xfailed): toy-bug" in run.output
    assert project.read_json("coverage.json")["files"]["test_it.py"]["missing_lines"] == []


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs the subtests fixture")
def test_subtests_fixture_fails_the_parent_once(tmp_path):
    tests = """
        import toy
        def test_it(subtests):
            for number in range(3):
                with subtests.test(number=number):
                    toy.bug()
    """
    run = ToyProject(tmp_path, tests).run()
    assert "1 test checked, 0 not checked, 1 error" in run.output and "= 1 failed" in run.output


def test_rerun_neither_hides_a_finding_nor_counts_it_twice(tmp_path):
    tests = """
        import itertools
        import toy
        first, flaky = itertools.count(), itertools.count()

        def test_only_at_first():
            if next(first) == 0:
                toy.bug()

        def test_always(): toy.bug()

        def test_flaky_by_itself():
            toy.late_bug()
            assert next(flaky)
    """
    run = ToyProject(tmp_path, tests).run("-ppytest_rerunfailures", "--reruns=2")
    assert named(run, "failed") == {"test_only_at_first", "test_always", "test_flaky_by_itself"}
    assert [finding["count"] for finding in run.findings()] == [1, 1, 1]
    assert "toy: 3 calls" in run.output


def test_timeout_in_the_test_or_in_a_check(tmp_path):
    tests = """
        import time
        import pytest
        import toy

        @pytest.mark.timeout(0.5)
        def test_hangs(): toy.bug(); time.sleep(600)

        @pytest.mark.timeout(0.5)
        def test_check_hangs(): toy.emit(lambda: time.sleep(600))

        def test_next(): pass
    """
    run = ToyProject(tmp_path, tests).run("-ppytest_timeout")
    assert (run.exit_code, named(run, "passed")) == (1, {"test_next"})
    assert len(run.findings("test_hangs")) == 1 and "Timeout" in run.unchecked("test_check_hangs")[0]


STOPPING = """
import os, signal, time
import toy

def test_late(): toy.late_bug()

def test_stops():
    toy.bug()
    if "INTERRUPT" in os.environ:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)

def test_never(): pass
"""


def test_exit_first_still_settles_late_findings_and_counts_the_rest(tmp_path):
    run = ToyProject(tmp_path, STOPPING).run("-x")
    assert (run.exit_code, named(run, "failed")) == (1, {"test_late", "test_stops"})
    assert "2 tests checked, 1 not checked, 2 errors" in run.output


def test_ctrl_c_keeps_what_was_found(tmp_path):
    project = ToyProject(tmp_path, STOPPING)
    # A shell starts background jobs with the signal ignored.
    project.edit(
        "test_it.py", "import toy", "import toy; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    run = project.run(env={"INTERRUPT": "1"})
    assert run.exit_code == pytest.ExitCode.INTERRUPTED
    assert [finding["nodeid"] for finding in run.findings()] == ["test_it.py::test_stops"]
    assert run.unchecked() == [
        "no time to finish",
        "the run stopped before the end of this test",
        "the test was interrupted",
    ]
    assert "Fix: mend it" in run.output


def test_pdb_shows_the_finding_and_goes_on(tmp_path):
    project = ToyProject(tmp_path, STOPPING)
    done = project.python(
        "-m", "pytest", "-ppytest_gpucheck.plugin", *TOY_ARGUMENTS, "--pdb", input="continue\n"
    )
    before, _, after = done.stdout.partition("entering PDB")
    assert "toy-bug: test_it.py:7 is at fault" in before
    assert done.returncode == 1 and "3 tests checked, 0 not checked, 2 errors" in after


def test_last_failed_reruns_tests_with_findings(tmp_path):
    project = ToyProject(tmp_path, STOPPING)
    command = ("-m", "pytest", "-ppytest_gpucheck.plugin", *TOY_ARGUMENTS, "--lf")
    project.python(*command)
    assert "2 tests checked, 0 not checked, 2 errors" in project.python(*command).stdout


def test_our_hooks_stay_out_of_a_traceback(tmp_path):
    """Pytest cuts a traceback at the test's function, which a conftest that runs tests itself leaves out."""
    project = Project(tmp_path)
    project.write("conftest.py", "def pytest_runtest_call():\n    raise OSError('from a rank')\n")
    project.write("test_it.py", "def test_it(): pass\n")
    output = project.pytest("--gpucheck", "--gpucheck-checks=guards", "--tb=short").output
    assert "conftest.py:2: in pytest_runtest_call" in output
    assert output.count("in pytest_runtest_call") == 1
