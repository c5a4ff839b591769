import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BINDS_EVERY_GROUP, HAS_CUDA_BUILD, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
LABELS = {test: labels for test, labels in labelled_tests(CASES).items() if "::test_unchecked_" not in test}
NEED_UNBOUND_GROUPS = """
    bug_objects_gathered_with_no_device_chosen ok_device_number_differs_from_the_rank ok_nccl_is_told_to_share
    ok_lazy_group_has_a_stream_for_the_send bug_devices_hidden_after_cuda_has_started
"""
LEFT_OUT = NEED_UNBOUND_GROUPS.split() * BINDS_EVERY_GROUP
LABELS = {test: labels for test, labels in LABELS.items() if test.partition("::test_")[2] not in LEFT_OUT}


@pytest.fixture(scope="module")
def outcome():
    chosen = " and ".join(f"not {name}" for name in LEFT_OUT)
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=collectives", "-k", chosen, device="sim")


@pytest.mark.parametrize("test", LABELS)
def test_case(outcome, test):
    assert_as_labelled(outcome, test, LABELS[test])


def test_every_rank_ends_by_itself(outcome):
    assert not re.search(r"^E .*THE RANKS HANG", outcome.output, re.MULTILINE)


def test_the_report_shows_every_rank_and_the_last_agreement(outcome):
    (finding,) = outcome.findings("test_bug_barrier_meets_an_all_reduce")
    assert [
        (part["title"], *(frame["source"] for frame in part["stack"][:1])) for part in finding["evidence"]
    ] == [
        ("Ranks 0 and 1: barrier()", "dist.barrier()"),
        ("Rank 2: all_reduce(1 x float32, SUM)", finding["source"]),
        ("This is collective number 2 in the default group (ranks 0, 1 and 2), on simulated GPUs.",),
        ("The last call on which they agreed: barrier(), on rank 0 at", "dist.barrier()"),
    ]


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("test_unchecked_receives_ahead_on_side_streams", "wait for each other on side streams"),
        ("test_unchecked_killed_rank", "still waiting for rank 1"),
    ],
)
def test_what_cannot_be_judged_is_not_checked(outcome, test, reason):
    assert not outcome.findings(test)
    assert any(reason in text for text in outcome.unchecked(test))


# The stand-in runtime moves no data, and these need none.
ON_THE_REAL_PATH = """
    ok_other_operators_for_one_call bug_each_rank_is_its_own_root bug_splits_that_are_not_transposed
    bug_message_of_another_dtype bug_message_that_nobody_receives bug_unbatched_exchange ok_batched_exchange
    bug_bound_group_queues_a_send_with_its_collectives ok_send_holds_only_its_own_stream bug_one_replay_more
    ok_refused_call_is_no_call bug_devices_hidden_after_cuda_has_started ok_barrier_goes_by_the_rank
    bug_waits_order_two_groups
"""


@pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs torch's CUDA build")
def test_on_torchs_own_nccl_backend():
    tests = [f"test_collectives_variants.py::test_{name}" for name in ON_THE_REAL_PATH.split()]
    tests = [test for test in tests if test in LABELS]
    outcome = run_pytest(CASES, "--gpucheck", "--gpucheck-checks=collectives", *tests, device="nullcuda-bare")
    for test in tests:
        assert_as_labelled(outcome, test, LABELS[test])
    assert outcome.output.count("replica-drift does not run on a real GPU") == 1


def test_under_xdist():
    tests = [
        f"test_collectives_variants.py::test_bug_{name}" for name in ("one_replay_more", "unbatched_exchange")
    ]
    outcome = run_pytest(CASES, "--gpucheck", "--gpucheck-checks=collectives", "-n1", *tests, device="sim")
    for test in tests:
        assert_as_labelled(outcome, test, LABELS[test])


def test_torchrun_under_the_command(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "if rank := dist.get_rank():\n"
        "    dist.all_reduce(torch.ones(1, device=f'cuda:{rank}'))\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "pytest_gpucheck", "run", "--device=sim", "--checks=collectives"]
    command += ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    assert "collective-deadlock: train.py:4 waits for ever in all_reduce on rank 1" in done.stderr, (
        done.stderr
    )
    assert done.returncode == 1
