"""A new check is one folder: the host needs no line about it."""

import shutil
from pathlib import Path

import pytest
from projects import XDIST, Project, named

import pytest_gpucheck

WORK = """
import torch

def busy():
    values = torch.zeros(4, device="cuda")
    for _ in range(8):
        values.fill_(1)

def race():
    values = torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        values.sum()

if __name__ == "__main__":
    busy()
"""
TESTS = """
import subprocess, sys
import pytest, work

def test_warned():
    work.busy()

@pytest.mark.few_writes
def test_marked():
    work.busy()

@pytest.mark.few_writes
def test_child():
    subprocess.run([sys.executable, work.__file__], check=True)

def test_beside_races():
    work.busy()
    work.race()

def test_its_fault_blinds_no_other(monkeypatch):
    monkeypatch.setenv("WRITES_IS_BROKEN", "1")
    work.race()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_folder")
    package = folder / "site" / "pytest_gpucheck"
    shutil.copytree(Path(pytest_gpucheck.__file__).parent, package)
    shutil.copytree(Path(__file__).with_name("cases") / "writes", package / "checks" / "writes")
    project = Project(folder / "project")
    project.configure("gpucheck_writes_limit = 5\ngpucheck_checks = races writes\naddopts = --strict-markers")
    project.write("work.py", WORK)
    project.write("test_it.py", TESTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(package.parent))
        yield project


@pytest.mark.parametrize("workers", [(), XDIST], ids=["alone", "xdist"])
def test_under_pytest(project, workers):
    run = project.pytest("--gpucheck", *workers, device="sim")
    assert {(f["nodeid"].partition("::")[2], f["rule"], f["line"]) for f in run.findings()} == {
        ("test_warned", "busy-line", 6),
        ("test_marked", "busy-line", 6),
        ("test_child", "busy-line", 6),
        ("test_beside_races", "busy-line", 6),
        ("test_beside_races", "stream-race", 11),
        ("test_its_fault_blinds_no_other", "stream-race", 11),
    }
    assert named(run, "passed") == {"test_warned"}
    [unchecked] = run.report["unchecked"]
    assert (unchecked["check"], unchecked["nodeid"]) == (
        "writes",
        "test_it.py::test_its_fault_blinds_no_other",
    )
    assert "a fault in gpucheck's writes check, not in the test" in unchecked["reason"]


def test_in_a_script(project):
    done = project.gpucheck("run", "--device=sim", "--json=report.json", "work.py")
    assert done.returncode == 0
    assert [(f["rule"], f["line"]) for f in project.read_json("report.json")["findings"]] == [
        ("busy-line", 6)
    ]
