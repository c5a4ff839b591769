"""The totals can be trusted: under xdist, after a crash, in a run that stops early, and over shards."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from projects import ENVIRONMENT, XDIST, ToyProject, named

TESTS = """
import pytest
import toy

@pytest.mark.parametrize("number", range(6))
def test_bug(number):
    for _ in range(3):
        toy.bug(details={"value": float("nan"), "name": "\\udcff"})

def test_smell(): toy.smell()
def test_late(): toy.late_bug()
def test_blind(): toy.blind()
def test_clean(): pass
def test_known(): toy.bug()  # gpucheck: ignore
def test_unsendable(): toy.bug(details={"path": object()})

@pytest.mark.xfail
def test_xfail(): toy.bug()

@pytest.mark.skip
def test_skipped(): pass
"""
TOTALS = "11 tests checked, 2 not checked, 8 errors, 1 warning, 1 silenced; no device"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = ToyProject(tmp_path_factory.mktemp("totals"), TESTS)
    project.configure("gpucheck_ignore = all nowhere/")
    return project


@pytest.fixture(scope="module")
def serial(project):
    return project.run()


def test_serial(serial):
    assert TOTALS in serial.output and "toy: 13 calls" in serial.output
    assert (
        "test_it.py::test_bug[0] and 5 more tests: toy-bug: test_it.py:7 is at fault (3 times)"
        in serial.output
    )
    assert "a fault in gpucheck's toy check" in serial.unchecked("test_unsendable")[0]
    assert serial.findings()[0]["details"]["value"] == "NaN"
    assert "run once with --gpucheck-update-baseline" in serial.output


def test_xdist_in_random_order_gives_the_same(project, serial):
    run = project.run(*XDIST, "-prandom_order", "--random-order")
    assert (run.report, run.outcomes, run.exit_code) == (serial.report, serial.outcomes, 1)


def test_merged_shards_give_the_same(project, serial, tmp_path):
    shards = [tmp_path / "0.json", tmp_path / "1.json"]
    for path, chosen in zip(
        shards, ["1 or 2 or late or known", "not (1 or 2 or late or known)"], strict=True
    ):
        project.run("-k", chosen, f"--gpucheck-json={path}")
    done = project.gpucheck("merge", *shards, shards[0], "--json=merged.json")
    assert done.returncode == 1 and TOTALS in done.stdout
    assert project.read_json("merged.json") == {**serial.report, "merged": True}
    assert project.gpucheck("merge", *shards, f"--update-baseline={tmp_path}/known.json").returncode == 0
    assert project.run(f"--gpucheck-baseline={tmp_path}/known.json").exit_code == 0


def test_strict_fails_a_run_and_a_merge_with_something_unchecked(project):
    assert project.run("-k", "clean", "--gpucheck-strict").exit_code == 0
    assert project.run("-k", "blind or xfail", "--gpucheck-json=shard.json").exit_code == 0
    assert project.run("-k", "blind", "--gpucheck-strict").exit_code == 1
    assert project.gpucheck("merge", "shard.json").returncode == 0
    assert project.gpucheck("merge", "shard.json", "--strict").returncode == 1


REMOTE_SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
server = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print("port", server.getsockname()[1], flush=True)
socketserver.startserver(server)
"""


