"""All five checks at once, with xdist, SARIF, a comment for each and a baseline."""

import re

import pytest
import sarif_schema
from projects import Project

KERNEL = """
__global__ void fill(float* out) { out[0] = 1; }

void launch(float* out) {
  fill<<<1, 1>>>(out);  // here: unchecked-launch
}
"""
TESTS = """
import torch
import torch.utils._sympy.functions

KEPT = []

def test_races():
    with torch.cuda.stream(torch.cuda.Stream()):
        ones = torch.ones(8, device="cuda")
    [ones.sum() for _ in range(2)]  # here: stream-race

def test_numerics():
    torch.zeros(2) / torch.zeros(2)  # here: nan

def test_context():
    KEPT.append(torch.empty(1 << 20, device="cuda"))  # here: memory-leak

def test_guards(monkeypatch):
    # Without its parentheses, the guard 3*(n // 4) > 13 lets other sizes in.
    monkeypatch.setattr(torch.utils._sympy.functions.FloorDiv, "precedence", 1000)

    def crop(x):
        x = x * 2
        torch._dynamo.graph_break()
        if 3 * (x.size(0) // 4) > 13:  # here: unsound-guard
            return x.abs()
        return x.neg()

    torch.compile(crop, backend="eager", dynamic=True)(torch.ones(22))
"""
SOURCES = {"fill.cu": KERNEL, "test_it.py": TESTS}
RULES = ["memory-leak", "nan", "stream-race", "unchecked-launch", "unsound-guard"]
ARGUMENTS = ("--gpucheck", "--gpucheck-checks=all", "--gpucheck-device=sim")


def write_sources(project, change=str):
    for name, text in SOURCES.items():
        project.write(name, change(text))
    return project


def rules(findings):
    return sorted(finding["rule"] for finding in findings)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_sources(Project(tmp_path_factory.mktemp("all")))


@pytest.fixture(scope="module")
def run(project):
    return project.pytest(
        *ARGUMENTS, "-pxdist", "-n1", "--gpucheck-sarif=all.sarif", "--gpucheck-json=all.json"
    )


def test_each_check_reports_through_a_worker(project, run):
    assert (run.exit_code, rules(project.read_json("all.json")["findings"])) == (1, RULES)
    assert "5 tests checked, 0 not checked, 4 errors, 1 warning" in run.output
    sarif_schema.validate(project.read_json("all.sarif"))


def test_one_baseline_covers_them_after_their_lines_move(project, run, tmp_path):
    baseline = tmp_path / "gpucheck-baseline.json"
    assert project.gpucheck("merge", "all.json", f"--update-baseline={baseline}").returncode == 0
    moved = write_sources(Project(tmp_path), lambda text: text.replace("\n\n", "\n\n\n")).pytest(*ARGUMENTS)
    assert (moved.exit_code, moved.findings(), rules(moved.report["silenced"])) == (0, [], RULES)


def test_comments_silence_them_and_count_as_used(tmp_path):
    project = write_sources(
        Project(tmp_path), lambda text: re.sub(r"here: (.*)", r"gpucheck: ignore[\1]", text)
    )
    project.edit("fill.cu", "out[0] = 1; }", "out[0] = 1; }  // gpucheck: ignore[unchecked-launch]")
    run = project.pytest(*ARGUMENTS)
    assert (run.exit_code, run.findings(), rules(run.report["silenced"])) == (0, [], RULES)
    assert [unused["name"] for unused in run.report["unused_suppressions"]] == ["the comment at fill.cu:1"]
