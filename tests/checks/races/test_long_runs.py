"""Tests with many operators, shapes or indices, while batches of events are read on a thread of ours."""

import pytest
from harness import run_pytest

PROGRAMS = """
import gc, threading
import torch
from pytest_gpucheck.device.tap.native import Numbers
from pytest_gpucheck.device.tap.self_test import the_tap

def many_shapes(values, count, first=0):
    for number in range(first, first + count):
        values.as_strided((1,) * 40 + (2,), (number,) * 40 + (1,)).neg_()

def known_layouts():
    numbers = Numbers()
    return sum(bool(the_tap().native.read_layout(layout, numbers)) for layout in range(40_000))

def test_race_across_many_shapes():
    early, values = torch.zeros(3, 5, device="cuda"), torch.zeros(2, device="cuda")
    for first in range(0, 20_000, 500):
        many_shapes(values, 500, first)
        the_tap().drain()  # Or the count below would depend on how far our thread lags.
    assert known_layouts() < 8_000
    with torch.cuda.stream(torch.cuda.Stream()):
        early.sum()

graphs = []

def test_capture():
    graph, cache = torch.cuda.CUDAGraph(), torch.zeros(7, 3, device="cuda")
    with torch.cuda.graph(graph):
        cache.add_(1)
    graphs.extend([graph, cache])

begun, may_end = threading.Event(), threading.Event()

@torch.library.custom_op("long_runs::slow", mutates_args=["target"])
def slow(target: torch.Tensor) -> None:
    begun.set()
    may_end.wait()

thread = threading.Thread(target=lambda: slow(torch.empty(11, device="cuda")), daemon=True)

def test_operator_begins():
    thread.start()
    begun.wait()

def test_operator_ends_after_its_test_and_finalizers_stay_on_their_thread():
    threads = set()

    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            threads.add(threading.get_ident())

    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(2, device="cuda")
        torch.cuda.synchronize()
    for _ in range(2):
        Cycle()
        many_shapes(values, 8_000)
    may_end.set()
    thread.join()
    torch.cuda.synchronize()
    gc.collect()
    assert threads == {threading.get_ident()}

def test_race_with_an_old_graph():
    graph, cache = graphs
    with torch.cuda.stream(torch.cuda.Stream()):
        cache.neg()
    graph.replay()
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    (folder / "test_it.py").write_text(PROGRAMS)
    return run_pytest(folder, "--gpucheck", "--gpucheck-checks=races", device="sim")


def test_only_the_races_fail_and_all_is_checked(outcome):
    failed = {name.partition("::")[2] for name, result in outcome.outcomes.items() if result != "passed"}
    assert failed == {"test_race_across_many_shapes", "test_race_with_an_old_graph"}
    assert outcome.unchecked() == []


def test_layouts_that_are_still_needed_outlast_the_others(outcome):
    tensors = [finding["details"]["earlier"]["tensor"].split(" on ")[0] for finding in outcome.findings()]
    assert sorted(tensors) == ["float32[3, 5]", "float32[7, 3]"]
    assert "AssertionError" not in outcome.output
