"""The manual's examples do what it says: each rule's bad and fixed example, and the tutorial."""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import BINDS_EVERY_GROUP
from projects import Project

from pytest_gpucheck.device import toolkit
from pytest_gpucheck.engine import registry

DOCS = Path(__file__).parents[1] / "docs"
CHECK_OF = {rule.name: check.name for check in registry.check_classes() for rule in check.rules}
HAS_TOOL = {
    "import triton": bool(importlib.util.find_spec("triton")),
    "load_inline": bool(toolkit.find() and shutil.which("ninja")),
}
# Each leaves the device unusable, so it ends a run.
LAST = ("sticky-error", "capture-leak")


class Example(NamedTuple):
    file: str
    source: str

    @property
    def can_run(self):
        return all(has_it for sign, has_it in HAS_TOOL.items() if sign in self.source)


class Section(NamedTuple):
    bad: Example
    report: str
    fixed: Example


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def section(rule):
    """The bad example gets the file name that its report shows."""
    page = (DOCS / f"{CHECK_OF[rule]}.md").read_text(encoding="utf-8")
    found = blocks(page.split(f"\n## {rule}\n")[1].split("\n## ")[0])
    (bad,) = [text for language, text in found if language != "text" and " test_bug_" in text]
    (fixed,) = [text for language, text in found if language != "text" and " test_ok_" in text]
    (report,) = [text for language, text in found if language == "text" and text.startswith(f"{rule}: ")]
    file = Path(re.search(r"(\w+\.(?:py|cu)):\d", report)[1])
    folder = rule if file.suffix == ".cu" else ""  # Python's examples need names of their own.
    return Section(
        Example(str(folder / file), bad),
        report,
        Example(str(folder / file.with_stem(f"{file.stem}_fixed")), fixed),
    )


def run_examples(folder, rules, *arguments):
    rules = sorted(rules, key=lambda rule: rule in LAST)
    examples = [one for part in map(section, rules) for one in (part.fixed, part.bad) if one.can_run]
    project = Project(folder)
    project.configure("gpucheck_restore_state = true")
    for example in examples:
        project.write(example.file, example.source)
    files = [example.file for example in examples]
    environment = {"TORCH_EXTENSIONS_DIR": str(folder / "build"), "TRITON_CACHE_DIR": str(folder / "triton")}
    outcome = project.pytest("--gpucheck", *arguments, *files, device="sim", env=environment)
    return dict.fromkeys(rules, outcome)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    apart = [rule for rule, check in CHECK_OF.items() if check == "numerics" or rule == LAST[1]]
    return {
        **run_examples(tmp_path_factory.mktemp("default"), [rule for rule in CHECK_OF if rule not in apart]),
        **run_examples(tmp_path_factory.mktemp("numerics"), apart, "--gpucheck-checks=+numerics"),
    }


def entries(outcome, kind, example):
    if not example.can_run:
        pytest.skip("needs Triton, or nvcc and ninja")
    return [entry for entry in outcome.report[kind] if entry["nodeid"].partition("::")[0] == example.file]


def test_every_rule_has_two_examples_and_a_report():
    files = [one.file for part in map(section, CHECK_OF) for one in (part.bad, part.fixed)]
    assert len(set(files)) == 2 * len(CHECK_OF)


@pytest.mark.parametrize("rule", CHECK_OF)
def test_bad_example_gets_its_report(outcomes, rule):
    if rule == "shared-device" and BINDS_EVERY_GROUP:
        pytest.skip("this torch refuses the example itself")
    bad, report, _ = section(rule)
    (finding,) = entries(outcomes[rule], "findings", bad)
    assert f"{Path(finding['path']).name}:{finding['line']}" in report
    # The solver is free to choose another counterexample.
    headline = f"{finding['rule']}: {finding['message']}".replace(f"{rule}/", "")
    assert re.sub(r"\d+", "N", report).startswith(re.sub(r"\d+", "N", headline))


@pytest.mark.parametrize("rule", CHECK_OF)
def test_fixed_example_is_checked_and_clean(outcomes, rule):
    fixed, outcome = section(rule).fixed, outcomes[rule]
    assert entries(outcome, "findings", fixed) == entries(outcome, "unchecked", fixed) == []
    assert [test for test in outcome.report["checked"] if test.startswith(f"{fixed.file}::")]
    assert {seen for test, seen in outcome.outcomes.items() if test.startswith(fixed.file)} <= {"passed"}


def test_tutorial(tmp_path):
    """Writes its files, makes its edits and runs its pytest commands. In their output, "..." is any text."""
    project, outputs = Project(tmp_path), []
    for language, text in blocks((DOCS / "tutorial.md").read_text(encoding="utf-8")):
        if language == "python":
            project.write(text.split()[1], text)
        elif language == "diff":
            name, *lines = text.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            project.edit(name.split()[1], old, new)
        elif language == "console" and text.startswith("pytest"):
            arguments = shlex.split(text)[1:]
            outputs.append(project.pytest(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}).output)
        elif language == "text":
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in text.split("..."))
            assert re.search(pattern, " ".join(outputs[-1].split())), text
    assert len(outputs) >= 4
