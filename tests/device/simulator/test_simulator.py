"""The programs in cases/ pass on the simulator as they would on a GPU; what it cannot do is named."""

import ast
import importlib.util
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import HAS_CUDA_BUILD, NULLCUDA, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
HAS_TRITON = importlib.util.find_spec("triton") is not None
LIMITS, RACES = "test_limits.py", "test_sparse_races.py"
PROGRAMS = [
    f"{path.name}::{node.name}"
    for path in sorted(CASES.rglob("test_*.py"))
    if path.name not in (LIMITS, RACES) and (HAS_TRITON or "triton" not in path.name)
    for node in ast.parse(path.read_text()).body
    if getattr(node, "name", "").startswith("test_")
]


@pytest.fixture(scope="module")
def outcome():
    patterns = "gpucheck_real_gpu=test_limits.py::test_listed  # measures bandwidth"
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=races", "-o", patterns, device="sim")


def results_of(outcome, test):
    return {result for name, result in outcome.outcomes.items() if test in (name, name.partition("[")[0])}


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes_and_is_checked(outcome, program):
    if results_of(outcome, program) == {"skipped"} and not outcome.unchecked(program):
        pytest.skip("it needs something that is not installed")
    if any("may accept in this newer one" in reason for reason in outcome.unchecked(program)):
        assert "failed" not in results_of(outcome, program)
        pytest.skip("the rules of refusal are those of an older torch")
    assert results_of(outcome, program) == {"passed"}
    assert outcome.findings(program) == outcome.unchecked(program) == []


@pytest.mark.parametrize(
    ("test", "result", "reason"),
    [
        ("test_nested", "skipped", "does not support nested tensors"),
        ("test_jiterator", "skipped", "does not support jiterator kernels"),
        ("test_cudnn", "skipped", "aten::cudnn_grid_sampler, which has no CPU kernel"),
        ("test_utilization", "skipped", "does not support torch.cuda.utilization"),
        ("test_clocks", "skipped", "does not support this use of nvidia-smi"),
        ("test_ahead_of_time", "skipped", "does not support AOTInductor"),
        ("test_in_backward", "skipped", "does not support nested tensors"),
        ("test_extension", "skipped", "code that calls CUDA itself"),
        ("test_no_compiler", "skipped", "without nvcc and ninja. Run: pip install"),
        ("test_caught", "passed", "does not support nested tensors"),
        ("test_bad_index_caught[index]", "passed", "which is a device-side assert on a GPU"),
        ("test_bad_index_caught[embedding]", "passed", "which is a device-side assert on a GPU"),
        ("test_bad_index_caught[target]", "passed", "which is a device-side assert on a GPU"),
        ("test_kernels_profiled", "passed", "does not support profiling the device's kernels"),
        ("test_forked_worker_returns_a_device_tensor", "passed", "shares a CUDA tensor with another process"),
        ("test_marked", "skipped", "needs a real GPU: compares with Philox"),
        ("test_listed", "skipped", "needs a real GPU: measures bandwidth"),
    ],
)
def test_limit_is_named_and_never_counts_as_clean(outcome, test, result, reason):
    assert results_of(outcome, f"{LIMITS}::{test}") == {result}
    assert any(reason in given for given in outcome.unchecked(test))


@pytest.mark.parametrize("test", [name for name in labelled_tests(CASES) if name.startswith(RACES)])
def test_accesses_of_sparse_tensors_are_seen(outcome, test):
    assert_as_labelled(outcome, test, labelled_tests(CASES)[test])


def test_failure_says_where_it_ran(outcome):
    assert results_of(outcome, f"{LIMITS}::test_hard_coded_numbers") == {"failed"}
    assert outcome.output.count("This test ran on gpucheck's simulated GPU") == 1
    assert "2 simulated GPUs of 40 GiB (A100; " in outcome.output


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_inductor_and_its_graphs_run_on_the_engine(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    options = ("--gpucheck", "--gpucheck-strict", "-ogpucheck_sim_compiler=inductor")
    done = run_pytest(CASES, "test_graph_trees.py", *options, device="sim", env=env)
    assert done.exit_code == 0 and done.findings() == [] and "(A100)" in done.output
    assert re.search(r"kernels: [1-9]\d* launches", done.output)


def test_other_card_with_more_memory_than_the_host():
    options = ("-ogpucheck_sim_gpu=t4", "-ogpucheck_sim_devices=4", "-ogpucheck_sim_memory=16384GiB")
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6"}
    done = run_pytest(
        CASES, "on_a_t4.py", "--gpucheck", "--gpucheck-checks=races", *options, device="sim", env=env
    )
    assert done.exit_code == 0 and "3 simulated GPUs of 16384 GiB (T4; " in done.output
    too_large = (
        "gpucheck's simulated GPU does not support a test that needs more memory than this machine has free"
    )
    assert done.unchecked() == done.unchecked("test_larger_than_the_host") == [too_large] * 2


@pytest.mark.parametrize(
    ("option", "env", "words"),
    [
        ("-ogpucheck_sim_memory=lots", {}, "'lots' is not a size"),
        ("-ogpucheck_sim_gpu=H900", {}, "unknown GPU 'H900'. Choose from: T4, A100, L4."),
        ("-ogpucheck_sim_devices=9", {}, "9 is not between 1 and 8"),
        ("-q", {"CXX": "no-such-compiler", "GPUCHECK_CACHE": "empty"}, "CXX names 'no-such-compiler'"),
    ],
)
def test_refusal_is_one_clear_message(tmp_path, option, env, words):
    done = run_pytest(tmp_path, "--gpucheck", option, device="sim", env=env)
    assert done.exit_code == pytest.ExitCode.USAGE_ERROR
    assert words in done.output and "Traceback" not in done.output


def run_script(text, *launcher):
    subprocess.run([*launcher, sys.executable, "-c", textwrap.dedent(text)], check=True, timeout=600)


def test_life_of_a_process():
    """Dynamo comes first, CUDA starts lazily, an assert is sticky, and the exit follows a backward pass."""
    run_script("""
        import pytest, torch, torch._dynamo, torch._inductor.compile_fx
        from torch.cuda import Stream
        from pytest_gpucheck.device import simulator

        simulator.install(1, 1 << 30)
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        assert isinstance(torch.cuda.current_stream(), Stream)
        x = torch.ones(2, device="cuda", requires_grad=True)
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            torch._assert_async(x[0] < 0)
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            torch.cuda.synchronize()
        simulator.set_sticky_error(None)
        torch.compile(lambda t: t.sin().sum())(x).backward()
    """)


@pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs torch's CUDA build")
def test_simulator_takes_the_place_of_a_real_gpu():
    script = """
        import torch
        from pytest_gpucheck.device import simulator

        assert torch.cuda.is_available()
        simulator.install(1, 1 << 30)
        x = torch.ones(2, pin_memory=True).cuda().requires_grad_()
        with torch.cuda.stream(torch.cuda.Stream()):
            (x * 3).sum().backward()
        assert x.grad.tolist() == [3, 3] and torch.cuda.device_count() == 1
    """
    run_script(script, "bash", NULLCUDA)