def test_remote_worker_with_its_own_checkout_gets_the_policy_from_the_controller(tmp_path, monkeypatch):
    project = ToyProject(tmp_path / "here", TESTS)
    remote = shutil.copytree(project.folder, tmp_path / "there")
    project.configure("gpucheck_severity = toy-smell = error")
    project.run("-k", "test_bug", "--gpucheck-update-baseline")
    serial = project.run()
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen(
        [sys.executable, "-c", REMOTE_SERVER], cwd=remote, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            port = next(line for line in server.stdout if line.startswith("port")).split()[1]
            run = project.run("-pxdist", "-d", f"--tx=socket=127.0.0.1:{port}//chdir={remote}", "--rootdir=.")
        finally:
            server.kill()
    assert "the devices of the remote workers" in run.output
    assert (run.report, run.outcomes) == (serial.report, serial.outcomes)
    assert named(run, "failed") == {"test_smell", "test_late"}


CRASH = """
import os
import toy

def test_before(): toy.bug()
def test_crash(): os._exit(1)
def test_after(): pass
"""


def test_crashed_worker(tmp_path):
    project = ToyProject(tmp_path, CRASH)
    run = project.run("-pxdist", "-n1")
    assert run.unchecked() == run.unchecked("test_crash") == ["the worker crashed"]
    assert "2 tests checked, 1 not checked, 1 error" in run.output
    run = project.run("-pxdist", "-n1", "--max-worker-restart=0")
    assert run.unchecked("test_after") == ["the run stopped before the end of this test"]
    assert "1 test checked, 2 not checked, 1 error" in run.output


@pytest.mark.parametrize("dying", ["test_it.py", "conftest.py"])
def test_run_that_dies_leaves_a_report_that_says_so(tmp_path, dying):
    project = ToyProject(tmp_path, "def test_it(): pass")
    reports = "--gpucheck-json=report.json", "--gpucheck-sarif=report.sarif"
    project.run(*reports)
    project.write(dying, "import os\nos._exit(1)")
    project.run(*reports)
    assert not (tmp_path / "report.sarif").exists()
    merge = project.gpucheck("merge", "report.json", "--strict", "--sarif=report.sarif")
    assert merge.returncode == 1 and "the run that was to write report.json did not reach" in merge.stdout
    assert project.read_json("report.sarif")["runs"][0]["invocations"][0]["executionSuccessful"] is False


def test_strict_alone_checks_and_fails_if_there_is_no_check(project):
    assert named(project.pytest("--gpucheck-strict", "--gpucheck-checks=toy", "-k", "late"), "failed") == {
        "test_late"
    }
    run = project.pytest("--gpucheck-strict", "--gpucheck-checks=-all", "-k", "clean")
    assert run.exit_code == 1 and "no check is selected" in run.output


LATE = """
import pytest
import toy

def test_passes(): toy.late_bug(); toy.smell()
def test_fails(): toy.late_bug(); assert not "its own failure"
def test_skips(): toy.late_bug(); pytest.skip()
def test_clean(): toy.late_nothing()
"""


@pytest.mark.parametrize("workers", [(), XDIST], ids=["serial", "xdist"])
def test_finding_at_the_end_of_the_run_counts_its_test_once(tmp_path, workers):
    run = ToyProject(tmp_path, LATE).run("--junitxml=junit.xml", *workers)
    assert "= 3 failed, 1 passed in" in run.output
    assert "its own failure" in run.output and run.output.count("Fix: mend it") >= 4
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["4", "3", "0"]
    assert sorted((case.get("name"), [child.tag for child in case]) for case in suite) == [
        ("test_clean", []),
        ("test_fails", ["failure"]),
        ("test_passes", ["properties", "failure"]),
        ("test_skips", ["failure"]),
    ]
    both = suite.find("testcase[@name='test_fails']/failure").text
    assert "its own failure" in both and "toy-bug" in both


def test_ignore_from_the_environment_makes_a_run_partial(project):
    unused = "unused: gpucheck_ignore"
    assert unused in project.run("-oaddopts=--ignore=elsewhere").output
    assert unused not in project.run(env={"PYTEST_ADDOPTS": "--ignore=elsewhere"}).output


def test_file_that_cannot_be_collected_is_not_checked(tmp_path):
    project = ToyProject(tmp_path, "import absent")
    project.write("test_other.py", "def test_it(): pass")
    for workers in ((), XDIST):
        run = project.run("--continue-on-collection-errors", *workers)
        assert (run.unchecked("test_it.py"), len(run.report["checked"])) == (["it could not be collected"], 1)


def test_deferred_work_of_a_check_that_the_controller_lacks_is_not_checked(tmp_path):
    project = ToyProject(tmp_path)
    project.write("sub/test_it.py", "import toy\ndef test_late(): toy.late_bug()\n")
    for name in ("conftest.py", "toy.py"):
        (tmp_path / name).rename(tmp_path / "sub" / name)
    assert "register it in the root conftest.py" in project.run(*XDIST).unchecked("test_late")[0]


@pytest.mark.parametrize("option", ["--collect-only", "--fixtures"])
def test_listing_is_not_a_run(project, option):
    run = project.run(option, "--gpucheck-strict")
    assert (run.exit_code, run.report) == (0, {}) and "= gpucheck =" not in run.output


def test_run_that_breaks_before_its_tests_is_not_clean(tmp_path):
    project = ToyProject(tmp_path, CRASH)
    project.edit("conftest.py", "\n", "\ndef pytest_collection_modifyitems(): 1 / 0\n")
    assert "pytest stopped before it had run all tests" in project.run().unchecked()
