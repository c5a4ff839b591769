"""Runs pytest with the plugin in a child process, as a user would, and reads what it reports."""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

NULLCUDA = Path(__file__).parents[1] / "nullcuda" / "run"
# Importing torch to ask would cost seconds in every test process.
HAS_CUDA_BUILD = any(
    Path(d.locate_file("torch/lib/libtorch_cuda.so")).exists() for d in distributions(name="torch")
)
# Such a torch binds each NCCL group to the GPU with its rank's number, and refuses the tensors of any other.
BINDS_EVERY_GROUP = any(
    "process_group.bound_device_id = device"
    in Path(d.locate_file("torch/distributed/distributed_c10d.py")).read_text()
    for d in distributions(name="torch")
)
DEVICES = ["sim", "nullcuda"] if HAS_CUDA_BUILD else ["sim"]


@dataclass
class Outcome:
    folder: Path
    exit_code: int
    output: str
    report: dict  # The JSON report; empty if none was written.
    outcomes: dict  # "file.py::test" to "passed", "failed" or "skipped".

    def findings(self, test=""):
        return [finding for finding in self.report["findings"] if _is_of(finding, test)]

    def unchecked(self, test=""):
        return [entry["reason"] for entry in self.report["unchecked"] if _is_of(entry, test)]


def _is_of(entry, test):
    return entry["nodeid"].endswith(test) or entry["nodeid"].partition("[")[0].endswith(test)


def run_pytest(folder, *arguments, device=None, env=None, timeout=900):
    """`device`: None leaves the choice to `arguments`; "nullcuda" is the real-device path, with no GPU.

    "nullcuda-bare" leaves out the mode that fills in values, which switches torch.compile off.
    """
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", f"--rootdir={folder}"]
    if device in ("nullcuda", "nullcuda-bare"):
        command = ["bash", NULLCUDA, *command, "--gpucheck-device=cuda"]
        command += ["-pnullcuda_values"] * (device == "nullcuda")
    elif device:
        command.append(f"--gpucheck-device={device}")
    if not any(Path(folder).glob("*.ini")) and not any(Path(folder).glob("*.toml")):
        command += ["-c", os.devnull]  # Or this project's settings would apply to folders inside it.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    with tempfile.TemporaryDirectory() as scratch:
        report, junit = Path(scratch, "report.json"), Path(scratch, "junit.xml")
        done = subprocess.run(
            [*command, f"--gpucheck-json={report}", f"--junitxml={junit}", *arguments],
            cwd=folder,
            env={**inherited, "COLUMNS": "200", **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        print(done.stdout)  # Shown if the calling test fails.
        data = json.loads(report.read_text()) if report.exists() else {}
        outcomes = _read_outcomes(junit) if junit.exists() else {}
        return Outcome(Path(folder), done.returncode, done.stdout, data, outcomes)


def _read_outcomes(junit):
    outcomes = {}
    for case in ElementTree.parse(junit).iterfind(".//testcase[@name]"):  # Ctrl-C leaves one with none.
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        module = next((part for part in case.get("classname").split(".") if part.startswith("test_")), "")
        name = f"{module}.py::{case.get('name')}"
        if outcomes.get(name) != "failed":  # A late finding adds a second entry.
            outcomes[name] = outcome
    return outcomes


def labelled_tests(folder):
    """{"file.py::test": {(rule, line)}} from `expect: RULE` comments; a helper's go to the next test."""
    expected = {}
    for path in sorted(Path(folder).glob("test_*.py")):
        text = path.read_text()
        labels = [
            (rule, number)
            for number, line in enumerate(text.splitlines(), 1)
            for rule in re.findall(r"expect: ([a-z]+(?:-[a-z]+)*)", line)
        ]
        start = 0
        for node in ast.parse(text).body:
            if getattr(node, "name", "").startswith("test_"):
                expected[f"{path.name}::{node.name}"] = {x for x in labels if start < x[1] <= node.end_lineno}
                start = node.end_lineno
    return expected


def assert_as_labelled(outcome, test, expected):
    """A bug gets exactly its labelled findings, and fails on an error. A clean case passes, fully checked.

    The other line of each race is marked too, and no line of the test is marked in vain.
    """
    findings = outcome.findings(test)
    assert {(finding["rule"], finding["line"]) for finding in findings} == expected
    assert bool(expected) == ("::test_bug_" in test)
    seen = {result for name, result in outcome.outcomes.items() if name.partition("[")[0] == test}
    assert seen == {"failed" if any(finding["severity"] == "error" for finding in findings) else "passed"}
    assert outcome.unchecked(test) == []
    if races := [finding for finding in findings if finding["check"] == "races"]:
        own, in_helpers = earlier_lines(outcome.folder, test)
        assert own <= {race["related"]["line"] for race in races} <= own | in_helpers


def earlier_lines(folder, test):
    """The lines of the test that say `# earlier`, and those in its file's other functions."""
    file, name = test.split("::")
    text = next(folder.rglob(file)).read_text()
    marked = {number for number, line in enumerate(text.splitlines(), 1) if "# earlier" in line}
    tests = [node for node in ast.parse(text).body if getattr(node, "name", "").startswith("test_")]
    own = {node.name: marked & set(range(node.lineno, node.end_lineno + 1)) for node in tests}
    return own[name], marked.difference(*own.values())
