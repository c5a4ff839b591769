"""Choosing a device leaves the tests what they had."""

import pytest
from harness import DEVICES, run_pytest

HIDDEN = """
import os, subprocess, sys, torch

def count_in_child(**env):
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **env}))

def test_it():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert torch.cuda.device_count() == count_in_child() == 2
    assert count_in_child(CUDA_VISIBLE_DEVICES="") == 0
"""
FORKS = """
import os, torch

def test_it():
    if not (child := os.fork()):
        try:
            os._exit(torch.empty(3, device="cuda").numel())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
"""


def test_hiding_all_real_gpus_brings_the_simulator(tmp_path):
    """Also in a child, though no selected check runs there, unless the test hides them again."""
    (tmp_path / "test_it.py").write_text(HIDDEN)
    outcome = run_pytest(
        tmp_path,
        "--gpucheck",
        "--gpucheck-strict",
        "--gpucheck-checks=context",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert outcome.exit_code == 0


@pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs a CUDA build of torch")
def test_a_fork_can_still_use_a_real_gpu(tmp_path):
    (tmp_path / "test_it.py").write_text(FORKS)
    # The header and `context` count the devices. Only NVML, which nullcuda lacks, spares the driver there.
    outcome = run_pytest(
        tmp_path, "--gpucheck", "--gpucheck-checks=races", "--no-header", device="nullcuda-bare"
    )
    assert outcome.exit_code == 0
