from pathlib import Path

import pytest
from harness import BINDS_EVERY_GROUP, HAS_CUDA_BUILD, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
# These deadlock in a bound group, whose sends share the stream of its collectives.
NEED_UNBOUND_GROUPS = ("test_ok_an_async_collective_does_not_block_its_rank", "test_ok_ring")
# These hold the simulator to the messages and the memory of the backend before torch 2.16.
OF_THE_OLDER_BACKEND = (
    "dtypes_that_nccl_lacks",
    "refuses_another_device",
    "keeps_its_memory",
    "releases_the_input",
)
LEFT_OUT = NEED_UNBOUND_GROUPS * BINDS_EVERY_GROUP
LABELS = {test: labels for test, labels in labelled_tests(CASES).items() if not test.endswith(LEFT_OUT)}


@pytest.fixture(scope="module")
def outcome():
    chosen = " and ".join(f"not {name}" for name in LEFT_OUT)
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=races,collectives", "-k", chosen, device="sim")


@pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs torch's CUDA build")
def test_the_same_on_torchs_own_nccl_backend():
    tests = [test for test in LABELS if test.startswith("test_as_nccl.py")]
    tests = [test for test in tests if not test.endswith(OF_THE_OLDER_BACKEND * BINDS_EVERY_GROUP)]
    outcome = run_pytest(CASES, "--gpucheck", "--gpucheck-checks=races", *tests, device="nullcuda-bare")
    for test in tests:
        assert_as_labelled(outcome, test, LABELS[test])


@pytest.mark.skipif(not (HAS_CUDA_BUILD and BINDS_EVERY_GROUP), reason="needs the NCCL backend of torch 2.16")
def test_a_collective_whose_waits_are_hidden_is_not_checked():
    test = "test_one_rank.py::test_bug_functional_collective_without_wait_tensor"
    outcome = run_pytest(CASES, "--gpucheck", "--gpucheck-checks=races", test, device="nullcuda-bare")
    (reason,) = outcome.unchecked(test)
    assert "this torch does not show its own waits for c10d::allreduce_" in reason
    assert outcome.findings() == []


@pytest.mark.parametrize("test", LABELS)
def test_case(outcome, test):
    assert_as_labelled(outcome, test, LABELS[test])


@pytest.mark.parametrize(
    ("test", "rank"),
    [
        ("test_bug_read_before_receive_ends", "rank 0"),
        ("test_bug_only_the_receiver_of_a_broadcast_races", "rank 1"),
        ("test_bug_only_the_root_of_a_reduce_races", "rank 0"),
    ],
)
def test_only_the_rank_that_is_written_to_races(outcome, test, rank):
    (finding,) = outcome.findings(test)
    assert finding["details"]["processes"] == [rank]


def test_the_fix_is_to_wait_for_the_work(outcome):
    (finding,) = outcome.findings("test_bug_gathered_tensor_read_before_wait")
    assert "call wait() on the work of the collective at test_one_rank.py:" in finding["fix"]


def test_a_blocking_collective_has_no_work_to_wait_for(outcome):
    (finding,) = outcome.findings("test_bug_blocking_collective_on_a_side_stream")
    assert finding["fix"].count("wait_stream(") == 1
