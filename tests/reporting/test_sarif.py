import json
import re
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import pytest
import sarif_schema

from pytest_gpucheck import Evidence, Finding, Location
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import github, sarif


@pytest.fixture
def log(hostile_results, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return json.loads(sarif.render(hostile_results, Path("/repo")))


def test_validates(log):
    sarif_schema.validate(log)
    sarif_schema.validate(json.loads(sarif.render(Results(), Path("/repo"))))
    log["runs"][0]["results"][0]["level"] = "grave"
    with pytest.raises(jsonschema.ValidationError):
        sarif_schema.validate(log)


def test_one_result_per_finding_with_its_other_line(log):
    (run,) = log["runs"]
    assert [(r["ruleId"], r["level"]) for r in run["results"]] == [
        ("own-bug", "error"),
        ("own-smell", "warning"),
    ]
    for result in run["results"]:
        assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"]
        (other,) = result["relatedLocations"]
        assert other["physicalLocation"]["artifactLocation"]["uri"] == "file:///opt/other.py"
    assert len({result["partialFingerprints"]["gpucheck/v1"] for result in run["results"]}) == 2
    assert len(run["invocations"][0]["toolExecutionNotifications"]) == 1


def test_text_is_neither_placeholder_nor_link(log, hostile):
    result = log["runs"][0]["results"][0]
    assert r"{{0}} a\[3\](x)" in result["message"]["text"] and "[3]" not in result["message"]["text"]
    place = result["locations"][0]["physicalLocation"]
    uri = place["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w./%-]+", uri) and unquote(uri, errors="surrogateescape") == f"a b/{hostile}.py"
    assert place["region"]["snippet"]["text"] == hostile


def test_what_github_reads(log):
    (run,) = log["runs"]
    assert all(0 < len(rule["fullDescription"]["text"]) <= 1024 for rule in run["tool"]["driver"]["rules"])
    assert run["results"][0]["message"]["text"].endswith("[/opt/other.py:0](1)")
    assert run["invocations"][0]["executionSuccessful"] is True


def identities(*places):
    findings = [
        Finding("nan", "", Location("a.py", line, "f", "x / y"), nodeid=test) for line, test in places
    ]
    results = json.loads(sarif.render(Results(findings=findings), Path("/repo")))["runs"][0]["results"]
    return [result["partialFingerprints"]["primaryLocationLineHash"] for result in results]


def test_an_alert_follows_its_line_and_is_one_for_all_tests():
    first, same, copy = identities((3, "a"), (3, "b"), (4, "a"))
    assert first == same != copy
    assert identities((13, "c"), (20, "c")) == [first, copy]


@pytest.mark.parametrize("library", ["/opt/library.py", ".venv/lib/site-packages/library.py"])
@pytest.mark.parametrize(("callers", "shown"), [([Location("src/a.py", 6)], "src/a.py:6"), ([], "t.py:1")])
def test_a_finding_in_a_library_is_shown_in_the_checkout(library, callers, shown, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", "/repo")
    blamed = Location(library, 7)
    finding = Finding("nan", "", blamed, (Evidence("Here", (blamed, *callers)),), nodeid="t.py::t")
    results = Results(findings=[finding])
    (result,) = json.loads(sarif.render(results, Path("/repo")))["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert f"{place['artifactLocation']['uri']}:{place['region']['startLine']}" == shown
    assert f"[{blamed}](1)" in result["message"]["text"]
    (command,) = github.commands(results, Path("/repo"))
    assert command.startswith(f"::error file={shown.replace(':', ',line=')},") and str(blamed) in command
