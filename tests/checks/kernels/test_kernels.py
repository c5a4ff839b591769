"""Each rule on CUDA kernels, what its report says, and the examples."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from harness import DEVICES, labelled_tests, run_pytest

from pytest_gpucheck.api.check import Run
from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.probes import Skipped
from pytest_gpucheck.checks.kernels import places
from pytest_gpucheck.checks.kernels.check import Kernels
from pytest_gpucheck.device import toolkit
from pytest_gpucheck.device.kernel_events import Cause, Hazard, SourceLine, Step
from pytest_gpucheck.reporting.text import render

CASES = Path(__file__).with_name("cases")
EXAMPLES = Path(__file__).parents[3] / "examples" / "kernels"
LABELLED = labelled_tests(CASES)
SOURCE = (CASES / "test_cuda_kernels.py").read_text().splitlines()
HAS_NVCC = bool(toolkit.find() and shutil.which("ninja"))
HAS_TRITON = bool(importlib.util.find_spec("triton"))

REPORT = """\
out-of-bounds: test_cuda_kernels.py:37 writes outside the tensor cache, in fill_rows (3 times)

  Write of 4 bytes by thread 0 of block 4
    test_cuda_kernels.py:37
      37 | to[at] = value;  // expect: out-of-bounds
    test_cuda_kernels.py:41 in fill_rows
      41 | if (blockIdx.x < rows) put(cache, blockIdx.x * blockDim.x + threadIdx.x, value);

  Launched on cuda:0 (simulated) as 5 blocks of 8 threads
    test_cuda_kernels.py:24 in run
      24 | getattr(library, name)(*values)
    test_cuda_kernels.py:51 in test_bug_one_row_too_many
      51 | call("fill", cache, 5)

  The tensor cache is float32[4, 8] with strides (8, 1). The access is at index [4, 0].

  Why: On a GPU the access lands in another tensor with no error, or stops the kernel.
  Fix: Test the index against both ends of cache before the access, and check the size of the grid.
  See: gpucheck explain out-of-bounds (docs/kernels.md#out-of-bounds)"""


@pytest.fixture(scope="module")
def outcome():
    if not HAS_NVCC:
        pytest.skip("needs nvcc and ninja")
    return run_pytest(CASES, "--gpucheck", device="sim")


def lines_of(finding):
    return {finding["line"], *([finding["related"]["line"]] if finding["related"] else [])}


@pytest.mark.parametrize("test", LABELLED)
def test_case(outcome, test):
    """Of a pair of lines, either may be blamed."""
    findings = outcome.findings(test)
    assert outcome.outcomes[test] == ("failed" if "::test_bug_" in test else "passed")
    assert outcome.unchecked(test) == []
    assert {finding["rule"] for finding in findings} == {rule for rule, _ in LABELLED[test]}
    for finding in findings:
        [(rule, line)] = LABELLED[test]
        assert finding["path"] == "test_cuda_kernels.py" and line in lines_of(finding)
        assert all(f"other: {rule}" in SOURCE[other - 1] for other in lines_of(finding) - {line})


def test_report_of_an_overrun(outcome):
    [finding] = outcome.findings("test_bug_one_row_too_many")
    assert render(Finding.from_json(finding)) == REPORT


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("tile_read_before_the_barrier", ["the shared array tile", "Put __syncthreads() between"]),
        ("blocks_add_to_one_element", ["the tensor sum", "Blocks run in any order", "atomicAdd"]),
        ("vector_load_of_a_slice", ["The tensor x is float32[6]", "index [0]", "multiple of 16"]),
        ("halo_never_written", ["the shared array halo", "thread 31 of block 0", "bytes 128 to 131"]),
        ("tensor_of_the_other_device", ["on cuda:0, and it reads the tensor x on cuda:1", "CUDAGuard"]),
        ("memset_counts_too_many_bytes", ["in cudaMemset", "float32[4]", "bytes 0 to 31"]),
    ],
)
def test_report_names_the_memory_and_the_fix(outcome, test, words):
    text = render(Finding.from_json(outcome.findings(f"test_bug_{test}")[0]))
    assert [word for word in words if word not in text] == []


def test_summary_counts_the_launches(outcome):
    assert "kernels: 16 launches of CUDA or Triton kernels checked" in outcome.output


@pytest.mark.skipif(not (HAS_NVCC or HAS_TRITON), reason="needs nvcc or Triton")
def test_examples():
    expected = {}
    if HAS_NVCC:
        expected["test_extension.py"] = ("kernel-race", "block_sum.cu", 14)
    if HAS_TRITON:
        expected["test_triton.py"] = ("out-of-bounds", "test_triton.py", 12)
    run = run_pytest(EXAMPLES, "--gpucheck", *expected, device="sim")
    assert len(run.outcomes) == 2 * len(expected) and run.unchecked() == []
    for test, result in run.outcomes.items():
        found = [(f["rule"], f["path"], max(lines_of(f))) for f in run.findings(test)]
        is_bug = "::test_bug_" in test
        assert (result, set(found)) == (
            ("failed", {expected[test.split("::")[0]]}) if is_bug else ("passed", set())
        )


@pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs torch's CUDA build")
def test_real_gpu_says_that_the_rules_did_not_run(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_nothing(): pass\n")
    run = run_pytest(tmp_path, "--gpucheck", "--gpucheck-checks=kernels", device="nullcuda")
    [line] = [line for line in run.output.splitlines() if line.startswith("kernels: ")]
    assert "did not run" in line and "--gpucheck-device=sim" in line
    assert "0 tests checked" in run.output


@pytest.mark.parametrize(
    ("kernel", "path", "cause", "is_left_out"),
    [
        ("_ZN3cub4sortEPi", "/opt/cuda-13.0/include/cccl/cub/agent.cuh", Cause.RACE, True),
        ("_ZN3cub4sortEPi", "/project/functor.cu", Cause.RACE, False),
        ("_ZN3cub4sortEPi", "/opt/cuda-13.0/include/cccl/cub/agent.cuh", Cause.OUTSIDE_MEMORY, False),
        ("_Z3cubPi", "/opt/cuda-13.0/include/cccl/cub/agent.cuh", Cause.RACE, False),
    ],
)
def test_only_races_wholly_inside_cub_are_left_out(kernel, path, cause, is_left_out):
    step = Step("read", (SourceLine(path, 1),), (0, 0, 0), (0, 0, 0))
    assert places.is_nvidias_own(Hazard(cause, kernel, False, 0, access=step, other=step)) == is_left_out


def test_doctor_says_how_to_get_nvcc(tmp_path, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda: None)
    [probe] = [probe for probe in Kernels(Run(tmp_path), True).probes() if "nvcc" in probe.claim]
    with pytest.raises(Skipped, match=r"pip install 'pytest-gpucheck\[nvcc\]'"):
        probe.attempt()


def test_nvcc_of_the_wheels_is_found_without_cuda_home(tmp_path, monkeypatch):
    home = tmp_path / "nvidia" / "cu13"
    for file in (home / "bin" / "nvcc", home / "include" / "cuda_runtime.h"):
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "missing"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert toolkit.find() == home
