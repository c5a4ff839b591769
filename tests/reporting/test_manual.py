"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest
from projects import Project

from pytest_gpucheck.cli import main
from pytest_gpucheck.engine import registry
from pytest_gpucheck.in_pytest import options

DOCS = Path(__file__).parents[2] / "docs"
RULES = [rule for check in registry.check_classes() for rule in check.rules]


def test_configuration_lists_every_option_key_and_marker_and_no_other(tmp_path):
    project = Project(tmp_path)
    usage, markers = (
        project.python("-m", "pytest", "-ppytest_gpucheck.plugin", option).stdout
        for option in ("--help", "--markers")
    )
    exists = {
        *re.findall(r"^  (--[\w-]*gpucheck[\w-]*)", usage, re.MULTILINE),
        *re.findall(r"^  (gpucheck\w*) \(", usage, re.MULTILINE),
        *re.findall(r"^@pytest.mark.(gpucheck\w+|no_race)", markers, re.MULTILINE),
    }
    assert exists > {setting.key for setting in options.all_settings()}
    rows = [line for line in (DOCS / "configuration.md").read_text().splitlines() if line.startswith("| ")]
    first_cells = " ".join("".join(row.split("|")[1:3]) for row in rows)
    assert set(re.findall(r"`(--[\w-]+|gpucheck\w*|no_race)[`=(]", first_cells)) == exists


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_every_rule_is_explained(rule, capsys):
    assert main(["explain", rule.name.upper()]) == 0
    title, explanation = capsys.readouterr().out.split("\n\n", 1)
    assert title == f"{rule.name}: {rule.summary}" and len(explanation.split()) > 20


def test_misspelt_rule_gets_a_suggestion(capsys):
    assert main(["explain", "stream_race"]) == 2
    assert "Did you mean 'stream-race'?" in capsys.readouterr().err


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "x", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}


def test_check_in_the_guide_works(tmp_path):
    project = Project(tmp_path)
    project.write(
        "conftest.py", (DOCS / "writing-a-check.md").read_text().split("```python")[1].split("```")[0]
    )
    project.write(
        "test_it.py", "import torch\ndef test_a(): torch.set_anomaly_enabled(True)\ndef test_b(): pass\n"
    )
    run = project.pytest("--gpucheck", "--gpucheck-checks=anomaly")
    assert [(f["rule"], f["nodeid"], f["line"]) for f in run.findings()] == [
        ("anomaly-mode", "test_it.py::test_a", 2)
    ]
