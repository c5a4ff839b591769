"""Runs the programs under pytest on one device, and reads what became of each."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device.cards import CARDS, T4
from pytest_gpucheck.device.options import SIM_DEVICES, SIM_GPU
from pytest_gpucheck.instrument.versions import import_torch
from pytest_gpucheck.settings.settings import BadSetting

_PROGRAMS = Path(__file__).with_name("programs")
_USAGE_ERROR, _NO_TESTS = 4, 5  # pytest's exit codes.


@dataclass(frozen=True)
class Machine:
    gpu: str
    capability: int
    gpus: int
    nearest_card: str
    versions: dict[str, str]


@dataclass
class Verdict:
    outcome: str
    message: str = ""
    findings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def agrees_with(self, other: Verdict) -> bool:
        """Messages hold addresses and the names of devices, so they do not count."""
        return (self.outcome, sorted(self.findings)) == (other.outcome, sorted(other.findings))

    def __str__(self) -> str:
        why = self.findings or filter(None, [self.message])
        return "; ".join([self.outcome, *why, *(f"not checked: {reason}" for reason in self.unchecked)])


NOT_RUN = Verdict("did not run")


def compared(first: Verdict, second: Verdict) -> str:
    """A device that said it could not check a program, as a GPU does of indices, gave no verdict on it."""
    if first.outcome == second.outcome == "skipped":
        return "not compared"
    if first.agrees_with(second):
        return "same"
    return "not compared" if first.unchecked or second.unchecked else "different"


def describe_machine() -> Machine:
    torch = import_torch()
    if not torch.cuda.is_available():
        raise CannotStart("compare needs a real GPU, and torch finds none.")
    major, minor = torch.cuda.get_device_capability(0)
    capability = major * 10 + minor
    older = [card for card in CARDS.values() if card.capability <= capability]
    nearest = max(older, key=lambda card: card.capability, default=T4)
    versions = {
        "pytest-gpucheck": metadata.version("pytest-gpucheck"),
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    return Machine(
        torch.cuda.get_device_name(0), capability, torch.cuda.device_count(), nearest.model, versions
    )


def run_programs(scratch: Path, device: str, machine: Machine, keywords: str) -> dict[str, Verdict]:
    """A copy runs, so that no settings, plugins or conftest files of the user's take part."""
    folder = shutil.copytree(_PROGRAMS, scratch / device, ignore=shutil.ignore_patterns("__pycache__"))
    settings = {SIM_GPU.key: machine.nearest_card, SIM_DEVICES.key: min(machine.gpus, 2)}
    (folder / "pytest.ini").write_text("[pytest]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    report, junit = folder / "report.json", folder / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-ppytest_gpucheck.plugin", "-k", keywords, "--gpucheck"]
    command += [f"--gpucheck-device={device}", f"--gpucheck-json={report}", f"--junitxml={junit}"]
    command += ["--ignore-glob=*two_devices.py"] * (machine.gpus < 2)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode == _NO_TESTS:
        raise BadSetting(f"-k: no program matches '{keywords}'.")
    if done.returncode == _USAGE_ERROR or not junit.exists() or not report.exists():
        last_lines = "\n".join((done.stdout + done.stderr).strip().splitlines()[-20:])
        raise CannotStart(f"the run on '{device}' ended with status {done.returncode}:\n{last_lines}")
    return _read(junit, report)


def _read(junit: Path, report: Path) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {}
    for case in ElementTree.parse(junit).iterfind(".//testcase[@name]"):
        name = f"{case.get('classname', '').replace('.', '/')}.py::{case.get('name')}"
        verdict = verdicts.setdefault(name, Verdict("passed"))  # A failed teardown has an entry of its own.
        for part in case:
            if part.tag in ("failure", "error", "skipped") and verdict.outcome != "failed":
                verdict.outcome = "skipped" if part.tag == "skipped" else "failed"
                verdict.message = part.get("message", "").partition("\n")[0]
    results = json.loads(report.read_bytes())
    for finding in results["findings"]:
        verdict = verdicts.setdefault(finding["nodeid"], Verdict("passed"))
        verdict.findings.append(f"{finding['rule']} at line {finding['line']}")
    for entry in results["unchecked"]:
        if (known := verdicts.get(entry["nodeid"])) and entry["reason"] not in known.unchecked:
            known.unchecked.append(entry["reason"])
    return verdicts
