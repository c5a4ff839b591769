"""What a user reads about a race."""

import textwrap

import pytest
from harness import run_pytest

PROGRAM = """\
import threading
import pytest, torch

def test_model():
    side = torch.cuda.Stream()
    x = torch.zeros(4, 8, device="cuda")
    for _ in range(3):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x[:2].fill_(1)
        torch.mul(x, x)

def test_reuse():
    side, idle = torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.tensor([1.0], device="cuda")
    with torch.cuda.stream(side):
        x.sum()
    x.record_stream(idle)
    del x
    torch.empty(1, device="cuda")

def test_host():
    host = torch.ones(4, device="cuda:1").to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    host.tolist()

def ready():
    return torch.tensor([1.0], device="cuda"), torch.cuda.Stream()

def write(x, stream):
    with torch.cuda.stream(stream):
        x.zero_()

def test_backwards():
    x, side = ready()
    write(x, side)
    side.wait_stream(torch.cuda.current_stream())
    x.sum()

def test_early_wait():
    x, side = ready()
    torch.cuda.current_stream().wait_stream(side)
    write(x, side)
    x.sum()

def test_early_record():
    x, side = ready()
    event = side.record_event()
    write(x, side)
    event.wait()
    x.sum()

def test_other_stream():
    x, side = ready()
    write(x, side)
    torch.cuda.current_stream().wait_stream(torch.cuda.Stream())
    x.sum()

def test_thread():
    x, side = ready()
    thread = threading.Thread(target=write, args=(x, side))
    thread.start(), thread.join()
    x.sum()

def test_own_failure():
    x, side = ready()
    write(x, side)
    x.sum()
    assert 1 + 1 == 3

def test_failure_shows_a_tensor_in_flight():
    x, side = ready()
    write(x, side)
    assert x.shape == (2,)

def test_one_stream():
    torch.ones(1, device="cuda")

def test_cpu():
    torch.ones(1)
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "test_it.py").write_text(PROGRAM)
    return run_pytest(folder, "--gpucheck", "--gpucheck-checks=races", "--showlocals", device="sim")


def test_stream_race_in_full(outcome):
    expected = """
        stream-race: test_it.py:11 reads a tensor that test_it.py:10 may still be writing (3 times)

          Read by aten::mul (arguments self and other) on the default stream
            test_it.py:11 in test_model
              11 | torch.mul(x, x)

          Earlier write by aten::fill_ (argument self) on stream 1 (created at test_it.py:5)
            test_it.py:10 in test_model
              10 | x[:2].fill_(1)

          The tensor: float32[4, 8] on cuda:0 (simulated), of which bytes 0 to 63 are shared, allocated at
            test_it.py:6 in test_model
              6 | x = torch.zeros(4, 8, device="cuda")

          Why: the default stream has not waited for stream 1 since the write, and neither has the host.
          Fix: before test_it.py:11, add torch.cuda.current_stream().wait_stream(side)
    """
    assert textwrap.dedent(expected) in outcome.output


def test_reuse_race_in_full(outcome):
    expected = """
        reuse-race: test_it.py:19 frees a tensor that test_it.py:17 may still be reading on another stream

          Freed
            test_it.py:19 in test_reuse
              19 | del x

          Earlier read by aten::sum (argument self) on stream 1 (created at test_it.py:14)
            test_it.py:17 in test_reuse
              17 | x.sum()

          Next allocation on the default stream, which can take the freed memory
            test_it.py:20 in test_reuse
              20 | torch.empty(1, device="cuda")

          The tensor: float32[1] on cuda:0 (simulated), allocated at
            test_it.py:15 in test_reuse
              15 | x = torch.tensor([1.0], device="cuda")

          Why: freed memory goes straight back to the default stream, which has not waited for stream 1 since.
               record_stream names stream 2, not stream 1.
          Fix: before test_it.py:19, call record_stream(side) on the tensor,
               or keep the tensor alive until after torch.cuda.default_stream().wait_stream(side)
    """
    assert textwrap.dedent(expected) in outcome.output


def test_host_race_names_the_device_that_was_not_waited_for(outcome):
    (finding,) = outcome.findings("test_host")
    assert finding["evidence"][0]["title"] == "Read by tolist() (argument self) on the host"
    assert finding["why"].endswith("The host's wait at test_it.py:24 covers only cuda:0.")
    assert finding["fix"].startswith("at test_it.py:24, wait for cuda:1 too: add torch.cuda.synchronize(1)")


@pytest.mark.parametrize(
    ("test", "near_miss"),
    [
        (
            "backwards",
            "The wait at test_it.py:37 points the other way: stream 1 waits for the default stream.",
        ),
        ("early_wait", "Its last wait for stream 1, at test_it.py:42, came before the write."),
        (
            "early_record",
            "The wait at test_it.py:50 is for an event that test_it.py:48 recorded before the write.",
        ),
        ("other_stream", "The wait at test_it.py:56 is for stream 2."),
    ],
)
def test_why_names_the_near_miss(outcome, test, near_miss):
    (finding,) = outcome.findings(f"test_{test}")
    assert finding["why"].splitlines()[1] == near_miss


def test_another_thread_is_named(outcome):
    (finding,) = outcome.findings("test_thread")
    assert finding["evidence"][1]["title"].endswith(", from another thread")


def test_timeline_joins_a_wait_to_its_record(outcome):
    timeline = outcome.findings("test_early_record")[0]["details"]["timeline"]
    steps = timeline["steps"]
    assert [step["label"] for step in steps[-4:]] == ["record event", "aten::zero_", "wait", "aten::sum"]
    assert steps[steps[-2]["after"]] is steps[-4]
    assert [timeline["lanes"][steps[timeline[end]]["lane"]] for end in ("earlier", "later")] == [
        "stream 1",
        "the default stream",
    ]


def test_own_failure_is_kept(outcome):
    assert "assert (1 + 1) == 3" in outcome.output
    assert [finding["line"] for finding in outcome.findings("test_own_failure")] == [68]


def test_values_that_pytest_prints_are_no_access(outcome):
    assert outcome.outcomes["test_it.py::test_failure_shows_a_tensor_in_flight"] == "failed"
    assert outcome.findings("test_failure_shows_a_tensor_in_flight") == []


def test_summary_counts_tests_by_their_streams(outcome):
    assert "12 tests checked, 0 not checked, 9 errors; 2 simulated GPUs" in outcome.output
    assert "races: 11 tests used the GPU, 9 of them several streams" in outcome.output
