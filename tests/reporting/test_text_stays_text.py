"""Test names and source lines cannot steer a terminal, a CI runner or an XML parser."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from projects import ToyProject

from pytest_gpucheck import Finding, Location
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import github, json_report, terminal
from pytest_gpucheck.reporting.text import render, render_all

FINDING = Finding(
    "nan", "it is NaN", Location("src/a.py", 3, "step", "x / y"), fix="clamp y", nodeid="t.py::t"
)


def commands_in(log):
    return [line for line in log.splitlines() if line.lstrip().startswith("::") or "##[" in line]


def test_terminal(hostile_results):
    lines = terminal.summary(hostile_results, verbose=True)
    text = "\n".join([*(line for line, _ in lines), render_all(hostile_results.findings)])
    assert commands_in(text) == []
    assert not re.search("[\r\x1b\udcff]", text) and "<img src=x" in text


def test_code_that_only_looks_like_a_command_is_left_alone():
    assert "\n       ::launch<<<1, 1>>>(a::b);" in render(
        replace(FINDING, fix="write\n::launch<<<1, 1>>>(a::b);")
    )
    assert "3 | ::launch(a::b);" in render(
        replace(FINDING, location=Location("a.cu", 3, "", "::launch(a::b);"))
    )


def test_annotations(hostile_results, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    error, warning, notice = "\n".join(github.commands(hostile_results, Path("/repo"))).splitlines()
    for severity, line in (("error", error), ("warning", warning)):
        assert re.fullmatch(rf"::{severity} file=[^:,]+,line=3,title=[^:,]+::.+", line)
        assert "100%250A" in line and "##[" not in line
    assert notice == "::notice title=gpucheck::1 test not checked: see the log."


def test_annotations_are_one_per_cause_errors_first_from_the_top_of_the_checkout(monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", "/repo")
    errors = [
        replace(FINDING, location=Location("src/a.py", n), nodeid=t) for n in range(1, 13) for t in "bc"
    ]
    results = Results.of("", [], [replace(FINDING, severity="warning", nodeid="a"), *errors])
    lines = list(github.commands(results, Path("/repo/python")))
    assert [line.split()[0] for line in lines] == ["::error"] * 10 + ["::warning", "::notice"]
    assert lines[0].startswith(
        "::error file=python/src/a.py,line=1,title=nan in b and 1 more test::nan: it is"
    )
    assert "No annotation for 2 more findings" in lines[-1]


def test_json_gives_back_the_same_text(hostile_results, tmp_path):
    json_report.write(hostile_results, tmp_path / "report.json")
    again = json_report.read(tmp_path / "report.json")
    assert (again.findings, again.unchecked) == (hostile_results.findings, hostile_results.unchecked)


def test_many_findings_give_a_short_text():
    findings = [replace(FINDING, location=Location("a.py", line)) for line in range(10_000)]
    assert len(list(terminal.summary(Results.of("", [], findings)))) < 60
    assert render_all(findings).count("Fix:") == 50 and "And 9950 more findings" in render_all(findings)


def test_whole_run_with_junit(tmp_path):
    tests = r"""
        import pytest
        import toy

        @pytest.mark.parametrize("name", ["<b>&\n::error::x"])
        def test_it(name):
            toy.bug(message="]]></failure>\x00\n::error::x")  # </testcase> ##[error]

        def test_passes():
            toy.smell()
            toy.blind("<dark>\n::error::x")
    """
    project = ToyProject(tmp_path, tests)
    assert commands_in(project.run().output) == []
    run = project.run("--gpucheck-annotations", "--junitxml=junit.xml", "--color=yes")
    assert [line.split()[0] for line in commands_in(run.output)] == ["::error", "::warning", "::notice"]
    failing, passing = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert "toy-bug: ]]></failure>\\x00" in failing.find("failure").text
    assert [(p.get("name"), p.get("value")) for p in passing.iter("property")] == [
        ("gpucheck-warning", "toy-smell: test_it.py:9 is at fault"),
        ("gpucheck-not-checked", "toy: <dark>\\n::error::x"),
    ]
