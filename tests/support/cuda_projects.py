"""Small CUDA projects for the tests of the launch scan."""

import re
from pathlib import Path

from pytest_gpucheck.api import text
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.scanner import Scanner

CASES = Path(__file__).parents[1] / "checks" / "launches" / "cases"
TORCH = "#include <torch/extension.h>\n"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def scanner_of(folder, check_names=()):
    return Scanner(folder, folders.sources_in(folder, folders.SKIPPED), check_names)


def scan_text(folder, content, check_names=()):
    write_files(folder, {"op.cu": content})
    return scanner_of(folder, check_names).scan(folder / "op.cu")


def places(scan):
    return [(finding.rule, finding.location.line) for finding in scan.findings if not finding.silenced]


def labels(path):
    lines = text.read(path).content.split("\n")
    return [(rule, n) for n, line in enumerate(lines, 1) for rule in re.findall(r"expect: ([a-z-]+)", line)]
