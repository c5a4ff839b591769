"""The whole adoption, with real races on the simulated GPU."""

import shutil

import browser
import pytest
import sarif_schema
from projects import Project, named

LOADER = """
import torch

class Loader:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.buffer = torch.empty(8, device="cuda")

    def prefetch(self):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.buffer.fill_(1)

    def total(self):
        return self.buffer.sum()
"""
TESTS = """
import pytest
from loader import Loader

@pytest.mark.parametrize("steps", [1, 3])
def test_total(steps):
    loader = Loader()
    for _ in range(steps):
        loader.prefetch()
        total = loader.total()
    assert total == 8
"""
NEW_TEST = """
from loader import Loader

def test_mean():
    loader = Loader()
    loader.prefetch()
    assert loader.buffer.mean() == 1
"""
ARGUMENTS = ("--gpucheck", "--gpucheck-device=sim")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("walk"))
    project.configure("pythonpath = .")
    project.write("loader.py", LOADER)
    project.write("tests/test_loader.py", TESTS)
    return project


@pytest.fixture(scope="module")
def first_run(project):
    return project.pytest(*ARGUMENTS, "--gpucheck-html=report.html", "--gpucheck-sarif=report.sarif")


def test_adoption(project, first_run, tmp_path):
    assert (first_run.exit_code, named(first_run, "failed")) == (1, {"test_total[1]", "test_total[3]"})
    assert "See: gpucheck explain stream-race" in first_run.output

    project = Project(shutil.copytree(project.folder, tmp_path / "adopting"))
    project.configure("pythonpath = .")
    assert project.pytest(*ARGUMENTS, "--gpucheck-update-baseline").exit_code == 0
    (entry,) = project.read_json("gpucheck-baseline.json")["entries"]
    assert (entry["source"], entry["related"]["source"]) == (
        "return self.buffer.sum()",
        "self.buffer.fill_(1)",
    )
    assert project.pytest(*ARGUMENTS).exit_code == 0

    project.folder = project.folder.rename(tmp_path / "another checkout")
    project.edit("loader.py", "class Loader:", "SIZE = 8\n\n\nclass Loader:")
    project.edit("loader.py", "    def total", "    # Moves this line alone.\n    def total")
    moved = project.pytest(*ARGUMENTS)
    assert moved.exit_code == 0 and {finding["line"] for finding in moved.report["silenced"]} == {18}

    project.write("tests/test_mean.py", NEW_TEST)
    last = project.pytest(*ARGUMENTS)
    assert (last.exit_code, named(last, "failed")) == (1, {"test_mean"})


def test_page_draws_the_race(project, first_run):
    with browser.opened(project.folder / "report.html") as page:
        assert page.locator(".finding").count() == 1
        assert "the default stream" in page.locator(".lane text").all_text_contents()
        earlier, later, edge = (
            page.locator(name) for name in (".step.earlier", ".step.later", ".edge.missing")
        )
        assert "loader.py:11" in earlier.text_content() and "loader.py:14" in later.text_content()
        assert page.locator(".step.wait").count() >= 1 and page.locator(".edge.ordered").count() >= 1
        top, bottom, between = earlier.bounding_box(), later.bounding_box(), edge.bounding_box()
        assert top["x"] != bottom["x"] and top["y"] < between["y"] < top["y"] + top["height"]
        assert bottom["y"] < between["y"] + between["height"] < bottom["y"] + bottom["height"]
        # Every label fits its box.
        widths = "steps => steps.map(s => s.getBBox().width - s.querySelector('rect').getBBox().width)"
        assert set(page.locator(".step").evaluate_all(widths)) == {0}


def test_sarif_of_the_race(project, first_run):
    log = project.read_json("report.sarif")
    assert [result["ruleId"] for result in log["runs"][0]["results"]] == ["stream-race"] * 2
    sarif_schema.validate(log)
