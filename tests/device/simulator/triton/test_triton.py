"""Triton kernels on the simulator: their values, and what the checks find in them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
from harness import run_pytest

CASES = Path(__file__).with_name("cases")
OVERRUN = """
import torch, triton, triton.language as tl

@triton.jit
def overrun(x):
    tl.store(x + 1, 0.0)

def test_it():
    overrun[(1,)](torch.ones(1, device="cuda"))
"""
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def labels_by_test():
    """A label in a helper belongs to the next test. Of the lines marked `either`, any may be blamed."""
    labels = {}
    for path in sorted((CASES / "labelled").glob("test_*.py")):
        lines, start = path.read_text().splitlines(), 0
        for node in ast.parse(path.read_text()).body:
            if getattr(node, "name", "").startswith("test_"):
                labels[f"{path.name}::{node.name}"] = {
                    (rule, number + 1)
                    for number in range(start, node.end_lineno)
                    for rule in re.findall(r"# (?:expect|either): ([a-z-]+)", lines[number])
                }
                start = node.end_lineno
    return labels


LABELS = labels_by_test()


@pytest.fixture(scope="module")
def labelled():
    checks = "--gpucheck-checks=kernels,memory,numerics,races"
    return run_pytest(CASES / "labelled", "--gpucheck", checks, device="sim")


@pytest.mark.parametrize("test", LABELS)
def test_case(labelled, test):
    found = {(finding["rule"], finding["line"]) for finding in labelled.findings(test)}
    assert found <= LABELS[test] and bool(found) == ("::test_bug_" in test)
    assert labelled.outcomes[test] == ("failed" if found else "passed")
    unscreened = ["the operators in a CUDA graph are not screened for NaN and Inf"]
    assert labelled.unchecked(test) == unscreened * ("replay" in test)


def test_operations_against_torch():
    """The L4 has every type."""
    done = run_pytest(CASES / "values", "--gpucheck", "-o", "gpucheck_sim_gpu=L4", device="sim")
    assert set(done.outcomes.values()) == {"passed"} and done.exit_code == 0
    assert done.unchecked() == []


def test_copy_of_a_kernel_is_blamed_in_its_own_file(tmp_path):
    """The second finds the first in Triton's cache."""
    for name in ("test_first.py", "test_second.py"):
        (tmp_path / name).write_text(OVERRUN)
    done = run_pytest(tmp_path, "--gpucheck", "--gpucheck-checks=kernels", device="sim")
    assert sorted(finding["path"] for finding in done.findings()) == ["test_first.py", "test_second.py"]
