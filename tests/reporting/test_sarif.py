import json
import re
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import pytest
import sarif_schema

from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import sarif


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
